/** The tabs that show a notebook's models and benches beside it. */
import type { ILayoutRestorer, JupyterFrontEnd } from "@jupyterlab/application";
import {
  Dialog,
  type ISessionContext,
  MainAreaWidget,
  showDialog,
  WidgetTracker,
} from "@jupyterlab/apputils";
import { isCodeCellModel } from "@jupyterlab/cells";
import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";

import { OPEN_TAB_EVENT } from "../commands";
import { randomId } from "../dom";
import type { TabTarget } from "../protocol";
import { icon } from "./icon";
import { KernelView } from "./kernelView";
import { request } from "./requests";

const RESTORE = "workbench:restore-view";
/** In pixels. A tab that would be narrower beside its notebook opens as the next tab instead. */
const LEAST_WIDTH = 520;
const TEXT = { type: "string" };

const keyOf = ({ name, screen }: TabTarget) => name || screen;

const isRunning = ({ content }: NotebookPanel) =>
  content.widgets.some(({ model }) => isCodeCellModel(model) && model.executionState === "running");

/** A model's tab beside its notebook. */
export class ModelView extends MainAreaWidget<KernelView> {
  constructor(
    readonly notebook: NotebookPanel,
    readonly target: TabTarget,
    dialogs: ISessionContext.IDialogs,
  ) {
    const content = new KernelView({
      session: notebook.sessionContext,
      dialogs,
      rendermime: Promise.resolve(notebook.content.rendermime),
      openRequest: () => ["show", target],
      preview: isRunning(notebook) ? target.screen : undefined,
      withoutTorch: target.name
        ? `The kernel has no model called ${target.name}. Run the cell that makes it.`
        : "This bench ended with its kernel. Run its cell again, and press Open in a tab.",
    });
    super({ content });
    this.id = randomId();
    const label = target.name || "Workbench";
    Object.assign(this.title, { label, icon, caption: `${label} in ${notebook.title.label}` });
    notebook.disposed.connect(() => this.dispose(), this);
  }

  override close(): void {
    if (!this.content.isTraining) return super.close();
    const stop = Dialog.warnButton({ label: "Stop and close", accept: true });
    void showDialog({
      title: "Stop the training?",
      body: `“${this.title.label}” is training, which ends with this tab. It keeps its weights.`,
      buttons: [Dialog.cancelButton(), stop],
    }).then(({ button }) => button.accept && super.close());
  }

  override dispose(): void {
    const kernel = this.isDisposed ? null : this.content.openIn;
    if (kernel && !kernel.isDisposed) request(kernel, ["hide", this.target]).catch(console.warn);
    super.dispose();
  }
}

/** Opens the tabs: from the Models panel, from a screen's own button, and after a reload. */
export class ModelViews {
  private readonly tracker = new WidgetTracker<ModelView>({ namespace: "workbench-views" });

  constructor(
    private readonly app: JupyterFrontEnd,
    notebooks: INotebookTracker,
    private readonly dialogs: ISessionContext.IDialogs,
    restorer: ILayoutRestorer,
  ) {
    app.commands.addCommand(RESTORE, {
      label: "Restore a Model's Tab",
      describedBy: {
        args: { type: "object", properties: { path: TEXT, name: TEXT, screen: TEXT } },
      },
      execute: ({ path, name, screen }) => {
        const notebook = notebooks.find(({ context }) => context.path === path);
        if (!notebook) throw new Error("Its notebook is not open."); // The restorer then forgets it.
        this.add(notebook, { name, screen } as TabTarget);
      },
    });
    void restorer.restore(this.tracker, {
      command: RESTORE,
      args: ({ notebook, target }) => ({ path: notebook.context.path, ...target }),
      name: ({ notebook, target }) => `${keyOf(target)}:${notebook.context.path}`,
      when: notebooks.restored,
    });
    document.body.classList.add("wb-has-tabs");
    document.addEventListener(OPEN_TAB_EVENT, (event) => {
      const notebook = notebooks.find(({ node }) => node.contains(event.target as Node));
      if (notebook) void this.openScreen(notebook, (event as CustomEvent<string>).detail);
    });
  }

  open(notebook: NotebookPanel, target: TabTarget): void {
    const isSame = (view: ModelView) =>
      view.notebook === notebook && keyOf(view.target) === keyOf(target);
    this.app.shell.activateById((this.tracker.find(isSame) ?? this.add(notebook, target)).id);
  }

  /** A running cell would keep the bench's name waiting, so the tab then goes without. */
  private async openScreen(notebook: NotebookPanel, screen: string): Promise<void> {
    const [kernel, target] = [notebook.sessionContext.session?.kernel, { name: "", screen }];
    const canAsk = kernel && !isRunning(notebook);
    const name = canAsk && (await request(kernel, ["find_name", target]).catch(console.warn));
    this.open(notebook, typeof name === "string" ? { name, screen: "" } : target);
  }

  private add(notebook: NotebookPanel, target: TabTarget): ModelView {
    const last = this.tracker.filter((other) => other.notebook === notebook).at(-1);
    const view = new ModelView(notebook, target, this.dialogs);
    // A hidden notebook has no width, as while the page is restored.
    const isNarrow = notebook.isVisible && notebook.node.offsetWidth < 2 * LEAST_WIDTH;
    const mode = last || isNarrow ? "tab-after" : "split-right";
    this.app.shell.add(view, "main", { mode, ref: (last ?? notebook).id });
    void this.tracker.add(view);
    notebook.context.pathChanged.connect(() => void this.tracker.save(view), view);
    return view;
  }
}
