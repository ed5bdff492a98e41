/** Handles the keys that are pressed on a screen, and keeps them from the notebook around it. */
import type { Action } from "../commands";
import type { Actions } from "./actions";
import type { Bar } from "./bar";
import type { Editing } from "./editing";
import { HISTORY_KEYS, type KeyAction, meaningOf, shortcut } from "./keymap";
import { isEditable } from "./layout";
import type { Unfolding } from "./operations";
import type { GridView } from "./view";

const SCREEN = ".wb-screen";
const SUPPRESS_SHORTCUTS = "data-lm-suppress-shortcuts";
/** Save, Save As and the command palette. */
const JUPYTER_KEYS = ["Mod+s", "Mod+Shift+s", "Mod+Shift+c"];

function belongsToScreen(event: KeyboardEvent): boolean {
  const isInCell = (event.target as Element).closest?.(`.jp-Cell ${SCREEN}`);
  return !!isInCell && !JUPYTER_KEYS.includes(shortcut(event));
}

/** Without this, `b` would add a notebook cell and `d d` would delete one. */
function keepFromJupyterLab(event: KeyboardEvent): void {
  if (belongsToScreen(event)) event.stopPropagation();
}

let suppressing: Element | null = null;

/**
 * Notebook 7 handles keys in the capture phase, unless the focused element has an attribute.
 * The attribute is set anew for each key, since it would also block Ctrl+S if it stayed.
 */
function keepFromNotebook7(event: KeyboardEvent): void {
  suppressing?.removeAttribute(SUPPRESS_SHORTCUTS);
  suppressing = belongsToScreen(event) ? (event.target as Element) : null;
  suppressing?.setAttribute(SUPPRESS_SHORTCUTS, "");
}

function handle(event: KeyboardEvent, action: () => unknown): void {
  event.preventDefault();
  event.stopPropagation();
  action();
}

export function bindKeys(
  view: GridView,
  editing: Editing,
  actions: Actions,
  bar: Bar,
  unfolding: Unfolding,
  signal: AbortSignal,
): void {
  const find = (selector: string) =>
    view.root.closest(SCREEN)?.querySelector<HTMLElement>(selector);
  const edit = (typed?: string) => {
    if (view.active && isEditable(view.column)) editing.begin(view.active, view.column, typed);
  };
  const allActions: Record<Action | KeyAction, () => unknown> = {
    ...actions,
    edit: () => edit(),
    clear: () => edit(""),
    discard: () => editing.refused.forEach((key) => editing.discard(key)),
    fold: () => view.active && unfolding.toggleRow(view.active),
    selectAll: () => view.selectAll(),
    filter: () => bar.focusFilter(),
  };

  function onGridKey(event: KeyboardEvent): void {
    const meaning = editing.isOpen ? null : meaningOf(event);
    switch (meaning?.type) {
      case "move":
        return handle(event, () => view.step(meaning.rows, meaning.columns, meaning.extend));
      case "action":
        return handle(event, allActions[meaning.action]);
      case "text":
        return handle(event, () => edit(meaning.text));
    }
  }

  /** Handles the keys that are pressed on the toolbar, the form and the charts. */
  function onScreenKey(event: KeyboardEvent): void {
    const target = event.target as Element;
    const undoOrRedo = HISTORY_KEYS[shortcut(event)];
    if (shortcut(event) === "Mod+." && target.closest(".wb-form")) {
      handle(event, () => find(".wb-form .wb-offer:not(.wb-hidden)")?.click());
    } else if (
      undoOrRedo &&
      !target.matches(
        "input[type=text], .wb-grid-body, .wb-grid-body *, .wb-editor *, .wb-palette *",
      )
    ) {
      handle(event, actions[undoOrRedo]);
    }
  }

  function refocusGrid(event: MouseEvent): void {
    const [target, byMouse] = [event.target as Element, event.detail > 0];
    // An offer's button disappears when it is clicked, and the notebook would get the focus.
    const isOffer = target.closest(".jupyter-button.wb-offer");
    if (isOffer || (byMouse && target.closest(".wb-toolbar button"))) view.focusInPlace();
  }

  /** JupyterLab keeps a click on a cell's prompt, among other places, from moving the focus. */
  function releaseFocus(event: MouseEvent): void {
    const [screen, target] = [view.root.closest(SCREEN), event.target as Element];
    // A click that gives the grid the focus, as on a command in the palette, must leave it there.
    if (!screen?.contains(document.activeElement) || screen.contains(target)) return;
    setTimeout(() => {
      const focused = document.activeElement;
      if (!(focused instanceof HTMLElement && screen.contains(focused))) return;
      focused.blur();
      target.closest<HTMLElement>("[tabindex]")?.focus({ preventScroll: true });
    });
  }

  /** The grid is not yet inside its screen when it is drawn. Adding a listener twice is harmless. */
  function listenToScreen(): void {
    const screen = view.root.closest<HTMLElement>(SCREEN);
    if (!screen) return;
    screen.tabIndex = -1; // A click anywhere on the screen then takes the focus from the notebook.
    screen.addEventListener("keydown", onScreenKey, { capture: true, signal });
    screen.addEventListener("keydown", keepFromJupyterLab, { signal });
    screen.addEventListener("click", refocusGrid, { signal });
  }

  window.addEventListener("keydown", keepFromNotebook7, { capture: true, signal });
  document.addEventListener("mousedown", releaseFocus, { capture: true, signal });
  view.body.addEventListener("keydown", onGridKey, { capture: true, signal });
  for (const type of ["focusin", "pointerdown"]) {
    document.addEventListener(type, listenToScreen, { capture: true, signal });
  }
}
