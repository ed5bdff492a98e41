/** What each key means in the grid, as a pure function of the key event. */
import type { Action } from "../commands";

type Key = Pick<KeyboardEvent, "key" | "ctrlKey" | "metaKey" | "altKey" | "shiftKey">;

/** What only a key can do. JupyterLab's commands and the toolbar can also start an `Action`. */
export type KeyAction = "edit" | "clear" | "discard" | "fold" | "selectAll" | "filter";

export type KeyMeaning =
  | { type: "move"; rows: number; columns: number; extend: boolean }
  | { type: "action"; action: Action | KeyAction }
  | { type: "text"; text: string };

/** The rows and columns that a key moves by. With Shift, it extends the selection. */
const MOVES: Record<string, [rows: number, columns: number]> = {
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

/** These also work when the focus is on the toolbar or a panel. */
export const HISTORY_KEYS: Record<string, Action> = {
  "Mod+z": "undo",
  "Mod+Shift+z": "redo",
  "Mod+y": "redo",
};

const ACTIONS: Record<string, Action | KeyAction> = {
  Enter: "edit",
  F2: "edit",
  Backspace: "clear",
  Escape: "discard",
  " ": "fold",
  "Shift+ ": "unfold",
  "Mod+Shift+ ": "operations",
  Insert: "add",
  "Alt+Enter": "add",
  "Mod+k": "kinds",
  Delete: "remove",
  "Mod+Backspace": "remove",
  "Mod+Delete": "ablate",
  "Mod+d": "duplicate",
  "Mod+g": "wrap",
  "Alt+ArrowRight": "indent",
  "Alt+ArrowLeft": "outdent",
  "Alt+ArrowUp": "up",
  "Alt+ArrowDown": "down",
  "Mod+.": "fix",
  "Mod+a": "selectAll",
  "Mod+f": "filter",
  "Mod+Enter": "run",
  ...HISTORY_KEYS,
};

/** Names a key with its modifiers, such as `Mod+Shift+z`. `Mod` is Ctrl or Cmd. */
export function shortcut(event: Key): string {
  const modifiers = [
    event.ctrlKey || event.metaKey ? "Mod+" : "",
    event.altKey ? "Alt+" : "",
    event.shiftKey ? "Shift+" : "",
  ];
  return modifiers.join("") + (event.key.length === 1 ? event.key.toLowerCase() : event.key);
}

export function meaningOf(event: Key): KeyMeaning | null {
  const move = MOVES[shortcut(event).replace("Shift+", "")];
  if (move) return { type: "move", rows: move[0], columns: move[1], extend: event.shiftKey };
  const action = ACTIONS[shortcut(event)];
  if (action) return { type: "action", action };
  // AltGr, which types characters on many keyboards, reports itself as Ctrl and Alt together.
  const isText = event.key.length === 1 && !event.metaKey && event.ctrlKey === event.altKey;
  return isText ? { type: "text", text: event.key } : null;
}
