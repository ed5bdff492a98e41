/** Which rows a filter shows, and why. */
import type { RowRecord } from "../protocol";
import { matching, namesOperation } from "./patterns";
import { isOperation, type Rows } from "./rows";

/**
 * Why a row is shown. A `context` row only holds others, and a `kept` one does not match but was
 * added, edited or asked for since the filter was typed.
 */
export type Role = "match" | "context" | "kept";

export function searchedText({ path, label, options }: RowRecord): string {
  return `${path} ${label} ${options}`.toLowerCase();
}

/** A word is found anywhere in a row's text, or is a pattern of paths. */
function finder(rows: Rows, word: string): (row: RowRecord, text: string) => boolean {
  const candidates = rows.all.filter((row) => isOperation(row) === namesOperation(word));
  const paths = matching(
    word,
    candidates.map(({ path }) => path),
  );
  return paths.size ? (row) => paths.has(row.path) : (_, text) => text.includes(word);
}

/**
 * Each row's role by position, or undefined where it is hidden. A row that has the words itself is
 * still only context for the matches inside it, as in a ConvBNReLU, unless all of its rows match.
 */
export function filterRoles(rows: Rows, filter: string, kept: Set<string>): (Role | undefined)[] {
  const words = filter
    .toLowerCase()
    .split(/\s+/)
    .map((word) => finder(rows, word));
  const roles = new Array<Role | undefined>(rows.all.length);
  const [holdsMatch, holdsOther, holdsShown] = [new Set(), new Set(), new Set()];
  for (let at = rows.all.length - 1; at >= 0; at--) {
    const [row, parent] = [rows.all[at] as RowRecord, rows.parentOf(at)];
    const text = searchedText(row);
    const hasWords = words.every((finds) => finds(row, text));
    // The root's options may be a whole config, and an edit of the root is one of the whole model.
    const isMatch = hasWords && !(holdsOther.has(at) && (holdsMatch.has(at) || at === 0));
    if (isMatch) roles[at] = "match";
    else if (kept.has(row.key)) roles[at] = "kept";
    else if (hasWords || holdsShown.has(at)) roles[at] = "context";
    if (hasWords || holdsMatch.has(at)) holdsMatch.add(parent);
    if (!hasWords || holdsOther.has(at)) holdsOther.add(parent);
    if (roles[at]) holdsShown.add(parent);
  }
  return roles;
}
