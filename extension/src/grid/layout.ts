/** The grid's columns and measurements, which both the cells and the fitting of widths need. */
import type { Cell, Column, RowRecord } from "../protocol";

export const ROW_HEIGHT = 24;
/** How far each level of the tree is indented, in pixels. */
export const INDENT = 11;

export const EDITABLE: readonly Column[] = ["depth", "module", "name", "options"];

export function isEditable(column: string | null | undefined): column is Column {
  return EDITABLE.some((editable) => editable === column);
}

/** A row's cell in a read-only column. The kernel names the columns, so tsc cannot check the id. */
export function cellOf(row: RowRecord, id: string): Cell | undefined {
  if (isEditable(id)) return undefined;
  return row.measured?.[id] ?? (row as unknown as Record<string, Cell | undefined>)[id];
}
