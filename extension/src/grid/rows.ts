/** The kernel's rows in table order, and how they nest. */
import type { RowRecord } from "../protocol";

export class Rows {
  /** A patch makes a new array, so comparing it with an earlier one tells whether there was any. */
  all: RowRecord[] = [];
  /** For each position, that of the row's parent. The root's is -1. */
  parents: number[] = [];
  private positions = new Map<string, number>();

  get root(): RowRecord | undefined {
    return this.all[0];
  }

  /** Applies a `RowsUpdate`. */
  patch(changed: RowRecord[], order: string[] | null): void {
    if (order) {
      const news = new Map(changed.map((row) => [row.key, row]));
      this.all = order.flatMap((key) => news.get(key) ?? this.get(key) ?? []);
      this.positions = new Map(this.all.map(({ key }, at) => [key, at]));
    } else {
      this.all = [...this.all];
      for (const row of changed) if (this.get(row.key)) this.all[this.indexOf(row.key)] = row;
    }
    const branch: number[] = [];
    this.parents = this.all.map(({ depth }, at) => {
      branch[depth] = at;
      return Math.min(branch[depth - 1] ?? -1, at - 1);
    });
  }

  indexOf(key: string): number {
    return this.positions.get(key) ?? -1;
  }

  get(key: string): RowRecord | undefined {
    return this.all[this.indexOf(key)];
  }

  parentOf(at: number): number {
    return this.parents[at] ?? -1;
  }

  hasChildren(at: number): boolean {
    return this.parentOf(at + 1) === at;
  }

  /** The position that follows a row and all that is below it. */
  end(at: number): number {
    let end = at + 1;
    while (this.parentOf(end) >= at) end++;
    return end;
  }

  children(key: string): RowRecord[] {
    const at = this.indexOf(key);
    return this.all.filter((_, child) => this.parents[child] === at);
  }

  /** The nearest comes first. */
  *ancestors(key: string): Generator<RowRecord> {
    for (let at = this.parentOf(this.indexOf(key)); at >= 0; at = this.parentOf(at)) {
      yield this.all[at] as RowRecord;
    }
  }

  /** Each of the given rows with all below it, in table order. No row is in two of them. */
  subtrees(keys: string[]): RowRecord[][] {
    const chosen = new Set(keys);
    const found: RowRecord[][] = [];
    for (let at = 0; at < this.all.length; at++) {
      if (!chosen.has(this.all[at]?.key ?? "")) continue;
      found.push(this.all.slice(at, this.end(at)));
      at = this.end(at) - 1;
    }
    return found;
  }
}
