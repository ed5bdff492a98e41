/** Lays out a range of a diagram's boxes from top to bottom, in their frames. */
import { type Box, isBox, type Item } from "../diagram";
import { assemble } from "./assemble";
import { type Block, boxBlock, framed, type Wiring } from "./block";
import { type Edge, inBranches, inOneColumn } from "./ranks";

/** Dagre's time grows with the blocks that edges pass. At this many it takes about 0.1 s. */
const MOST_PASSES = 600;

/** A frame that reaches beyond the range is drawn around its part of it. */
export function column(items: Item[], wiring: Wiring, first = 0, last = Infinity): Block | null {
  const blocks = items.flatMap((item) => {
    if (isBox(item)) return item.index >= first && item.index <= last ? boxBlock(item, wiring) : [];
    const inner = column(item.items, wiring, first, last);
    return inner ? framed(item, inner) : [];
  });
  return blocks.length ? connected(blocks, wiring) : null;
}

function connected(blocks: Block[], wiring: Wiring): Block {
  if (blocks.length === 1) return blocks[0] as Block;
  const edges = edgesOf(blocks, wiring);
  const isFed = new Set(edges.filter(({ from, to }) => to === from + 1).map(({ to }) => to));
  if (edges.every(({ from }) => from >= 0)) isFed.add(0);
  if (blocks.every((_, at) => isFed.has(at)))
    return assemble(blocks, edges, inOneColumn(blocks, edges));

  // Only the stretches that branch need dagre, and it is much faster on each alone.
  const cuts = blocks
    .map((_, at) => at)
    .filter((at) => {
      const crossing = edges.filter(({ from, to }) => from < at && to >= at);
      return !at || (isFed.has(at) && crossing.every(({ from }) => from === at - 1));
    });
  if (cuts.length > 1) {
    const stretches = cuts.map((cut, at) => connected(blocks.slice(cut, cuts[at + 1]), wiring));
    const between = edgesOf(stretches, wiring);
    return assemble(stretches, between, inOneColumn(stretches, between));
  }
  const passes = edges.reduce((sum, { from, to }) => sum + to - from, 0);
  return assemble(blocks, edges, (passes > MOST_PASSES ? inOneColumn : inBranches)(blocks, edges));
}

/** They are in the order of their targets. */
function edgesOf(blocks: Block[], wiring: Wiring): Edge[] {
  const makers = new Map<Box, number>();
  const edges = blocks.flatMap((block, to) => {
    for (const source of block.exits.keys()) makers.set(source, to);
    return [...block.entries.keys()].map((source) => ({
      source,
      from: makers.get(source) ?? -1,
      to,
    }));
  });
  const last = blocks.at(-1)?.last ?? 0;
  for (const [source, from] of makers)
    if (wiring.isUsedAfter(source, last)) edges.push({ source, from, to: blocks.length });
  return edges;
}
