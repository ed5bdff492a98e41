/** Column widths that fit the text, so that the options get all the room that is left. */
import { INDENT, LEFT_OUT } from "./columns";
import type { Figures, Row } from "./protocol";

const PADDING = 11;
const LEAST_FOR_OPTIONS = 80;
// All columns show in a grid this wide, if that leaves the options room to be read.
const ROOM_FOR_ALL = { grid: 1100, options: 200 };
const LEAST_FOR_BUFFERS = 660;
const YIELDING = ["name", "module"];

interface Fit {
  text?: (row: Row) => string | undefined;
  beside?: (row: Row) => number;
  /** The most of the grid's width that the column takes, unless its header needs more. */
  share: number;
}

const FITS: Record<string, Fit> = {
  depth: { text: (row) => String(row.depth), beside: () => 16, share: 0.1 },
  module: {
    text: (row) => row.label,
    // The fold mark, and a little more for the bold type of a foreign row.
    beside: (row) => row.depth * INDENT + 13 + (row.foreign ? row.label.length : 0),
    share: 0.24,
  },
  name: { text: (row) => row.name, share: 0.11 },
  parms: { text: (row) => row.parms?.text, share: 0.1 },
  buffers: { text: (row) => row.buffers?.text, share: 0.1 },
  input: { text: (row) => row.input?.text, share: 0.13 },
  output: { text: (row) => row.output?.text, share: 0.15 },
  flops: { text: (row) => row.flops?.text, beside: () => 4, share: 0.1 },
  memory: { text: (row) => row.memory?.text, share: 0.1 },
  activation: { beside: () => 72, share: 0.08 },
  gradient: { beside: () => 72, share: 0.08 },
};

/** The width that a row needs in each column. A row that changes is a new object. */
const NEEDS = new WeakMap<Row, number[]>();

/**
 * The columns to show, with their widths: those of a view, or just those listed.
 * `chosen` holds the widths that the user has dragged columns to.
 */
export function fittedWidths(
  rows: Row[],
  view: Figures | string[],
  room: number,
  font: string,
  chosen: Map<string, number>,
): { key: string; newWidth: number }[] {
  const context = document.createElement("canvas").getContext("2d");
  if (!context || room <= 0) return [];
  context.font = font;
  const known = new Map<string, number>();
  const measure = (text = ""): number => {
    if (!known.has(text)) known.set(text, context.measureText(text).width);
    return known.get(text) ?? 0;
  };
  const fits = Object.values(FITS);
  const needs = rows.map((row) => {
    const found =
      NEEDS.get(row) ?? fits.map((f) => measure(f.text?.(row)) + (f.beside?.(row) ?? 0));
    NEEDS.set(row, found);
    return found;
  });
  const all = Object.entries(FITS).map(([key, { share }], at) => {
    const widest = needs.reduce((most, row) => Math.max(most, row[at] ?? 0), 0);
    const most = room * share * (Array.isArray(view) ? 2 : 1);
    const fitted = Math.max(
      Math.min(widest, most),
      measure(key === "flops" ? "FLOPs" : key) - 2,
      Array.isArray(view) ? 60 : 0,
    );
    return { key, newWidth: chosen.get(key) ?? Math.ceil(fitted) + PADDING };
  });
  const rest = (some: typeof all) => some.reduce((free, { newWidth }) => free - newWidth, room);
  const allFit = room >= ROOM_FOR_ALL.grid && rest(all) >= ROOM_FOR_ALL.options;
  const isCramped = (key: string) => key === "buffers" && room < LEAST_FOR_BUFFERS;
  const widths = all
    .filter(({ key }) => !isCramped(key))
    .filter(({ key }) =>
      Array.isArray(view) ? view.includes(key) : allFit || !LEFT_OUT[view].some((id) => id === key),
    );
  let left = rest(widths);
  // Where room is short, the module and the name give way before any figure is pushed out of view.
  for (const width of widths.filter(({ key }) => YIELDING.includes(key) && !chosen.has(key))) {
    const cut = Math.min(Math.max(LEAST_FOR_OPTIONS - left, 0), Math.floor(width.newWidth / 4));
    width.newWidth -= cut;
    left += cut;
  }
  const options = chosen.get("options") ?? Math.max(left, LEAST_FOR_OPTIONS);
  return [...widths, { key: "options", newWidth: options }];
}
