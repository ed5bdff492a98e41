/** Puts ranked blocks together, and routes the wires through the gaps between the ranks. */
import type { Box } from "../diagram";
import { type Block, joined, moved, path, type Point, radiusOf, type Wire } from "./block";
import type { Edge, Ranks } from "./ranks";

const ARROW = 8;
const TRACK = 6;
const MOST_TRACKS = 6;

/** An edge's x above each gap that it crosses, and then below the last. */
interface Route {
  edge: Edge;
  /** Gap number n is above rank n. */
  firstGap: number;
  xs: number[];
  /** Whether it turns into the side of a round box, instead of its top. */
  isSideways: boolean;
}

export function assemble(blocks: Block[], edges: Edge[], ranks: Ranks): Block {
  const { spots } = ranks;
  const count = Math.max(...spots.map((spot) => spot.rank)) + 1;
  const { routes, entries, exits } = routesOf(blocks, edges, ranks);

  // Wires that move sideways in a gap each get a track, unless they share their source or target.
  const tracks = Array.from({ length: count + 1 }, () => [] as unknown[]);
  for (const route of routes) {
    for (const [gap, id] of turnsOf(route, blocks))
      if (!tracks[gap]?.includes(id))
        tracks[gap]?.[typeof id === "number" ? "push" : "unshift"](id);
  }
  const heights = Array<number>(count).fill(0);
  blocks.forEach(({ height }, at) => {
    const rank = spots[at]?.rank ?? 0;
    heights[rank] = Math.max(heights[rank] ?? 0, height);
  });
  let height = 0;
  const gaps = tracks.map((ids, gap) => {
    const [top, turning] = [height, Math.min(ids.length, MOST_TRACKS) * TRACK];
    height += turning + (gap === count || (gap === 0 && !entries.size) ? 0 : ARROW);
    const bottom = height;
    height += heights[gap] ?? 0;
    return {
      top,
      bottom,
      trackAt: (id: unknown) => top + (turning * (ids.indexOf(id) + 0.5)) / ids.length,
    };
  });
  const topOf = (at: number) => gaps[spots[at]?.rank ?? 0]?.bottom ?? 0;

  const wires = routes.map((route): Wire => {
    const { edge, xs, firstGap, isSideways } = route;
    const [from, to] = [blocks[edge.from], blocks[edge.to]];
    const points: Point[] = path(xs[0] ?? 0, from ? topOf(edge.from) + from.height : 0);
    for (const [gap, id] of turnsOf(route, blocks)) {
      const y = gaps[gap]?.trackAt(id) ?? 0;
      points.push(...path(xs[gap - firstGap] ?? 0, y, xs[gap - firstGap + 1] ?? 0, y));
    }
    const [before = 0, x = 0] = xs.slice(-2);
    if (to && isSideways) {
      const y = topOf(edge.to) + radiusOf(to);
      points.push(...path(before, y, x + Math.sign(before - x) * radiusOf(to), y));
    } else points.push([x, to ? topOf(edge.to) : height]);
    return { source: edge.source, points, target: to?.box };
  });

  const xs = blocks.flatMap(({ left, right }, at) =>
    [-left, right].map((x) => x + (spots[at]?.x ?? 0)),
  );
  for (const route of routes) xs.push(Math.min(...route.xs), Math.max(...route.xs));
  return {
    ...joined(
      blocks.map((block, at) => moved(block, spots[at]?.x ?? 0, topOf(at))),
      wires,
    ),
    first: blocks[0]?.first ?? 0,
    last: blocks.at(-1)?.last ?? 0,
    left: -xs.reduce((a, b) => Math.min(a, b)),
    right: xs.reduce((a, b) => Math.max(a, b)),
    height,
    entries,
    exits,
  };
}

function routesOf(blocks: Block[], edges: Edge[], { spots, passes }: Ranks) {
  const [entries, exits] = [new Map<Box, number>(), new Map<Box, number>()];
  const keepInnermost = (ports: Map<Box, number>, source: Box, x = 0) => {
    if (Math.abs(x) < Math.abs(ports.get(source) ?? Infinity)) ports.set(source, x);
  };
  const routes = edges.map((edge, at): Route => {
    const { source, from, to } = edge;
    const port = (block: number, side: "entries" | "exits") =>
      blocks[block] ? [(spots[block]?.x ?? 0) + (blocks[block][side].get(source) ?? 0)] : [];
    const xs = [...port(from, "exits"), ...(passes[at] ?? []), ...port(to, "entries")];
    if (!blocks[from]) keepInnermost(entries, source, xs[0]);
    if (!blocks[to]) keepInnermost(exits, source, xs.at(-1));
    return { edge, firstGap: (spots[from]?.rank ?? -1) + 1, xs, isSideways: false };
  });
  for (const route of routes) {
    const { edge, xs } = route;
    const to = blocks[edge.to];
    if (!blocks[edge.from]) xs.unshift(entries.get(edge.source) ?? 0);
    if (!to) xs.push(exits.get(edge.source) ?? 0);
    const [before = 0, x = 0] = xs.slice(-2);
    const isAlone = () => spots.filter(({ rank }) => rank === spots[edge.to]?.rank).length === 1;
    route.isSideways =
      !!to && radiusOf(to) > 0 && Math.abs(before - x) > 2 * radiusOf(to) && isAlone();
  }
  return { routes, entries, exits };
}

/** The gaps in which a route moves sideways, each with what it shares a track by. */
function turnsOf({ edge, xs, firstGap, isSideways }: Route, blocks: Block[]): [number, unknown][] {
  const to = blocks[edge.to];
  const isMerge = to?.box && to.entries.size > 1;
  return xs.slice(1).flatMap((x, step): [number, unknown][] => {
    const isLast = step === xs.length - 2;
    if (Math.abs(x - (xs[step] ?? 0)) < 0.5 || (isLast && isSideways)) return [];
    return [[firstGap + step, isLast && isMerge ? edge.to : edge.source]];
  });
}
