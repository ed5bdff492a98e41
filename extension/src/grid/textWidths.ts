/** Measures how wide each column would have to be to cut none of its text. */
import type { ColumnInfo, RowRecord } from "../protocol";
import { cellOf, INDENT } from "./layout";
import { isOperation } from "./rows";

/** Returns the width of a text in pixels. */
export type Measure = (text: string) => number;

/** By a column's id. A column in which no row has a cell is left out. */
export interface TextWidths {
  widest: Map<string, number>;
  /** The widest module cell of a registered kind. */
  widestKind: number;
}

const FOLD_ARROW = 13;
const FUNCTION_MARK = 17;
const NO_CELL = -1;

/** Measures text on a canvas, and each distinct text only once. */
export function canvasMeasure(font: string): Measure {
  const context = document.createElement("canvas").getContext("2d");
  if (context) context.font = font;
  const known = new Map<string, number>();
  return (text) => {
    if (!known.has(text)) known.set(text, context?.measureText(text).width ?? 0);
    return known.get(text) ?? 0;
  };
}

/** The function that it returns measures each row once. A row that changes is a new object. */
export function textMeasurer(
  columns: ColumnInfo[],
  measure: Measure,
  isFlat: boolean,
): (rows: RowRecord[]) => TextWidths {
  const known = new WeakMap<RowRecord, number[]>();
  const moduleAt = columns.findIndex(({ id }) => id === "module");

  function needed(row: RowRecord, id: string): number {
    if (id === "depth" || id === "options") return measure(String(row[id]).slice(0, 40));
    if (id === "name") return measure(isFlat ? row.path : row.name);
    if (id === "module") {
      const bold = row.foreign ? row.label.length : 0;
      const marks = FOLD_ARROW + (row.operations ? FUNCTION_MARK : 0);
      return measure(row.label) + bold + marks + (isFlat ? 0 : row.depth * INDENT);
    }
    const cell = cellOf(row, id);
    return cell ? measure(cell.text) : NO_CELL;
  }

  return (rows) => {
    const most = columns.map(() => NO_CELL);
    let widestKind = 0;
    for (const row of rows) {
      let widths = known.get(row);
      if (!widths) known.set(row, (widths = columns.map(({ id }) => needed(row, id))));
      for (let at = 0; at < most.length; at++) most[at] = Math.max(most[at] ?? 0, widths[at] ?? 0);
      if (!row.foreign && !isOperation(row))
        widestKind = Math.max(widestKind, widths[moduleAt] ?? 0);
    }
    const entries = columns.map(({ id }, at): [string, number] => [id, most[at] ?? NO_CELL]);
    return { widest: new Map(entries.filter(([, width]) => width !== NO_CELL)), widestKind };
  };
}
