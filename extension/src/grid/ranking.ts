/** Orders the rows by the figures in one column. */
import type { ColumnInfo, RowRecord } from "../protocol";
import { cellOf } from "./layout";
import type { Rows } from "./rows";

export interface Ranking {
  column: ColumnInfo;
  largestFirst: boolean;
}

/** Each click on a column goes on from largest first, to smallest first, to the model's order. */
export function nextRanking(now: Ranking | null, column: ColumnInfo): Ranking | null {
  if (now?.column.id !== column.id) return { column, largestFirst: true };
  return now.largestFirst ? { column, largestFirst: false } : null;
}

/**
 * The rows' positions in ranked order. A NaN comes first and a row without a figure last. A parent
 * is left out if it has no figure, or only the sum of its children's, unless it is in `kept`.
 */
export function ranked(rows: Rows, { column, largestFirst }: Ranking, kept: Set<string>): number[] {
  const inChildren = new Array<number>(rows.all.length).fill(0);
  const entries: { at: number; tier: number; value: number }[] = [];
  for (let at = rows.all.length - 1; at >= 0; at--) {
    const [row, parent] = [rows.all[at] as RowRecord, rows.parentOf(at)];
    const { value, alarm } = cellOf(row, column.id) ?? {};
    const below = inChildren[at] ?? 0;
    if (parent >= 0) inChildren[parent] = (inChildren[parent] ?? 0) + (value ?? below);
    const hasOwn = value !== undefined && !(column.cumulative && value <= below);
    if (hasOwn || alarm || !rows.hasChildren(at) || kept.has(row.key)) {
      entries.push({ at, tier: alarm ? 0 : value === undefined ? 2 : 1, value: value ?? 0 });
    }
  }
  const sign = largestFirst ? -1 : 1;
  entries.sort((a, b) => a.tier - b.tier || sign * (a.value - b.value) || a.at - b.at);
  return entries.map(({ at }) => at);
}
