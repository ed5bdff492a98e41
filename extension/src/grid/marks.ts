/** Sums up the verdicts, findings and problems of hidden rows on the row that hides them. */
import type { Mark, RowRecord, Tone } from "../protocol";
import type { Rows } from "./rows";

const SEVERITY: Record<Tone, number> = {
  pass: 0,
  skip: 1,
  stale: 2,
  note: 3,
  warning: 4,
  fail: 5,
  error: 5,
};

/** The worst mark among the rows that a line hides. */
export interface HiddenMark {
  mark: Mark;
  /** The first row that has it. */
  row: RowRecord;
  /** How many rows have one that is as bad. */
  count: number;
}

export function severity(mark: Mark | null | undefined): number {
  return mark ? SEVERITY[mark.tone] : -1;
}

/** Whether a mark asks for the user's attention, unlike a check that passed or was skipped. */
export function isFinding(mark: Mark): boolean {
  return severity(mark) > SEVERITY.skip;
}

export function hasWarning(row: RowRecord | undefined): boolean {
  return [row?.verdict, ...(row?.badges ?? [])].some((mark) => severity(mark) >= SEVERITY.warning);
}

function worstMark(row: RowRecord): Mark | null | undefined {
  if (row.problem) return { text: "⚠ problem", hint: row.problem, tone: "error" };
  const cells = [row.activation, row.gradient, ...Object.values(row.measured ?? {})];
  const alarm = cells.find((cell) => cell?.alarm);
  if (alarm) return { text: alarm.text, hint: alarm.hint, tone: "error" };
  let worst = row.verdict;
  for (const badge of row.badges ?? []) if (severity(badge) > severity(worst)) worst = badge;
  return worst;
}

/** By the position of a shown row, the worst mark of the rows that it is the nearest one above. */
export function hiddenMarks(rows: Rows, shown: number[]): Map<number, HiddenMark> {
  const found = new Map<number, HiddenMark>();
  if (shown.length === rows.all.length) return found;
  const isShown = new Set(shown);
  rows.all.forEach((row, at) => {
    const mark = !isShown.has(at) && worstMark(row);
    if (!mark) return;
    let above = at;
    while (above >= 0 && !isShown.has(above)) above = rows.parentOf(above);
    const known = found.get(above);
    if (!known || severity(mark) > severity(known.mark)) found.set(above, { mark, row, count: 1 });
    else if (severity(mark) === severity(known.mark)) known.count++;
  });
  return found;
}

/** A row's own verdict, unless the rows that it hides have a worse mark. */
export function shownVerdict(row: RowRecord, hidden: HiddenMark | undefined): Mark | undefined {
  if (!hidden || severity(row.verdict) >= severity(hidden.mark)) return row.verdict ?? undefined;
  const { mark, row: inside } = hidden;
  return isFinding(mark) ? undefined : { ...mark, hint: `${inside.path}: ${mark.hint}` };
}
