/** One figure on the page, with the button that enlarges it. */
import type { Config, PlotlyHTMLElement } from "plotly.js";

import { element } from "../dom";
import { type Figure, fittedLayout, type Marks, pathAt, withIds } from "./figure";

/** Plotly takes half a second to set itself up, which a screen without a chart need not wait for. */
const loadPlotly = async () => (await import("plotly.js-cartesian-dist-min")).default;

/** It must not change, since plotly would then start afresh and forget the zoom. */
const CONFIG: Partial<Config> = {
  displayModeBar: false,
  showTips: false,
  doubleClick: "autosize",
  scrollZoom: true,
};
const HELP = "Drag or scroll to zoom. Shift and drag to pan. Double-click to see all.";

function iconButton(icon: string, label: string, act: () => void): HTMLButtonElement {
  const button = element("button", "wb-icon-button", element("i", `fa fa-${icon}`));
  Object.assign(button, { title: label, ariaLabel: label });
  button.addEventListener("click", act);
  return button;
}

/** The plot moves into a dialog and back, so that it keeps its zoom and stays live. */
export class Frame {
  private readonly plot = element("div", "wb-plot");
  private readonly enlarge = iconButton("expand", "Enlarge the chart", () => this.open());
  readonly node = element("div", "wb-frame", this.plot, this.enlarge);
  private readonly title = element("b");
  private readonly stage = element("div", "wb-stage");
  private dialog: HTMLDialogElement | null = null;
  private readonly observer = new ResizeObserver(() => this.schedule());
  private readonly removed = new AbortController();
  private content: [json: string, marks: Marks] | null = null;
  private figure: Figure | null = null;
  private drawn = "";
  private isDragging = false;
  private request = 0;

  constructor(private readonly rowClicked: (path: string) => void) {
    this.observer.observe(this.node);
    this.observer.observe(this.stage);
    // In the page, the wheel scrolls.
    const wheeled = (event: Event) => this.dialog ?? event.stopPropagation();
    this.plot.addEventListener("wheel", wheeled, { capture: true, passive: true });
    // A redraw would end a drag, so it waits.
    this.plot.addEventListener("pointerdown", ({ button }) => (this.isDragging = button === 0));
    const released = () => {
      if (this.isDragging) this.schedule();
      this.isDragging = false;
    };
    for (const name of ["pointerup", "pointercancel"])
      window.addEventListener(name, released, { signal: this.removed.signal });
  }

  show(json: string, marks: Marks): void {
    this.content = [json, marks];
    this.schedule();
  }

  remove(): void {
    cancelAnimationFrame(this.request);
    this.removed.abort();
    this.observer.disconnect();
    if (this.drawn) void loadPlotly().then((Plotly) => Plotly.purge(this.plot));
    this.node.remove();
  }

  private open(): void {
    const close = iconButton("times", "Close (Escape)", () => dialog.close());
    const header = element("header", "", this.title, element("span", "", HELP), close);
    const dialog = (this.dialog = element("dialog", "wb-enlarged", header, this.stage));
    // Otherwise the notebook would take Escape and the letters for its own commands.
    dialog.dataset.lmSuppressShortcuts = "true";
    Object.assign(dialog, { closedBy: "any", ariaLabel: this.title.textContent });
    dialog.addEventListener("close", () => {
      this.dialog = null;
      this.node.prepend(this.plot);
      dialog.remove();
      this.enlarge.focus({ preventScroll: true });
      void this.draw();
      this.node.style.height = "";
    });
    this.node.style.height = `${this.node.offsetHeight}px`;
    this.stage.append(this.plot);
    this.node.appendChild(dialog).showModal();
    void this.draw();
  }

  private schedule(): void {
    cancelAnimationFrame(this.request);
    this.request = requestAnimationFrame(() => void this.draw());
  }

  private async draw(): Promise<void> {
    const { clientWidth: width, clientHeight: height } = this.dialog ? this.stage : this.node;
    const room = this.dialog ? { width, height } : { width };
    if (!this.content || !width || this.isDragging) return;
    const [json, marks] = this.content;
    const wanted = JSON.stringify([room, marks]) + json;
    if (wanted === this.drawn) return;
    const isNew = !this.drawn;
    this.drawn = wanted;
    const figure = (this.figure = JSON.parse(json) as Figure);
    this.title.textContent = figure.layout.meta?.name ?? "Chart";
    this.enlarge.hidden = !figure.data.length;
    const layout = fittedLayout(figure, room, marks);
    const Plotly = await loadPlotly();
    const plot: PlotlyHTMLElement = await Plotly.react(
      this.plot,
      withIds(figure.data),
      layout,
      CONFIG,
    );
    if (!isNew || this.removed.signal.aborted) return;
    plot.on("plotly_click", ({ points }) => {
      const path = pathAt(this.figure ?? figure, points[0]);
      if (path !== undefined) this.rowClicked(path);
    });
  }
}
