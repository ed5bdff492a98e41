/** How a widget hands its still picture to the JupyterLab plugin, which is another bundle. */
export const STILL_EVENT = "workbench:still";

export interface Still {
  /** The model id of the screen's outermost widget. */
  screen: string;
  html: string;
  /** The widget manager that has the widget. */
  manager: unknown;
  /** Whether the widget still has its counterpart in a kernel. */
  isLive: () => boolean;
}
