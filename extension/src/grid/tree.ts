/** The rows as one view shows them: folded, filtered, and with edits that are not yet applied. */
import { randomId } from "../dom";
import type { TypedCells, Column, Place, RowRecord } from "../protocol";

/** Typed text that is on its way to the kernel, or that the kernel refused. */
export interface Draft {
  cells: TypedCells;
  /** The keys of the other selected rows that the edit applies to. */
  others: string[];
  refusal?: { column: Column; message: string; alone?: string };
}

/** A visible row, with its state in this view. */
export interface Line {
  row: RowRecord;
  fold: "open" | "closed" | null;
  draft?: Draft;
  /** Where a row that the model does not have yet is to go. */
  place?: Place;
}

/** Holds the kernel's rows, and computes the visible `lines` from the folds and the filter. */
export class Tree {
  readonly drafts = new Map<string, Draft>();
  filter = "";
  lines: Line[] = [];
  rows: RowRecord[] = [];
  private byKey = new Map<string, RowRecord>();
  private readonly parents = new Map<string, RowRecord>();
  private readonly folded = new Set<string>();
  private readonly newRows = new Map<string, Place>();

  get root(): RowRecord | undefined {
    return this.rows[0];
  }

  /** Applies a `RowsUpdate`, and unfolds the way to any row with a new problem. */
  patch(changed: RowRecord[], order: string[] | null): void {
    const known = this.byKey;
    // A warning unfolds its row only when it is new, since a live run keeps sending the rows.
    const toReveal = changed.filter(
      (row) => row.problem || (hasWarning(row) && !hasWarning(known.get(row.key))),
    );
    for (const row of changed) known.set(row.key, row);
    this.rows = (order ?? this.rows.map((row) => row.key)).flatMap((key) => known.get(key) ?? []);
    if (order) this.byKey = new Map(this.rows.map((row) => [row.key, row]));
    for (const row of changed) this.newRows.delete(row.key);
    this.parents.clear();
    const branch: RowRecord[] = [];
    for (const row of this.rows) {
      const parent = branch[row.depth - 1];
      if (parent) this.parents.set(row.key, parent);
      branch[row.depth] = row;
    }
    for (const row of toReveal) this.reveal(row.key);
  }

  /** Recomputes `lines`. An unchanged line stays the same object, so it is not redrawn. */
  refresh(): void {
    const shown = this.filter.trim() ? this.matchesAndAncestors() : null;
    const [withChildren, before] = [new Set(this.parents.values()), this.lines];
    this.lines = [];
    let hiddenBelow = Infinity;
    for (const row of this.rows) {
      if (shown ? !shown.has(row) : row.depth > hiddenBelow) continue;
      const closed = !shown && this.folded.has(row.key);
      hiddenBelow = closed ? row.depth : Infinity;
      const fold = withChildren.has(row) ? (closed ? "closed" : "open") : null;
      const [old, draft] = [before[this.lines.length], this.drafts.get(row.key)];
      const isSame = old?.row === row && old.fold === fold && old.draft === draft;
      this.lines.push(isSame ? old : { row, fold, draft });
    }
    for (const [key, place] of this.newRows) this.showNewRow(key, place);
  }

  indexOf(key: string | undefined): number {
    return this.lines.findIndex((line) => line.row.key === key);
  }

  line(key: string | undefined): Line | undefined {
    return this.lines[this.indexOf(key)];
  }

  toggle(key: string): void {
    if (!this.folded.delete(key)) this.folded.add(key);
  }

  reveal(key: string): void {
    for (const ancestor of this.ancestors(key)) this.folded.delete(ancestor.key);
  }

  /** The given rows and all below them, in table order. */
  subtrees(keys: string[]): RowRecord[] {
    const chosen = new Set(keys);
    return this.rows.filter((row) =>
      [row, ...this.ancestors(row.key)].some(({ key }) => chosen.has(key)),
    );
  }

  /** Whether a row contains every word of the filter. Its ancestors are shown with it regardless. */
  matches({ path, label, options }: RowRecord): boolean {
    const text = `${path} ${label} ${options}`.toLowerCase();
    const words = this.filter.toLowerCase().split(/\s+/);
    return words.every((word) => text.includes(word));
  }

  /** The place that appears directly below a row: inside it if it is open, or else after it. */
  placeBelow(key: string | undefined): Place {
    const line = this.line(key);
    if (!line) return { where: "into", anchor: this.root?.key ?? "" };
    if (line.place && line.draft?.refusal) return line.place;
    const { row, fold } = line;
    const first = this.rows[this.rows.indexOf(row) + 1];
    if (fold === "open" && first) return { where: "before", anchor: first.key };
    const inside = row.depth === 0 || (row.container && !fold);
    return { where: inside ? "into" : "after", anchor: row.key };
  }

  /** Shows a blank row and returns its key, which the kernel gives to the real row. */
  beginNewRow(place: Place): string {
    const key = randomId();
    this.newRows.set(key, place);
    return key;
  }

  discardDraft(key: string): void {
    this.drafts.delete(key);
    this.newRows.delete(key);
  }

  private *ancestors(key: string): Generator<RowRecord> {
    for (let row = this.parents.get(key); row; row = this.parents.get(row.key)) yield row;
  }

  private matchesAndAncestors(): Set<RowRecord> {
    const found = this.rows.filter((row) => this.matches(row));
    return new Set(found.flatMap((row) => [row, ...this.ancestors(row.key)]));
  }

  private showNewRow(key: string, place: Place): void {
    const { where, anchor } = place;
    let index = Math.max(this.indexOf(anchor), 0);
    const level = this.lines[index]?.row.depth ?? 0;
    if (where !== "before") {
      do index++;
      while ((this.lines[index]?.row.depth ?? -1) > level);
    }
    const blank = { path: "", module: "", label: "", name: "", options: "", optionNames: [] };
    const depth = where === "into" ? level + 1 : level;
    const row = {
      ...blank,
      key,
      depth,
      rank: this.lines[index]?.row.rank,
      foreign: false,
      container: false,
    };
    this.lines.splice(index, 0, { row, fold: null, draft: this.drafts.get(key), place });
  }
}

function hasWarning(row: RowRecord | undefined): boolean {
  const marks = [row?.verdict, ...(row?.badges ?? [])];
  return marks.some((mark) => ["fail", "error", "warning"].includes(mark?.tone ?? ""));
}

/** A cell's text, which is the user's draft if there is one. */
export function cellText({ row, draft }: Line, column: Column): string {
  return draft?.cells[column] ?? String(row[column]);
}
