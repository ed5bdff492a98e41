/** The keyboard. */
import type { Editing } from "./editing";
import type { Kernel } from "./kernel";
import { isEditable } from "./protocol";
import type { GridView } from "./view";

const SCREEN = ".wb-screen";

/** Rows and columns to move by. */
const STEPS: Record<string, [number, number]> = {
  ArrowUp: [-1, 0],
  ArrowDown: [1, 0],
  ArrowLeft: [0, -1],
  ArrowRight: [0, 1],
  PageUp: [-12, 0],
  PageDown: [12, 0],
  Home: [0, -Infinity],
  End: [0, Infinity],
  "Mod+Home": [-Infinity, 0],
  "Mod+End": [Infinity, 0],
  "Mod+ArrowUp": [-Infinity, 0],
  "Mod+ArrowDown": [Infinity, 0],
  "Mod+ArrowLeft": [0, -Infinity],
  "Mod+ArrowRight": [0, Infinity],
};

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
  const find = (selector: string) =>
    view.root.closest(SCREEN)?.querySelector<HTMLElement>(selector);
  const filterBox = () => find(".wb-filter input");
  const onRows = (name: "remove" | "duplicate" | "wrap" | "indent" | "outdent") => () =>
    kernel.perform(name, { keys: view.selected });
  const edit = (typed?: string) => {
    if (view.active && isEditable(view.column)) editing.begin(view.active, view.column, typed);
  };
  const refused = () => view.selected.filter((key) => view.tree.drafts.get(key)?.refusal);
  const remove = () => {
    const unborn = refused().filter((key) => view.tree.line(key)?.place);
    return unborn.length ? unborn.forEach((key) => editing.discard(key)) : onRows("remove")();
  };
  const history: Record<string, () => unknown> = {
    "Mod+z": () => kernel.perform("undo", {}),
    "Mod+Shift+z": () => kernel.perform("redo", {}),
    "Mod+y": () => kernel.perform("redo", {}),
  };
  const bindings: Record<string, () => unknown> = {
    Enter: () => edit(),
    F2: () => edit(),
    Backspace: () => edit(""),
    Escape: () => refused().forEach((key) => editing.discard(key)),
    " ": () => view.active && view.toggle(view.active),
    Insert: () => editing.addRow(),
    "Alt+Enter": () => editing.addRow(),
    Delete: remove,
    "Mod+Backspace": remove,
    "Mod+d": onRows("duplicate"),
    "Mod+g": onRows("wrap"),
    "Alt+ArrowRight": onRows("indent"),
    "Alt+ArrowLeft": onRows("outdent"),
    "Alt+ArrowUp": () => kernel.perform("shift", { keys: view.selected, by: -1 }),
    "Alt+ArrowDown": () => kernel.perform("shift", { keys: view.selected, by: 1 }),
    "Mod+.": () => editing.acceptOffer(view.active),
    "Mod+a": () => view.selectAll(),
    "Mod+f": () => filterBox()?.focus(),
    ...history,
    "Mod+Enter": () => kernel.perform("run", {}),
  };

  function inGrid(event: KeyboardEvent): void {
    if (editing.isOpen) return;
    // AltGr, which types characters on many keyboards, reports itself as Ctrl and Alt together.
    const types = event.key.length === 1 && !event.metaKey && event.ctrlKey === event.altKey;
    const step = STEPS[chord(event).replace("Shift+", "")];
    const action = step ? () => view.step(...step, event.shiftKey) : bindings[chord(event)];
    run(event, action ?? (types ? () => edit(event.key) : undefined));
  }

  /** Keys pressed on the toolbar, the form and the charts. */
  function besideGrid(event: KeyboardEvent): void {
    if (event.target === filterBox()) {
      if (["Enter", "Escape", "ArrowDown"].includes(event.key)) run(event, () => view.focus());
    } else if (chord(event) === "Mod+." && (event.target as Element).closest(".wb-form")) {
      run(event, () => find(".wb-form .wb-offer:not(.wb-hidden)")?.click());
    } else if (!(event.target as Element).matches("input[type=text], .wb-grid *")) {
      run(event, history[chord(event)]);
    }
  }

  function afterClick(event: MouseEvent): void {
    const [target, byMouse] = [event.target as Element, event.detail > 0];
    // An offer vanishes once it is taken, and the focus would fall to the notebook.
    const isOffer = target.closest(".jupyter-button.wb-offer");
    if (isOffer || (byMouse && target.closest(".wb-toolbar button"))) view.focus();
  }

  /** The grid is not yet inside the screen when it is first drawn. Adding a listener again is idle. */
  function adoptScreen(): void {
    const screen = view.root.closest<HTMLElement>(SCREEN);
    if (!screen) return;
    screen.tabIndex = -1; // A click anywhere on it then keeps the keys from the notebook.
    screen.addEventListener("keydown", besideGrid, { capture: true, signal });
    screen.addEventListener("keydown", shield, { signal });
    screen.addEventListener("click", afterClick, { signal });
  }

  view.root.addEventListener("keydown", inGrid, { capture: true, signal });
  for (const type of ["focusin", "pointerdown"]) {
    document.addEventListener(type, adoptScreen, { capture: true, signal });
  }
}

function run(event: KeyboardEvent, action: (() => unknown) | undefined): void {
  if (!action) return;
  event.preventDefault();
  event.stopPropagation();
  action();
}
