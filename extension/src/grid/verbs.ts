/** What can be done to the rows, whether by a key, a button or one of JupyterLab's commands. */
import { type Command, COMMAND_EVENT, type Verb } from "../commands";
import type { Editing } from "./editing";
import type { Kernel } from "./kernel";
import type { GridView } from "./view";

export type Verbs = Record<Verb, () => unknown>;

export function bindVerbs(
  view: GridView,
  editing: Editing,
  kernel: Kernel,
  signal: AbortSignal,
): Verbs {
  const onRows = (name: "remove" | "duplicate" | "wrap" | "indent" | "outdent") => () =>
    kernel.perform(name, { keys: view.selected });
  const verbs: Verbs = {
    add: () => editing.addRow(),
    kinds: () => editing.chooseKind(),
    duplicate: onRows("duplicate"),
    wrap: onRows("wrap"),
    remove: () => {
      const unborn = editing.refused.filter((key) => view.tree.line(key)?.place);
      return unborn.length ? unborn.forEach((key) => editing.discard(key)) : onRows("remove")();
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

  function obey(event: Event): void {
    const command = (event as CustomEvent<Command>).detail;
    if ("source" in command) return command.answer(kernel.source(command.source));
    if (!view.hasFocus) view.focus();
    verbs[command.verb]();
  }

  view.root.addEventListener(COMMAND_EVENT, obey, { signal });
  return verbs;
}
