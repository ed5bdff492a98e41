/** What can be done to the rows, whether by a key, a button or one of JupyterLab's commands. */
import { type Command, COMMAND_EVENT, type Action } from "../commands";
import type { Editing } from "./editing";
import type { KernelConnection } from "./kernel";
import type { GridView } from "./view";

export type Actions = Record<Action, () => unknown>;

export function bindActions(
  view: GridView,
  editing: Editing,
  kernel: KernelConnection,
  signal: AbortSignal,
): Actions {
  const onRows = (name: "remove" | "duplicate" | "wrap" | "indent" | "outdent") => () =>
    kernel.perform(name, { keys: view.selected });
  const actions: Actions = {
    add: () => editing.addRow(),
    kinds: () => editing.chooseKind(),
    duplicate: onRows("duplicate"),
    wrap: onRows("wrap"),
    remove: () => {
      const unadded = editing.refused.filter((key) => view.tree.line(key)?.place);
      return unadded.length ? unadded.forEach((key) => editing.discard(key)) : onRows("remove")();
    },
    indent: onRows("indent"),
    outdent: onRows("outdent"),
    up: () => kernel.perform("shift", { keys: view.selected, by: -1 }),
    down: () => kernel.perform("shift", { keys: view.selected, by: 1 }),
    fix: () => editing.acceptOffer(view.active),
    undo: () => kernel.perform("undo", {}),
    redo: () => kernel.perform("redo", {}),
    run: () => kernel.perform("run", {}),
    diagnose: () => kernel.perform("diagnose", {}),
    train: () => kernel.perform("train", {}),
  };

  function onCommand(event: Event): void {
    const command = (event as CustomEvent<Command>).detail;
    if ("source" in command) return command.answer(kernel.source(command.source));
    if (!view.hasFocus) view.focus();
    actions[command.action]();
  }

  view.root.addEventListener(COMMAND_EVENT, onCommand, { signal });
  return actions;
}
