/** Finds blocks of neighbouring calls that repeat, with the same layers and the same wiring. */
import type { Call } from "./calls";

const LONGEST_PERIOD = 256;
/** A repeat must spare at least this many calls. */
const LEAST_SPARED = 4;
/** Fewer blocks side by side, such as a query, a key and a value, are each drawn. */
const LEAST_PARALLEL = 4;

/** `count` blocks of `period` siblings each, from the sibling at `start`. */
export interface Run {
  start: number;
  period: number;
  count: number;
  /** How many tensors each block takes from the one before. It is 0 for blocks side by side. */
  handed: number;
}

export function findRuns(siblings: Call[], leaves: Call[]): Run[] {
  const runs: Run[] = [];
  for (let start = 0; start < siblings.length; start++) {
    let best: Run | null = null;
    const left = siblings.length - start;
    for (let period = 1; period <= Math.min(left / 2, LONGEST_PERIOD); period++) {
      if (best && period % best.period === 0) continue;
      const run = runAt(siblings, leaves, start, period);
      if (run && (!best || run.count * period > best.count * best.period)) best = run;
    }
    if (!best) continue;
    runs.push((best = aligned(best, siblings, leaves)));
    start = best.start + best.count * best.period - 1;
  }
  return runs;
}

/** Without containers, a run can begin in the middle of a block. This moves it to a boundary. */
function aligned(run: Run, siblings: Call[], leaves: Call[]): Run {
  const untidiness = ({ start, handed }: Run) =>
    handed + (siblings[start]?.node.family === "activation" ? 0.5 : 0);
  let best = run;
  for (let shift = 1; shift < run.period && untidiness(best) > 1; shift++) {
    const other = runAt(siblings, leaves, run.start + shift, run.period);
    if (other && untidiness(other) < untidiness(best)) best = other;
  }
  return best;
}

function runAt(siblings: Call[], leaves: Call[], start: number, period: number): Run | null {
  const [head, second] = [siblings[start], siblings[start + period]];
  if (!head || head.signature !== second?.signature) return null;
  const size = second.first - head.first;
  const repeatsAt = (at: number) =>
    siblings
      .slice(start, start + period)
      .every((call, offset) => call.signature === siblings[at + offset]?.signature);
  let count = 1;
  while (
    repeatsAt(start + count * period) &&
    isWiredAlike(leaves, head.first + (count - 1) * size, size, count === 1)
  )
    count++;
  const sources = leaves.slice(second.first, second.first + size).flatMap((leaf) => leaf.sources);
  const handed = new Set(sources.filter((at) => at >= head.first && at < second.first)).size;
  const isWorthIt = (count - 1) * size >= LEAST_SPARED && (handed || count >= LEAST_PARALLEL);
  return isWorthIt ? { start, period, count, handed } : null;
}

/** Whether one picture can stand for the block of `size` leaves at `first`, and for the next. */
function isWiredAlike(leaves: Call[], first: number, size: number, isHead: boolean): boolean {
  const [next, end] = [first + size, first + 2 * size];
  return leaves.slice(first, next).every((leaf, offset) => {
    const twin = leaves[next + offset] as Call;
    // Where later blocks read the one before them, the first reads what precedes it, or nothing.
    const isHanded = (source: number) => isHead && source >= first && source < next;
    const expected = twin.sources.filter((source) => !isHanded(source));
    const shifted = (source: number) =>
      twin.sources.includes(source) && source < first ? source : source + size;
    const own = leaf.sources.filter(
      (source) => !isHead || source >= first || twin.sources.includes(source),
    );
    const isFed =
      own.map(shifted).join() === expected.join() &&
      leaf.sources.length - own.length <= twin.sources.length - expected.length;
    // A block that feeds something far off, as in a U-Net, differs from one that does not.
    const isShared = (target: number) =>
      target < end || twin.targets.includes(target) || leaves[target]?.node.type === "output";
    return isFed && leaf.targets.every(isShared);
  });
}
