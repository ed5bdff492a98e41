/** Decides which blocks stand side by side, and where wires pass them. */
import { Graph, layout } from "@dagrejs/dagre";

import type { Box } from "../diagram";
import type { Block } from "./block";

const LANE = 9;
const BETWEEN_BLOCKS = 12;

/** A wire between two of some blocks, by position. -1 is their top, and their number the bottom. */
export interface Edge {
  source: Box;
  from: number;
  to: number;
}

export interface Ranks {
  /** For each block, its rank from the top, and the x of its main path. */
  spots: { rank: number; x: number }[];
  /** For each edge, its x in each of the ranks that it passes. */
  passes: number[][];
}

/** One block below another, with a lane on the left for each tensor that skips some. */
export function inOneColumn(blocks: Block[], edges: Edge[]): Ranks {
  const spans = new Map<Box, [number, number]>();
  for (const { source, from, to } of edges)
    if (to > from + 1) spans.set(source, [from + 1, Math.max(to, spans.get(source)?.[1] ?? 0)]);
  const [taken, lanes] = [blocks.map(() => 0), new Map<Box, number>()];
  for (const [source, [from, to]] of [...spans].sort(([, a], [, b]) => a[1] - a[0] - b[1] + b[0])) {
    // Two lanes that meet end to end would look like one.
    const near = taken.slice(Math.max(from - 1, 0), to + 1);
    const lane = Math.max(...near, ...blocks.slice(from, to).map(({ left }) => left)) + LANE;
    taken.fill(lane, from, to);
    lanes.set(source, -lane);
  }
  return {
    spots: blocks.map((_, rank) => ({ rank, x: 0 })),
    passes: edges.map(({ source, from, to }) =>
      Array<number>(to - from - 1).fill(lanes.get(source) ?? 0),
    ),
  };
}

/** Dagre ranks and orders the branches. Each rank is then moved to keep the main path straight. */
export function inBranches(blocks: Block[], edges: Edge[]): Ranks {
  const graph = new Graph({ multigraph: true });
  // With no heights, a rank's y is twice its number.
  graph.setGraph({ ranksep: 2, nodesep: BETWEEN_BLOCKS, edgesep: LANE });
  for (const end of [-1, blocks.length]) graph.setNode(`${end}`, { width: 0, height: 0 });
  blocks.forEach(({ left, right }, at) =>
    graph.setNode(`${at}`, { width: left + right, height: 0 }),
  );
  edges.forEach(({ from, to }, at) => graph.setEdge(`${from}`, `${to}`, {}, `${at}`));
  blocks.forEach((_, at) => {
    if (!edges.some(({ to }) => to === at)) graph.setEdge("-1", `${at}`, { weight: 0 });
    if (!edges.some(({ from }) => from === at))
      graph.setEdge(`${at}`, `${blocks.length}`, { weight: 0 });
  });
  layout(graph);

  const spots = blocks.map(({ left, right }, at) => {
    const { x, y } = graph.node(`${at}`) as { x: number; y: number };
    return { rank: y / 2 - 1, x: x + (left - right) / 2 };
  });
  const passes = edges.map(({ from, to }, at) => {
    const { points } = graph.edge(`${from}`, `${to}`, `${at}`) as {
      points: { x: number; y: number }[];
    };
    return points.slice(1, -1).flatMap(({ x, y }) => (y % 2 ? [] : x));
  });
  const shifts: number[] = [];
  for (const at of mainPath(blocks, edges)) {
    const { from, to } = edges[at] as Edge;
    passes[at]?.forEach((x, passed) => (shifts[(spots[from]?.rank ?? -1) + 1 + passed] = x));
    for (const spot of [spots[from], spots[to]]) if (spot) shifts[spot.rank] = spot.x;
  }
  const shiftAt = (rank: number) => shifts[rank] ?? shifts.find((x) => x !== undefined) ?? 0;
  return straightened(blocks, edges, {
    spots: spots.map(({ rank, x }) => ({ rank, x: x - shiftAt(rank) })),
    passes: passes.map((xs, at) => {
      const start = (spots[(edges[at] as Edge).from]?.rank ?? -1) + 1;
      return xs.map((x, passed) => x - shiftAt(start + passed));
    }),
  });
}

/** Keeps each edge at one x through all the ranks that it passes, where nothing is in the way. */
function straightened(blocks: Block[], edges: Edge[], { spots, passes }: Ranks): Ranks {
  const startOf = ({ from }: Edge) => (spots[from]?.rank ?? -1) + 1;
  edges.forEach((edge, at) => {
    const [xs, start] = [passes[at] ?? [], startOf(edge)];
    const hitsBlock = (x: number) =>
      spots.some(({ rank, x: middle }, n) => {
        const { left, right } = blocks[n] as Block;
        return xs[rank - start] !== undefined && x > middle - left - 4 && x < middle + right + 4;
      });
    const hitsEdge = (x: number) =>
      edges.some(
        (other, n) =>
          other.source !== edge.source &&
          passes[n]?.some(
            (each, passed) =>
              xs[startOf(other) + passed - start] !== undefined && Math.abs(each - x) < 4,
          ),
      );
    const ends = [spots[edge.to]?.x, spots[edge.from]?.x].filter((x) => x !== undefined);
    const choices = [...ends, ...xs.toSorted((a, b) => Math.abs(a) - Math.abs(b))];
    const free = xs.length ? choices.find((x) => !hitsBlock(x) && !hitsEdge(x)) : undefined;
    if (free !== undefined) xs.fill(free);
  });
  return { spots, passes };
}

/** The positions of the edges along the way from top to bottom that has the most boxes. */
function mainPath(blocks: Block[], edges: Edge[]): number[] {
  // A way that starts at the top beats one that starts at a parameter.
  const best = new Map([[-1, { length: 1.5, via: [] as number[] }]]);
  edges.forEach(({ from, to }, at) => {
    const [before, block] = [best.get(from) ?? { length: 1, via: [] }, blocks[to]];
    const length = before.length + (block ? block.last - block.first + 1 : blocks.length);
    if (length > (best.get(to)?.length ?? 0)) best.set(to, { length, via: [...before.via, at] });
  });
  return [...best.values()].reduce((a, b) => (b.length > a.length ? b : a)).via;
}
