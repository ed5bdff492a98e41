/** Fits the columns to their text, and gives the options column all the width that is left. */
import type { ColumnSet, RowRecord } from "../protocol";
import { HIDDEN, INDENT } from "./layout";

const PADDING = 11;
const MIN_OPTIONS_WIDTH = 80;
/** All columns show if the grid is this wide and the options column still gets this much. */
const MIN_WIDTHS_FOR_ALL = { grid: 1100, options: 200 };
const MIN_GRID_WIDTH_FOR_BUFFERS = 660;
const SHRINKABLE = ["name", "module"];

/** Returns the width of a text in pixels. */
export type Measure = (text: string) => number;

interface Sizing {
  text?: (row: RowRecord) => string | undefined;
  /** The pixels that the cell needs besides its text. */
  extra?: (row: RowRecord) => number;
  /** The largest share of the grid's width that the column takes, unless its header needs more. */
  share: number;
}

const SIZINGS: Record<string, Sizing> = {
  depth: { text: (row) => String(row.depth), extra: () => 16, share: 0.1 },
  module: {
    text: (row) => row.label,
    // The indent, the fold arrow, and a little more for the bold type of a foreign row.
    extra: (row) => row.depth * INDENT + 13 + (row.foreign ? row.label.length : 0),
    share: 0.24,
  },
  name: { text: (row) => row.name, share: 0.11 },
  parms: { text: (row) => row.parms?.text, share: 0.1 },
  buffers: { text: (row) => row.buffers?.text, share: 0.1 },
  input: { text: (row) => row.input?.text, share: 0.13 },
  output: { text: (row) => row.output?.text, share: 0.15 },
  flops: { text: (row) => row.flops?.text, extra: () => 4, share: 0.1 },
  memory: { text: (row) => row.memory?.text, share: 0.1 },
  activation: { extra: () => 72, share: 0.08 },
  gradient: { extra: () => 72, share: 0.08 },
};

/** Caches the width that a row needs in each column. A row that changes is a new object. */
const neededWidths = new WeakMap<RowRecord, number[]>();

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

/**
 * Chooses the columns to show and their widths. `columns` is a named set or an exact list, and
 * `dragged` holds the widths that the user has set by hand.
 */
export function fitWidths(
  rows: RowRecord[],
  columns: ColumnSet | string[],
  gridWidth: number,
  measure: Measure,
  dragged: Map<string, number>,
): { key: string; newWidth: number }[] {
  if (gridWidth <= 0) return [];
  const isList = Array.isArray(columns);
  const sizings = Object.values(SIZINGS);
  const needs = rows.map((row) => {
    const needed =
      neededWidths.get(row) ??
      sizings.map(({ text, extra }) => measure(text?.(row) ?? "") + (extra?.(row) ?? 0));
    neededWidths.set(row, needed);
    return needed;
  });
  const all = Object.entries(SIZINGS).map(([key, { share }], at) => {
    const widest = needs.reduce((most, row) => Math.max(most, row[at] ?? 0), 0);
    const limit = gridWidth * share * (isList ? 2 : 1);
    const header = measure(key === "flops" ? "FLOPs" : key) - 2;
    const fitted = Math.max(Math.min(widest, limit), header, isList ? 60 : 0);
    return { key, newWidth: dragged.get(key) ?? Math.ceil(fitted) + PADDING };
  });
  const remainder = (some: typeof all) =>
    some.reduce((free, { newWidth }) => free - newWidth, gridWidth);
  const allFit =
    gridWidth >= MIN_WIDTHS_FOR_ALL.grid && remainder(all) >= MIN_WIDTHS_FOR_ALL.options;
  const widths = all
    .filter(({ key }) => key !== "buffers" || gridWidth >= MIN_GRID_WIDTH_FOR_BUFFERS)
    .filter(({ key }) =>
      isList ? columns.includes(key) : allFit || !HIDDEN[columns].some((id) => id === key),
    );
  let left = remainder(widths);
  // In a narrow grid, the module and the name shrink before any column is pushed out of view.
  for (const width of widths.filter(({ key }) => SHRINKABLE.includes(key) && !dragged.has(key))) {
    const cut = Math.min(Math.max(MIN_OPTIONS_WIDTH - left, 0), Math.floor(width.newWidth / 4));
    width.newWidth -= cut;
    left += cut;
  }
  const options = dragged.get("options") ?? Math.max(left, MIN_OPTIONS_WIDTH);
  return [...widths, { key: "options", newWidth: options }];
}
