/** A widget of the kernel's, filling a tab. It comes back when the kernel does. */
import type { ISessionContext } from "@jupyterlab/apputils";
import { type IRenderMimeRegistry, MimeModel } from "@jupyterlab/rendermime";
import type { Kernel, KernelMessage } from "@jupyterlab/services";
import { Panel, Widget } from "@lumino/widgets";

import { element } from "../dom";
import { interpreter, request, Unable } from "./requests";

const WIDGET = "application/vnd.jupyter.widget-view+json";

export interface ViewOptions {
  session: ISessionContext;
  dialogs: ISessionContext.IDialogs;
  /** It must be able to draw that kernel's widgets. */
  rendermime: Promise<IRenderMimeRegistry>;
  /** The request that displays the widget. */
  opening: (kernel: Kernel.IKernelConnection) => [name: string, args: object];
}

type Action = [label: string, act: () => unknown];

export class KernelView extends Panel {
  /** Answers to an earlier one are of a kernel that is gone. */
  private attempt = 0;
  private isLost = false;

  constructor(private readonly options: ViewOptions) {
    super();
    this.addClass("wb-KernelView");
    const { session } = options;
    session.kernelChanged.connect(() => void this.open(), this);
    session.statusChanged.connect((_, status) => this.statusChanged(status), this);
    this.say("Starting the kernel…");
    if (session.session?.kernel) void this.open();
  }

  private get chooseKernel(): Action {
    return ["Choose a kernel", () => this.options.dialogs.selectKernel(this.options.session)];
  }

  private statusChanged(status: Kernel.Status): void {
    if (status === "restarting" || status === "autorestarting" || status === "dead") {
      this.attempt++;
      this.isLost = true;
      if (status === "dead") this.say("The kernel has died.", this.chooseKernel);
      else this.say("The kernel is restarting…");
    } else if (status === "idle" && this.isLost) {
      void this.open();
    }
  }

  private async open(): Promise<void> {
    const { session, opening } = this.options;
    const [attempt, kernel] = [++this.attempt, session.session?.kernel];
    const isCurrent = () => attempt === this.attempt && !this.isDisposed;
    this.isLost = false;
    if (!kernel && !session.hasNoKernel) return this.say("Starting the kernel…");
    if (!kernel) return this.say("The model needs a kernel.", this.chooseKernel);
    this.say("Opening the model… It waits while the kernel runs a cell or imports torch.");
    try {
      const rendermime = await this.options.rendermime;
      if (!isCurrent()) return;
      await request(kernel, ...opening(kernel), ({ content }) => {
        if (isCurrent() && WIDGET in content.data) this.draw(rendermime, content);
      });
    } catch (error) {
      const python = error instanceof Unable && (await interpreter(kernel));
      if (!isCurrent()) return;
      const again: Action = ["Try again", () => this.open()];
      const { message } = error as Error;
      if (!python) return this.say(message, again);
      const cure = element("code", "", `${python} -m pip install .`);
      const cause = `The kernel “${session.kernelDisplayName}” cannot run Workbench: ${message}.`;
      const advice = " Choose one that has it, or run this in a clone of Workbench:";
      this.say([cause, advice, cure], this.chooseKernel, again);
    }
  }

  private draw(
    rendermime: IRenderMimeRegistry,
    { data }: KernelMessage.IDisplayDataMsg["content"],
  ) {
    const renderer = rendermime.createRenderer(WIDGET);
    this.replace(renderer);
    void renderer.renderModel(new MimeModel({ data, trusted: true }));
  }

  private say(text: string | (string | Node)[], ...actions: Action[]): void {
    const buttons = actions.map(([label, act]) => {
      const button = element("button", "jp-mod-styled jp-mod-accept", label);
      button.addEventListener("click", act);
      return button;
    });
    const words = element("p", "", ...[text].flat());
    words.role = actions.length ? "alert" : "status";
    const node = element("div", "wb-Message", words, element("div", "", ...buttons));
    this.replace(new Widget({ node }));
  }

  private replace(widget: Widget): void {
    for (const old of [...this.widgets]) old.dispose();
    this.addWidget(widget);
  }

  protected override onActivateRequest(): void {
    this.node.querySelector<HTMLElement>(".wb-grid-body")?.focus();
  }
}
