/** The side panel that lists the active notebook's models, and opens one beside it. */
import type { JupyterFrontEnd } from "@jupyterlab/application";
import type { ISessionContext } from "@jupyterlab/apputils";
import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import { KernelMessage } from "@jupyterlab/services";
import { Widget } from "@lumino/widgets";

import { element } from "../dom";
import { plainIcon } from "./icon";
import { listModels, type ModelInfo } from "./listModels";
import { ModelView, type ModelViews } from "./modelViews";
import { UnsupportedKernel } from "./requests";

const QUIET_MS = 200;
const COUNT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** Whether the kernel may have changed a model: it runs a cell, or has answered a widget. */
function mayChangeModels(message: KernelMessage.IMessage): boolean {
  const { msg_type: cause } = message.parent_header as Partial<KernelMessage.IHeader>;
  const isIdle = KernelMessage.isStatusMsg(message) && message.content.execution_state === "idle";
  return KernelMessage.isExecuteInputMsg(message) || (isIdle && cause === "comm_msg");
}

/** Lists the models again after each cell and edit, and when the notebook or its kernel changes. */
export class ModelsPanel extends Widget {
  private readonly source = element("div", "wb-Models-source");
  private readonly body = element("div", "wb-Models-body");
  private notebook: NotebookPanel | null = null;
  private watched: ISessionContext | undefined;
  private listed = "";
  private requestCount = 0;
  private timer?: ReturnType<typeof setTimeout>;

  constructor(
    app: JupyterFrontEnd,
    notebooks: INotebookTracker,
    private readonly views: ModelViews,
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
    this.follow(notebooks.currentWidget);
  }

  protected override onAfterShow(): void {
    this.refresh();
  }

  private follow(notebook: NotebookPanel | null): void {
    this.notebook = notebook;
    this.watched?.kernelChanged.disconnect(this.refresh, this);
    this.watched?.connectionStatusChanged.disconnect(this.refresh, this);
    this.watched?.iopubMessage.disconnect(this.noteMessage, this);
    this.watched = notebook?.sessionContext;
    this.watched?.iopubMessage.connect(this.noteMessage, this);
    this.watched?.kernelChanged.connect(this.refresh, this);
    this.watched?.connectionStatusChanged.connect(this.refresh, this); // It changes on a restart.
    this.showMessage("Waiting for the kernel…");
    this.refresh();
  }

  private readonly noteMessage = (_: unknown, message: KernelMessage.IMessage): void => {
    if (!mayChangeModels(message)) return;
    clearTimeout(this.timer);
    this.timer = setTimeout(this.refresh, QUIET_MS);
  };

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
      button.addEventListener("click", () => this.views.open(notebook, { name, screen: "" }));
      return element("li", "", button);
    });
    const focused = [...this.body.querySelectorAll("button")].findIndex((b) => b.matches(":focus"));
    this.body.replaceChildren(element("ul", "", ...items));
    items[focused]?.querySelector("button")?.focus();
  }
}
