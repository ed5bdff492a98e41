/**
 * Saves a screen in a notebook as its still picture, and shows that until the widget is found.
 *
 * JupyterLab picks one renderer for an output by rank, and never falls back to another. The one for
 * widgets would say "model not found", so a saved output keeps only our type and the HTML.
 */
import { type WidgetManager, WidgetRenderer } from "@jupyter-widgets/jupyterlab-manager";
import { isCodeCellModel } from "@jupyterlab/cells";
import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import {
  type IRenderMime,
  type IRenderMimeRegistry,
  MimeModel,
  RenderedHTML,
} from "@jupyterlab/rendermime";
import { Signal } from "@lumino/signaling";
import { Panel } from "@lumino/widgets";

import { type Still, STILL_EVENT } from "../stillEvent";
import { WIDGET } from "./kernelView";

const SCREEN = "application/vnd.torch-workbench.screen+json";
const HTML = "text/html";
/** The renderer of widgets has -10, and the lowest wins. */
const RANK = -20;

/** The latest picture of each screen, by its model id. */
const stills = new Map<string, Still>();
const announced = new Signal<object, void>({});
/** The outputs that came from a kernel, and not from a file. */
const fromKernel = new WeakSet<IRenderMime.IMimeModel>();

/** A copy of a notebook has the same ids, and must show neither its original's widget nor picture. */
function stillOf(output: IRenderMime.IMimeModel, document: IRenderMime.IResolver | null) {
  const still = stills.get(
    (output.data[SCREEN] as { model_id?: string } | undefined)?.model_id ?? "",
  );
  if (!still) return undefined;
  if (WIDGET in output.data) fromKernel.add(output);
  const manager = still.manager as WidgetManager;
  const isOwn = fromKernel.has(output) || manager.rendermime.resolver === document;
  return isOwn ? { ...still, manager } : undefined;
}

/** Shows the widget while it lives, and the still picture before and after. */
class ScreenRenderer extends Panel implements IRenderMime.IRenderer {
  private output: IRenderMime.IMimeModel | null = null;
  /** The widget's model id, or the HTML. */
  private shown: unknown;

  constructor(private readonly options: IRenderMime.IRendererOptions) {
    super();
    announced.connect(
      () => void (this.output && this.renderModel(this.output).catch(console.error)),
      this,
    );
  }

  /** This is also called for each save and each new picture, which must leave a widget as it is. */
  async renderModel(output: IRenderMime.IMimeModel): Promise<void> {
    this.output = output;
    const still = stillOf(output, this.options.resolver);
    const live = still?.isLive() ? still : undefined;
    const wanted = live?.screen ?? still?.html ?? output.data[HTML];
    if (wanted === this.shown) return;
    this.shown = wanted;
    for (const old of [...this.widgets]) old.dispose();
    const options = { ...this.options, mimeType: live ? WIDGET : HTML };
    const renderer = live ? new WidgetRenderer(options, live.manager) : new RenderedHTML(options);
    this.addWidget(renderer);
    const data = { [options.mimeType]: live ? { model_id: live.screen } : wanted };
    await renderer.renderModel(new MimeModel({ data, trusted: output.trusted }));
  }
}

function plainText(html: string): string {
  const page = new DOMParser().parseFromString(html, HTML);
  const lines = [...page.querySelectorAll("tr, div:not(:has(*))")];
  const text = (line: Element) => [...line.childNodes].map((cell) => cell.textContent).join("  ");
  return lines.map((line) => text(line).replaceAll("\u00a0", " ").trimEnd()).join("\n");
}

function writeStills({ content }: NotebookPanel): void {
  for (const cell of content.model?.cells ?? []) {
    if (!isCodeCellModel(cell)) continue;
    for (let at = 0; at < cell.outputs.length; at++) {
      const output = cell.outputs.get(at);
      const html = stillOf(output, content.rendermime.resolver)?.html;
      if (html === undefined || (html === output.data[HTML] && !(WIDGET in output.data))) continue;
      const data = { [SCREEN]: output.data[SCREEN], [HTML]: html, "text/plain": plainText(html) };
      output.setData({ data });
    }
  }
}

export function addStills(rendermime: IRenderMimeRegistry, notebooks: INotebookTracker): void {
  window.addEventListener(STILL_EVENT, (event) => {
    const still = (event as CustomEvent<Still>).detail;
    stills.set(still.screen, still);
    announced.emit();
  });
  // An untrusted notebook skips this renderer, and shows the HTML through its sanitiser.
  rendermime.addFactory(
    { safe: false, mimeTypes: [SCREEN], createRenderer: (options) => new ScreenRenderer(options) },
    RANK,
  );
  notebooks.widgetAdded.connect((_, panel) => {
    panel.context.saveState.connect((_, state) => state === "started" && writeStills(panel), panel);
  });
}
