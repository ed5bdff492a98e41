/** Lays a diagram out, and chooses how much of a model to unfold for the space that there is. */
import type { Calls } from "../calls";
import { type Diagram, fold, isBox } from "../diagram";
import { moved, type Picture, type Placed } from "./block";
import { rightOf } from "./sizes";
import { uShape } from "./uShape";
import { type Size, wrapped } from "./wrap";

export type { Size };
export type Layout = Picture & Size;

const MARGIN = 10;
/** Text cannot be read at a smaller scale. */
export const READABLE = 0.76;
const MOST_BOXES = 150;
/** A diagram with fewer says too little, so the next depth is taken even if it must be panned. */
const LEAST_BOXES = 6;

export function layOut(diagram: Diagram, space: Size): Layout {
  const inner = { width: space.width - 2 * MARGIN, height: space.height - 2 * MARGIN };
  const picture = uShape(diagram) ?? wrapped(diagram, inner);
  let [left, top, right, bottom] = [Infinity, Infinity, -Infinity, -Infinity];
  const include = (x: number, y: number) => {
    [left, right] = [Math.min(left, x), Math.max(right, x)];
    [top, bottom] = [Math.min(top, y), Math.max(bottom, y)];
  };
  for (const placed of picture.placed) {
    include(placed.x, placed.y);
    include(placed.x + reachOf(placed), placed.y + placed.height);
  }
  for (const wire of picture.wires) for (const point of wire.points) include(...point);
  if (!picture.placed.length) include(0, 0);
  const size = { width: right - left + 2 * MARGIN, height: bottom - top + 2 * MARGIN };
  return { ...moved(picture, MARGIN - left, MARGIN - top), ...size };
}

/** A box has its shape and its badge on its right. */
function reachOf({ item, width }: Placed): number {
  return isBox(item) ? width / 2 + rightOf(item, width) : width;
}

export function scaleToFit({ width, height }: Size, space: Size): number {
  return Math.min(space.width / width, space.height / height);
}

/** The greatest depth of containers at which the whole model can still be read. */
export function readableDepth(calls: Calls, space: Size): number {
  let best = { depth: 0, count: 0 };
  for (let depth = 0; ; depth += 0.5) {
    const diagram = fold(calls, { chosen: new Map(), revealed: new Set(), depth });
    const count = diagram.boxes.length;
    const fits = () => count <= MOST_BOXES && scaleToFit(layOut(diagram, space), space) >= READABLE;
    if (best.count < LEAST_BOXES || count === best.count || fits()) best = { depth, count };
    else return best.depth;
    if (!diagram.hasMore) return best.depth;
  }
}
