/** Tells how many dimensions arrive at a place in the model, for completing conv to conv2d. */
import type { Place } from "../protocol";
import type { Rows } from "./rows";

const IMAGES = 4;

/**
 * The ranks at a place, the likeliest first: its own, then those before it and after it. At the end
 * of an image model a batch has rank 2, which suits a batchnorm1d, and the 4 before it a conv2d.
 */
export function inputRanks(rows: Rows, { where, anchor }: Place): number[] {
  const at = rows.indexOf(anchor);
  const own = rows.all[at];
  if (!own) return [IMAGES];
  const position = where === "before" ? at : rows.end(at);
  const holders = new Set([...rows.ancestors(anchor), ...(where === "into" ? [own] : [])]);
  const last = rows.children(anchor).at(-1);
  const ranks = [
    { before: own.rank, after: own.outputRank, into: last ? last.outputRank : own.rank }[where],
    ...rows.all
      .slice(0, position)
      .reverse()
      .flatMap((row) => [holders.has(row) ? 0 : row.outputRank, row.rank]),
    ...rows.all.slice(position).map((row) => row.rank),
    IMAGES,
  ];
  return [...new Set(ranks)].flatMap((rank) => (rank ? [rank] : []));
}
