/** The side panel that lists the active notebook's models, and opens one beside it. */
import type { JupyterFrontEnd } from "@jupyterlab/application";
import { type ISessionContext, MainAreaWidget } from "@jupyterlab/apputils";
import { type INotebookTracker, NotebookActions, type NotebookPanel } from "@jupyterlab/notebook";
import { Widget } from "@lumino/widgets";

import { element, randomId } from "../dom";
import type { LabRequest } from "../protocol";
import { icon, plainIcon } from "./icon";
import { listModels, type ModelInfo } from "./listModels";
import { request, UnsupportedKernel } from "./requests";
import { KernelView } from "./kernelView";

const COUNT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** A model's tab beside its notebook. */
export class ModelView extends MainAreaWidget<KernelView> {
  constructor(
    readonly notebook: NotebookPanel,
    readonly name: string,
    dialogs: ISessionContext.IDialogs,
  ) {
    const session = notebook.sessionContext;
    const rendermime = Promise.resolve(notebook.content.rendermime);
    const openRequest = (): LabRequest => ["show", { name }];
    super({ content: new KernelView({ session, dialogs, rendermime, openRequest }) });
    this.id = randomId();
    Object.assign(this.title, { label: name, icon, caption: `${name} in ${notebook.title.label}` });
    notebook.disposed.connect(() => this.dispose(), this);
  }

  override dispose(): void {
    const kernel = this.isDisposed ? null : this.notebook.context?.sessionContext.session?.kernel;
    if (kernel) request(kernel, ["hide", { name: this.name }]).catch(console.warn);
    super.dispose();
  }
}

/** Lists the models again after each cell, and whenever the notebook or its kernel changes. */
export class ModelsPanel extends Widget {
  private readonly source = element("div", "wb-Models-source");
  private readonly body = element("div", "wb-Models-body");
  private readonly views = new Set<ModelView>();
  private notebook: NotebookPanel | null = null;
  private watched: ISessionContext | undefined;
  private listed = "";
  private requestCount = 0;

  constructor(
    private readonly app: JupyterFrontEnd,
    notebooks: INotebookTracker,
    private readonly dialogs: ISessionContext.IDialogs,
  ) {
    super();
    this.id = "workbench-models";
    this.addClass("wb-Models");
    Object.assign(this.title, { icon: plainIcon, caption: "Models" });
    Object.assign(this.node, { role: "region", ariaLabel: "Models" });
    this.node.append(element("h2", "", "Models"), this.source, this.body);
    notebooks.currentChanged.connect((_, notebook) => this.follow(notebook));
    app.shell.currentChanged?.connect((_, { newValue }) => {
      const current = newValue instanceof ModelView ? newValue.notebook : notebooks.currentWidget;
      if (current !== this.notebook) this.follow(current);
    });
    NotebookActions.executed.connect(this.refresh, this);
    this.follow(notebooks.currentWidget);
  }

  protected override onAfterShow(): void {
    this.refresh();
  }

  private follow(notebook: NotebookPanel | null): void {
    this.notebook = notebook;
    this.watched?.kernelChanged.disconnect(this.refresh, this);
    this.watched?.connectionStatusChanged.disconnect(this.refresh, this);
    this.watched = notebook?.sessionContext;
    this.watched?.kernelChanged.connect(this.refresh, this);
    this.watched?.connectionStatusChanged.connect(this.refresh, this); // It changes on a restart.
    this.showMessage("Waiting for the kernel…");
    this.refresh();
  }

  private readonly refresh = (): void => {
    const [count, notebook] = [++this.requestCount, this.notebook];
    const kernel = notebook?.sessionContext.session?.kernel;
    this.source.textContent = notebook?.title.label ?? "";
    if (!notebook)
      return this.showMessage("Open a notebook to see the PyTorch models in its kernel.");
    if (!kernel) return this.showMessage("Give the notebook a kernel to see its models.");
    if (!this.isVisible || kernel.connectionStatus !== "connected") return;
    listModels(kernel).then(
      (models) => count === this.requestCount && this.list(notebook, models),
      (error: Error) => {
        if (count !== this.requestCount) return;
        const advice =
          error instanceof UnsupportedKernel
            ? "This needs an IPython kernel."
            : "Run a cell to try again.";
        this.showMessage(`This kernel's models cannot be listed: ${error.message}. ${advice}`);
      },
    );
  };

  private showMessage(text: string): void {
    this.listed = "";
    this.body.replaceChildren(Object.assign(element("p", "", text), { role: "status" }));
  }

  private list(notebook: NotebookPanel, models: ModelInfo[]): void {
    if (!models.length)
      return this.showMessage("No models yet. Run a cell that makes a torch.nn.Module.");
    // Drawing the same list again would lose the keyboard focus.
    if (this.listed === JSON.stringify(models)) return;
    this.listed = JSON.stringify(models);
    const items = models.map(({ name, cls, parameters, devices }) => {
      const details = [`${COUNT.format(parameters)} parameters`, ...devices].join(" · ");
      const button = element("button", "", element("b", "", name), element("span", "", cls));
      button.append(element("small", "", details));
      button.title = `Open ${name}, with ${parameters.toLocaleString("en")} parameters`;
      button.addEventListener("click", () => this.open(notebook, name));
      return element("li", "", button);
    });
    this.body.replaceChildren(element("ul", "", ...items));
  }

  private open(notebook: NotebookPanel, name: string): void {
    const others = [...this.views].filter((view) => view.notebook === notebook);
    let view = others.find((other) => other.name === name);
    if (!view) {
      this.views.add((view = new ModelView(notebook, name, this.dialogs)));
      view.disposed.connect((gone) => this.views.delete(gone));
      const mode = others.length ? "tab-after" : "split-right";
      this.app.shell.add(view, "main", { mode, ref: (others.at(-1) ?? notebook).id });
    }
    this.app.shell.activateById(view.id);
  }
}
