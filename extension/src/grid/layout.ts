/** The grid's columns and measurements, which both the cells and the fitting of widths need. */
import type { Column, ColumnSet } from "../protocol";

export const ROW_HEIGHT = 24;
/** How far each level of the tree is indented, in pixels. */
export const INDENT = 11;

export const EDITABLE: readonly Column[] = ["depth", "module", "name", "options"];

export function isEditable(column: string | null | undefined): column is Column {
  return EDITABLE.some((editable) => editable === column);
}

export type ReadOnlyColumn =
  "parms" | "buffers" | "input" | "output" | "flops" | "memory" | "activation" | "gradient";

/** The columns that each set hides when the grid is too narrow for all of them. */
export const HIDDEN: Record<ColumnSet, ReadOnlyColumn[]> = {
  shapes: ["activation", "gradient"],
  gradients: ["input", "flops", "memory"],
};
