/** Chooses the columns that fit, by priority, and shares the width out among them. */
import type { ColumnInfo } from "../protocol";
import type { ColumnChoice } from "./columnChoice";
import type { Measure, TextWidths } from "./textWidths";

const PADDING = 11;
/** The first column has the handle for dragging its row. */
const HANDLE = 16;
/** The arrow and the bold type in the header of a ranked column. */
const ARROW = 24;
/** What a column loses outside the chosen group. A column below it takes only spare room. */
const HALF_PRIORITY = 50;

export interface FitInput {
  columns: ColumnInfo[];
  text: TextWidths;
  measure: Measure;
  width: number;
  group: string;
  choice: ColumnChoice;
  rankedBy?: string;
}

interface Sized {
  id: string;
  priority: number;
  least: number;
  wanted: number;
}

/** The least text width that is of any use, and the most that the column should take. */
function textRange({ id, look }: ColumnInfo, { text, width, rankedBy }: FitInput): number[] {
  const widest = text.widest.get(id) ?? 0;
  const upTo = (...limits: number[]) => limits.map((limit) => Math.min(widest, limit));
  if (id === "module") return upTo(Math.max(text.widestKind, 0.26 * width), 0.4 * width);
  if (id === "name") return rankedBy ? upTo(0.38 * width, 0.45 * width) : upTo(64, 0.2 * width);
  if (id === "options") return [72, 150];
  if (look === "chart") return [68, Math.min(Math.max(0.07 * width, 68), 120)];
  return upTo(100, Math.max(0.15 * width, 100));
}

function sized(column: ColumnInfo, input: FitInput): Sized {
  const { id, title, group } = column;
  const { choice, rankedBy } = input;
  const header = input.measure(title) - 2 + (id === rankedBy ? ARROW : 0);
  const [least = 0, wanted = 0] = textRange(column, input).map((text) => {
    const cell = text + (id === "depth" ? HANDLE : 0);
    return choice.widths[id] ?? Math.ceil(Math.max(cell, header)) + PADDING;
  });
  // A ranking means nothing without the figure and the path.
  const isNeeded = id === "module" || (!!rankedBy && (id === rankedBy || id === "name"));
  const isOut = !isNeeded && (choice.shown[id] === false || (!!rankedBy && id === "depth"));
  let priority = column.priority - (group && group !== input.group ? HALF_PRIORITY : 0);
  if (isOut) priority = -Infinity;
  else if (isNeeded || choice.shown[id]) priority = Infinity;
  return { id, priority, least, wanted: Math.max(least, wanted) };
}

/** The widths of the columns to show, by id, from left to right. */
export function fitWidths(input: FitInput): Map<string, number> {
  const all = input.columns
    .filter(({ id }) => input.text.widest.has(id))
    .map((c) => sized(c, input));
  const byPriority = [...all].sort((a, b) => b.priority - a.priority || 0);
  const chosen: Sized[] = [];
  for (const column of byPriority.filter(({ priority }) => priority > -Infinity)) {
    const size = column.priority < HALF_PRIORITY ? "wanted" : "least";
    const total = [...chosen, column].reduce((sum, each) => sum + each[size], HANDLE);
    if (column.priority < Infinity && total > input.width) break;
    chosen.push(column);
  }
  const widths = new Map(all.filter((c) => chosen.includes(c)).map(({ id, least }) => [id, least]));
  let spare = [...widths.values()].reduce((left, width) => left - width, input.width);
  const grow = (id: string | undefined, by: number) => {
    if (id === undefined || id in input.choice.widths) return;
    widths.set(id, (widths.get(id) ?? 0) + by);
    spare -= by;
  };
  const [first] = widths.keys();
  if (first !== "depth" && !input.rankedBy) grow(first, HANDLE);
  for (const { id, least, wanted } of chosen)
    grow(id, Math.min(wanted - least, Math.max(spare, 0)));
  const filler = ["options", "name", "module"].find((id) => widths.has(id));
  grow(filler, Math.max(spare, 0));
  return widths;
}
