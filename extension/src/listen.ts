import type { AnyModel } from "@anywidget/types";

/** Listens to a widget's model until the signal says that the view is gone. */
export function listen<Message>(
  model: Pick<AnyModel, "on" | "off">,
  event: `change:${string}` | "msg:custom",
  handler: (message: Message) => void,
  signal: AbortSignal,
): void {
  model.on(event, handler);
  signal.addEventListener("abort", () => model.off(event, handler));
}
