/** The keyboard. AG Grid moves the focus; everything else is here. */
import type { Editing } from "./editing";
import type { Kernel } from "./kernel";
import { isEditable } from "./protocol";
import type { GridView } from "./view";

const SCREEN = ".wb-screen";

function chord(event: KeyboardEvent): string {
  const modifiers = [
    event.ctrlKey || event.metaKey ? "Mod+" : "",
    event.altKey ? "Alt+" : "",
    event.shiftKey ? "Shift+" : "",
  ];
  return modifiers.join("") + (event.key.length === 1 ? event.key.toLowerCase() : event.key);
}

/** Without this, `b` would add a notebook cell and `d d` delete one. Saving still gets through. */
function shield(event: Event): void {
  if (chord(event as KeyboardEvent) !== "Mod+s") event.stopPropagation();
}

export function bindKeys(
  view: GridView,
  editing: Editing,
  kernel: Kernel,
  signal: AbortSignal,
): void {
  const filterBox = () => view.root.closest(SCREEN)?.querySelector<HTMLElement>(".wb-filter input");
  const onRows = (name: "remove" | "duplicate" | "indent" | "outdent") => () =>
    kernel.perform(name, { keys: view.selected });
  const edit = (typed?: string) => {
    const cell = view.focusedCell;
    if (cell && isEditable(cell.column)) editing.begin(cell.key, cell.column, typed);
  };
  const bindings: Record<string, () => unknown> = {
    Enter: () => edit(),
    F2: () => edit(),
    Backspace: () => edit(""),
    Escape: () => view.focusedCell && editing.discard(view.focusedCell.key),
    " ": () => view.active && view.toggle(view.active),
    Insert: () => editing.addRow(),
    "Alt+Enter": () => editing.addRow(),
    Delete: onRows("remove"),
    "Mod+Backspace": onRows("remove"),
    "Mod+d": onRows("duplicate"),
    "Alt+ArrowRight": onRows("indent"),
    "Alt+ArrowLeft": onRows("outdent"),
    "Alt+ArrowUp": () => kernel.perform("shift", { keys: view.selected, by: -1 }),
    "Alt+ArrowDown": () => kernel.perform("shift", { keys: view.selected, by: 1 }),
    "Mod+a": () => view.selectAll(),
    "Mod+f": () => filterBox()?.focus(),
    "Mod+z": () => kernel.perform("undo", {}),
    "Mod+Shift+z": () => kernel.perform("redo", {}),
    "Mod+y": () => kernel.perform("redo", {}),
    "Mod+Enter": () => kernel.perform("run", {}),
  };

  function inGrid(event: KeyboardEvent): void {
    if (editing.isOpen) return;
    // AltGr, which types characters on many keyboards, reports itself as Ctrl and Alt together.
    const types = event.key.length === 1 && !event.metaKey && event.ctrlKey === event.altKey;
    const action = bindings[chord(event)] ?? (types ? () => edit(event.key) : undefined);
    if (!action) return;
    event.preventDefault();
    event.stopPropagation();
    action();
  }

  function inScreen(event: Event): void {
    shield(event);
    const leavesFilter = ["Enter", "Escape", "ArrowDown"].includes((event as KeyboardEvent).key);
    if (leavesFilter && event.target === filterBox()) view.focus();
  }

  view.root.addEventListener("keydown", inGrid, { capture: true, signal });
  view.root.addEventListener("keydown", shield, { signal });
  // The toolbar and the form need the shield too, but the grid is not yet among them when it is
  // first drawn. Adding the same listener again does nothing.
  document.addEventListener(
    "focusin",
    () => view.root.closest(SCREEN)?.addEventListener("keydown", inScreen, { signal }),
    { capture: true, signal },
  );
}
