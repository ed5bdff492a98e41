/** The keyboard. */
import type { Editing } from "./editing";
import { isEditable } from "./protocol";
import type { Verbs } from "./verbs";
import type { GridView } from "./view";

const SCREEN = ".wb-screen";
const NO_SHORTCUTS = "data-lm-suppress-shortcuts";
/** Save, Save As and the command palette. */
const FOR_JUPYTER = ["Mod+s", "Mod+Shift+s", "Mod+Shift+c"];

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

function isOurs(event: KeyboardEvent): boolean {
  const isInCell = (event.target as Element).closest?.(`.jp-Cell ${SCREEN}`);
  return !!isInCell && !FOR_JUPYTER.includes(chord(event));
}

/** Without this, `b` would add a notebook cell and `d d` delete one. */
function shield(event: KeyboardEvent): void {
  if (isOurs(event)) event.stopPropagation();
}

let marked: Element | null = null;

/**
 * Notebook 7 takes keys on their way down. Its mark works only on the focused element itself, and
 * one that stayed on an ancestor would hold back Ctrl+S too.
 */
function shieldEarly(event: KeyboardEvent): void {
  marked?.removeAttribute(NO_SHORTCUTS);
  marked = isOurs(event) ? (event.target as Element) : null;
  marked?.setAttribute(NO_SHORTCUTS, "");
}

export function bindKeys(
  view: GridView,
  editing: Editing,
  verbs: Verbs,
  signal: AbortSignal,
): void {
  const find = (selector: string) =>
    view.root.closest(SCREEN)?.querySelector<HTMLElement>(selector);
  const filterBox = () => find(".wb-filter input");
  const edit = (typed?: string) => {
    if (view.active && isEditable(view.column)) editing.begin(view.active, view.column, typed);
  };
  const history: Record<string, () => unknown> = {
    "Mod+z": verbs.undo,
    "Mod+Shift+z": verbs.redo,
    "Mod+y": verbs.redo,
  };
  const bindings: Record<string, () => unknown> = {
    Enter: () => edit(),
    F2: () => edit(),
    Backspace: () => edit(""),
    Escape: () => editing.refused.forEach((key) => editing.discard(key)),
    " ": () => view.active && view.toggle(view.active),
    Insert: verbs.add,
    "Alt+Enter": verbs.add,
    "Mod+k": verbs.kinds,
    Delete: verbs.remove,
    "Mod+Backspace": verbs.remove,
    "Mod+d": verbs.duplicate,
    "Mod+g": verbs.wrap,
    "Alt+ArrowRight": verbs.indent,
    "Alt+ArrowLeft": verbs.outdent,
    "Alt+ArrowUp": verbs.up,
    "Alt+ArrowDown": verbs.down,
    "Mod+.": verbs.fix,
    "Mod+a": () => view.selectAll(),
    "Mod+f": () => filterBox()?.focus(),
    ...history,
    "Mod+Enter": verbs.run,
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

  window.addEventListener("keydown", shieldEarly, { capture: true, signal });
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
