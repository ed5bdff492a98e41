import type { AnyModel } from "@anywidget/types";

/** Listen to a widget's model for as long as one view of it lives. */
export function listen<Message>(
  model: Pick<AnyModel, "on" | "off">,
  event: `change:${string}` | "msg:custom",
  handler: (message: Message) => void,
  signal: AbortSignal,
): void {
  model.on(event, handler);
  signal.addEventListener("abort", () => model.off(event, handler));
}
