/** Draws a U whose levels are plain chains of boxes, with each level as a row from left to right. */
import type { Box } from "../diagram";
import { path, type Picture, type Placed, type Wire } from "./block";
import { boxSize, HEIGHT, isRound, rightOf } from "./sizes";

const BETWEEN_BOXES = 13;
const BETWEEN_ROWS = 32;
const INDENT = 44;

/**
 * The bands go down the left arm, along the bottom and up the right arm. It is null unless each
 * skip leads from the end of a row to the start of the row opposite, and no other arrow skips.
 */
export function uInRows(bands: Box[][]): Picture | null {
  const levels = (bands.length - 1) / 2;
  const skipInto = (at: number) => (at > levels ? bands.at(-1 - at)?.at(-1) : undefined);
  const isChain = bands.every((band, at) =>
    band.every((box, n) =>
      box.sources.every(
        (source) => source.index === box.index - 1 || (!n && source === skipInto(at)),
      ),
    ),
  );
  if (!isChain) return null;

  const tallest = Math.max(...bands.flat().map((box) => boxSize(box).height));
  const pitch = tallest + HEIGHT.stem + BETWEEN_ROWS;
  const rows = bands.map((band, at) => {
    const [row, fromBottom] = [inRow(band), at - levels];
    const { x, width } = row.at(-1) as Placed;
    const start = fromBottom * INDENT - ((x + width) * (1 - Math.sign(fromBottom))) / 2;
    const y = (levels - Math.abs(fromBottom)) * pitch;
    return row.map((each) => ({ ...each, x: each.x + start, y }));
  });
  const placed = rows.flat();
  const wires = placed.flatMap((to) => {
    const target = to.item as Box;
    return target.sources.map((source) => wireBetween(placed[source.index] as Placed, to));
  });
  return { placed, wires };
}

function inRow(band: Box[]): Placed[] {
  let x = 0;
  return band.map((item) => {
    const { width, height } = boxSize(item);
    const placed = { item, x, y: 0, width, height };
    x += Math.max(width + BETWEEN_BOXES, width / 2 + rightOf(item, width) + 4);
    return placed;
  });
}

function wireBetween(from: Placed, to: Placed): Wire {
  const [source, target] = [from.item as Box, to.item as Box];
  const [x0, x1] = [from.x + from.width / 2, to.x + to.width / 2];
  if (from.y === to.y) {
    const half = ({ item, width }: Placed) => (isRound(item as Box) ? HEIGHT.line : width) / 2;
    const y = from.y + HEIGHT.line / 2;
    return { source, target, points: path(x0 + half(from), y, x1 - half(to), y) };
  }
  const turn = Math.max(from.y, to.y) - BETWEEN_ROWS * 0.7;
  const [y0, y1] = from.y < to.y ? [from.y + from.height, to.y] : [from.y, to.y + to.height];
  return { source, target, points: path(x0, y0, x0, turn, x1, turn, x1, y1) };
}
