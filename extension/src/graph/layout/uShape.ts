/** Draws an encoder and a decoder with nested skip connections as a U. */
import { type Box, type Diagram, isBox } from "../diagram";
import { type Block, flipped, joined, moved, path, type Picture, type Placed } from "./block";
import { type Point, type Wire, Wiring } from "./block";
import { column } from "./column";
import { splitFrames } from "./cuts";
import { HEIGHT, isRound } from "./sizes";
import { uInRows } from "./uRows";

const INDENT = 96;
const BETWEEN_LEVELS = 14;
const LEAST_SKIP = 110;
/** How far a wire keeps from a skip or a box that it runs along. */
const ASIDE = 6;
/** With more boxes on a level, the U would be too tall unless they stand in a row. */
const MOST_STACKED = 2;

interface Skip {
  source: Box;
  target: Box;
}

/** A block in its place. Data flows down the left arm and the bottom, and up the right arm. */
interface Band {
  block: Block;
  x: number;
  y: number;
  isFlipped: boolean;
}

/** It is null for a diagram of any other shape. */
export function uShape(diagram: Diagram): Picture | null {
  const skips = nestedSkips(diagram.boxes);
  const ends = skips.length > 1 ? bandEnds(skips, splitFrames(diagram)) : null;
  if (!ends) return null;
  const ranges = ends.map((end, at) => diagram.boxes.slice((ends[at - 1] ?? -1) + 1, end + 1));
  const isFlat =
    diagram.items.every(isBox) && ranges.slice(1, -1).some((range) => range.length > MOST_STACKED);
  return (isFlat ? uInRows(ranges) : null) ?? uInColumns(diagram, skips, ends);
}

function uInColumns(diagram: Diagram, skips: Skip[], ends: number[]): Picture {
  const bandOf = (box: Box) => ends.findIndex((end) => box.index <= end);
  const isNear = (source: Box, target: Box) => bandOf(target) - bandOf(source) < 2;
  const wiring = new Wiring(diagram.boxes, (box) =>
    box.sources.filter((each) => isNear(each, box)),
  );
  const blocks = ends.flatMap(
    (end, at) => column(diagram.items, wiring, (ends[at - 1] ?? -1) + 1, end) ?? [],
  );
  const bands = placeBands(blocks, skips);
  const picture = joined(bands.map(({ block, x, y }) => moved(block, x, y)));
  const boxes = picture.placed.filter(({ item }) => isBox(item));
  const far = diagram.boxes.flatMap((target) =>
    target.sources
      .filter((source) => !isNear(source, target))
      .map((source) => ({ source, target })),
  );
  return joined(
    [picture],
    [
      ...bands.slice(1).flatMap((band, at) => betweenBands(bands[at] as Band, band)),
      ...far.map((skip) => across(skip, boxes)),
    ],
  );
}

/** From the outermost inwards: arrows that skip others, each at a lower resolution. */
function nestedSkips(boxes: Box[]): Skip[] {
  const sizesOf = ({ source }: Skip) =>
    source.parts
      .at(-1)
      ?.call.node.shape.match(/[\d×]+/)?.[0]
      .split("×") ?? [];
  const length = ({ source, target }: Skip) => target.index - source.index;
  const all = boxes.flatMap((target) => target.sources.map((source) => ({ source, target })));
  const found: Skip[] = [];
  for (const skip of all.filter((each) => length(each) > 1).sort((a, b) => length(b) - length(a))) {
    const [outer, sizes] = [found.at(-1), sizesOf(skip)];
    if (!outer) {
      if (sizes.length > 2 && length(skip) >= 0.4 * boxes.length) found.push(skip);
    } else if (skip.source.index > outer.source.index && skip.target.index < outer.target.index) {
      const before = sizesOf(outer);
      const isSmaller = Number(sizes.at(-1)) < 0.75 * Number(before.at(-1));
      if (sizes.length === before.length && isSmaller) found.push(skip);
    }
  }
  return found;
}

/** The last box of each band, in the order of the data. Each level has one end of a skip. */
function bandEnds(skips: Skip[], costs: number[]): number[] | null {
  const marks = [
    ...skips.map((s) => s.source.index),
    ...skips.map((s) => s.target.index).reverse(),
  ];
  const cheapest = (from: number, to: number, isLatest: boolean) => {
    const range = costs.slice(from, to);
    return from + range[isLatest ? "lastIndexOf" : "indexOf"](Math.min(...range));
  };
  const ends: number[] = [];
  marks.slice(1).forEach((next, at) => {
    const isTurn = at === skips.length - 1;
    ends.push(cheapest(marks[at] ?? 0, isTurn ? next - 1 : next, at >= skips.length));
    if (isTurn) ends.push(cheapest((ends.at(-1) ?? 0) + 1, next, true));
  });
  return ends.every((end) => costs[end] !== Infinity) ? [...ends, costs.length - 1] : null;
}

/** Each level is set further in, with the two ends of its skip at the same height. */
function placeBands(blocks: Block[], skips: Skip[]): Band[] {
  const bottom = blocks[skips.length] as Block;
  const levels = skips.map((skip, at) => {
    const [down, up] = [blocks[at] as Block, flipped(blocks.at(-1 - at) as Block)];
    const heightIn = (block: Block, box: Box) =>
      middleOf(block.placed.find((p) => p.item === box) as Placed);
    return { down, up, from: heightIn(down, skip.source), to: heightIn(up, skip.target) };
  });
  const needed = levels.map(
    ({ down, up }, at) => at * INDENT + (down.right + up.left + LEAST_SKIP) / 2,
  );
  const half = Math.max(
    ...needed,
    (levels.length - 1) * INDENT + bottom.right + 2 * BETWEEN_LEVELS,
    // Wires into the bottom come down on its left, and must clear the arm.
    (levels.length - 1) * INDENT + (levels.at(-1)?.down.right ?? 0) + bottom.left + 20,
  );
  const [left, right]: [Band[], Band[]] = [[], []];
  let [leftEnd, rightEnd] = [0, 0];
  levels.forEach(({ down, up, from, to }, at) => {
    const [x, line] = [half - at * INDENT, Math.max(leftEnd + from, rightEnd + to)];
    left.push({ block: down, x: -x, y: line - from, isFlipped: false });
    right.unshift({ block: up, x, y: line - to, isFlipped: true });
    leftEnd = line - from + down.height + BETWEEN_LEVELS;
    rightEnd = line - to + up.height + BETWEEN_LEVELS;
  });
  return [
    ...left,
    { block: bottom, x: 0, y: Math.max(leftEnd, rightEnd), isFlipped: false },
    ...right,
  ];
}

function betweenBands(from: Band, to: Band): Wire[] {
  const start = from.y + (from.isFlipped ? 0 : from.block.height);
  const end = to.y + (to.isFlipped ? to.block.height : 0);
  return [...to.block.entries].map(([source, entry], lane) => {
    const [x0, x1] = [from.x + (from.block.exits.get(source) ?? 0), to.x + entry];
    const away = BETWEEN_LEVELS - 2 + 4 * lane;
    const turn = from.isFlipped ? end + away : to.isFlipped ? start + away / 2 : end - away;
    return { source, points: path(x0, start, x0, turn, x1, turn, x1, end), target: to.block.box };
  });
}

/** A wire between the inner sides of two boxes. One that changes level keeps off the skips. */
function across({ source, target }: Skip, boxes: Placed[]): Wire {
  const ends = [source, target].map((box) => boxes.find(({ item }) => item === box));
  const [from, to] = ends as [Placed, Placed];
  const lane = Math.min(
    (source.index % 5) * 5 - 10,
    ...[from, to].map(({ x, width }) => (x < 10 && x + width > -10 ? x - 14 : Infinity)),
  );
  const route = (drop: number) => [
    ...toLane(from, lane, drop, boxes),
    ...toLane(to, lane, drop, boxes).reverse(),
  ];
  const level = route(0);
  return level.every(([, y]) => Math.abs(y - middleOf(from)) < 1)
    ? { source, target, points: level.filter(([x]) => x !== lane), look: "labelled" }
    : { source, target, points: route(ASIDE), look: "faint" };
}

/** From a box's inner side, or over the boxes that stand beside it, as a second input's do. */
function toLane(box: Placed, lane: number, drop: number, boxes: Placed[]): Point[] {
  const [middle, y] = [box.x + box.width / 2, middleOf(box) + drop];
  const half =
    (Math.sign(lane - middle) * (isRound(box.item as Box) ? HEIGHT.line : box.width)) / 2;
  const isInTheWay = (other: Placed) =>
    other !== box &&
    other.y < y &&
    y < other.y + other.height &&
    other.x < Math.max(middle, lane) &&
    Math.min(middle, lane) < other.x + other.width;
  const tops = boxes.filter(isInTheWay).map((other) => other.y);
  if (!tops.length) return path(middle + half, y, lane, y);
  const [x, top] = [middle + 0.8 * half, Math.min(box.y, ...tops) - ASIDE];
  return path(x, box.y, x, top, lane, top);
}

function middleOf({ y, height, isFlipped }: Placed): number {
  return isFlipped ? y + height - HEIGHT.line / 2 : y + HEIGHT.line / 2;
}
