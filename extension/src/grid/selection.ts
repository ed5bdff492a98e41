/** The selected rows of a view. They are always rows that it shows, and never mere context. */
import type { Line, Tree } from "./tree";

export class Selection {
  /** The first is the one that the inspector shows. */
  keys: string[] = [];
  /** The row that has the focus. It can be a row that is only context, and so is not selected. */
  cursor: string | undefined;
  /** Where a selection that is extended with Shift began. */
  private anchor: string | undefined;

  constructor(private readonly tree: Tree) {}

  /** Takes a selection that was made elsewhere, and reveals its rows. */
  set(keys: string[]): void {
    this.keys = keys;
    this.cursor = this.anchor = keys[0];
    for (const key of keys) this.tree.reveal(key);
  }

  /** Moves the cursor to a row. With `extend`, it selects the rows from the anchor to that one. */
  moveTo(key: string, extend = false): void {
    const [from, to] = [this.tree.indexOf(this.anchor), this.tree.indexOf(key)];
    const start = extend && from >= 0 ? from : to;
    if (start === to) this.anchor = key;
    const range = this.tree.lines.slice(Math.min(start, to), Math.max(start, to) + 1);
    this.cursor = key;
    this.take(range.filter(start === to ? isSelectable : isInRange));
  }

  /** Adds a row, or takes it out unless it is the only one. */
  toggle(key: string): void {
    const others = this.keys.filter((other) => other !== key);
    const line = this.tree.line(key);
    if (others.length && others.length < this.keys.length) this.keys = others;
    else if (line && isSelectable(line)) this.keys = [key, ...others];
    this.cursor = this.keys[0] ?? key;
  }

  /** Selects the rows that match the filter, or without one all that are shown. */
  selectMatches(): void {
    this.take(this.tree.lines.filter(({ role }) => role === "match"));
    this.cursor = this.anchor = this.keys[0] ?? this.cursor;
  }

  /** Drops the rows that are no longer shown, so that no key acts on a row out of sight. */
  prune(): void {
    const chosen = new Set([...this.keys, this.cursor]);
    const shown = this.tree.lines.filter((line) => chosen.has(line.row.key));
    const staying = new Set(shown.filter(isSelectable).map(({ row }) => row.key));
    const wasSelected = this.keys.some((key) => key === this.cursor);
    this.keys = this.keys.filter((key) => staying.has(key));
    const stays = wasSelected
      ? this.keys.some((key) => key === this.cursor)
      : shown.some(({ row }) => row.key === this.cursor);
    if (!stays) this.cursor = this.keys[0];
  }

  private take(lines: Line[]): void {
    const keys = lines.map(({ row }) => row.key);
    this.keys = [...new Set([...keys.filter((key) => key === this.cursor), ...keys])];
  }
}

export function isSelectable({ role }: Line): boolean {
  return role !== "context";
}

/** A range passes over every parent that the filter did not match. */
function isInRange({ role, fold }: Line): boolean {
  return role === "match" || (role === "kept" && fold !== "open");
}
