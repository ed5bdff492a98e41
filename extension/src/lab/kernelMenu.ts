/** Connects JupyterLab's Kernel menu and status bar to model files and to a notebook's models. */
import type { JupyterFrontEnd } from "@jupyterlab/application";
import type { IKernelStatusModel, ISessionContext } from "@jupyterlab/apputils";
import type { IKernelMenu, IMainMenu } from "@jupyterlab/mainmenu";
import type { Widget } from "@lumino/widgets";

import { NO_ARGUMENTS } from "./commands";
import { ModelDocument } from "./document";
import { ModelView } from "./modelViews";

const CLEAR = "workbench:clear-outputs";

type Entry = Exclude<keyof IKernelMenu.IKernelUser, "clearWidget">;

function sessionOf(widget: Widget | null): ISessionContext | null {
  return widget instanceof ModelDocument || widget instanceof ModelView
    ? widget.content.session
    : null;
}

const isEnabled = (widget: Widget | null) => !!sessionOf(widget);

export function addKernelCommands(
  { commands, shell }: JupyterFrontEnd,
  dialogs: ISessionContext.IDialogs,
  menu: IMainMenu | null,
  status: IKernelStatusModel | null,
): void {
  function add(entry: Entry, label: string, act: (session: ISessionContext) => unknown): void {
    const id = `workbench:${entry.replace(/[A-Z]/g, (letter) => `-${letter.toLowerCase()}`)}`;
    commands.addCommand(id, {
      label,
      describedBy: NO_ARGUMENTS,
      isEnabled: () => isEnabled(shell.currentWidget),
      execute: async () => {
        const session = sessionOf(shell.currentWidget);
        if (session) await act(session);
      },
    });
    menu?.kernelMenu.kernelUsers[entry].add({ id, isEnabled });
  }

  add("interruptKernel", "Interrupt Kernel", ({ session }) => {
    const widget = shell.currentWidget;
    return widget instanceof ModelDocument
      ? widget.connection.interrupt()
      : session?.kernel?.interrupt();
  });
  add("reconnectToKernel", "Reconnect to Kernel", ({ session }) => session?.kernel?.reconnect());
  add("restartKernel", "Restart Kernel…", (session) => dialogs.restart(session));
  add("shutdownKernel", "Shut Down Kernel", (session) => session.shutdown());
  add("changeKernel", "Change Kernel…", (session) => dialogs.selectKernel(session));
  // Without this, the entry that restarts and clears would be a second "Restart Kernel…".
  const clear = { label: "Clear Outputs", describedBy: NO_ARGUMENTS, isEnabled: () => false };
  commands.addCommand(CLEAR, { ...clear, execute: () => undefined });
  menu?.kernelMenu.kernelUsers.clearWidget.add({ id: CLEAR, isEnabled });
  status?.addSessionProvider(sessionOf);
}
