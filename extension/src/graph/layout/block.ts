/**
 * A block is a laid-out range of boxes. Data enters at its top and leaves at its bottom, and its
 * main path runs down x = 0. Larger blocks are put together from smaller ones.
 */
import type { Box, Frame, Item } from "../diagram";
import { boxSize, headingWidths, HEIGHT, isRound, PADDING, rightOf, shapeText } from "./sizes";

export type Point = [x: number, y: number];

export interface Placed {
  item: Item;
  x: number;
  y: number;
  width: number;
  height: number;
  /** Whether data flows upwards here, as in a U-Net's decoder. */
  isFlipped?: boolean;
}

/** A stretch of the line that carries a box's output. */
export interface Wire {
  source: Box;
  points: Point[];
  /** The box at which it ends, with an arrowhead. */
  target?: Box;
  /** A long one has its shape written along it, and one that crosses others is faint. */
  look?: "labelled" | "faint";
}

export interface Picture {
  /** A frame comes before what is in it. */
  placed: Placed[];
  wires: Wire[];
}

export interface Block extends Picture {
  /** The range of its boxes. */
  first: number;
  last: number;
  left: number;
  right: number;
  height: number;
  /** By their source, where wires cross its top and its bottom. */
  entries: Map<Box, number>;
  exits: Map<Box, number>;
  /** The box that is directly at its top, so that wires end there. */
  box?: Box;
}

/** The arrows that blocks are to route. */
export class Wiring {
  private readonly lastUse = new Map<Box, number>();

  constructor(
    boxes: Box[],
    readonly sourcesOf: (box: Box) => Box[] = (box) => box.sources,
  ) {
    for (const box of boxes)
      for (const source of sourcesOf(box)) this.lastUse.set(source, box.index);
  }

  isUsedAfter(source: Box, index: number): boolean {
    return (this.lastUse.get(source) ?? -1) > index;
  }
}

export function boxBlock(box: Box, wiring: Wiring): Block {
  const { width, height } = boxSize(box);
  const isUsed = wiring.isUsedAfter(box, box.index);
  const stem = shapeText(box) ? HEIGHT.stem : 0;
  return {
    first: box.index,
    last: box.index,
    left: width / 2,
    right: rightOf(box, width),
    height: height + stem,
    entries: new Map(wiring.sourcesOf(box).map((source) => [source, 0])),
    exits: new Map(isUsed ? [[box, 0]] : []),
    placed: [{ item: box, x: -width / 2, y: 0, width, height }],
    wires: isUsed ? [{ source: box, points: line(0, height, height + stem) }] : [],
    box,
  };
}

export function framed(frame: Frame, inner: Block): Block {
  const [name, title] = headingWidths(frame);
  const [left, right] = [
    Math.max(inner.left + PADDING, name),
    Math.max(inner.right + PADDING, title),
  ];
  // A wire that ends at the inner block needs room for its arrowhead.
  const top = HEIGHT.heading + (inner.box ? 2 : 0);
  const height = top + inner.height + 3;
  const { placed, wires } = moved(inner, 0, top);
  placed.unshift({ item: frame, x: -left, y: 0, width: left + right, height });
  for (const [source, x] of inner.entries)
    wires.push({ source, points: line(x, 0, top), target: inner.box });
  for (const [source, x] of inner.exits)
    wires.push({ source, points: line(x, height - 3, height) });
  return { ...inner, left, right, height, placed, wires, box: undefined };
}

/** The radius of a block that begins with a sign such as ⊕, which wires can enter from the side. */
export function radiusOf({ box }: Block): number {
  return box && isRound(box) ? HEIGHT.line / 2 : 0;
}

export function moved({ placed, wires }: Picture, dx: number, dy: number): Picture {
  return {
    placed: placed.map((each) => ({ ...each, x: each.x + dx, y: each.y + dy })),
    wires: wires.map((w) => ({ ...w, points: w.points.map(([x, y]) => [x + dx, y + dy]) })),
  };
}

export function flipped(block: Block): Block {
  const { height } = block;
  return {
    ...block,
    placed: block.placed.map((p) => ({ ...p, y: height - p.y - p.height, isFlipped: true })),
    wires: block.wires.map((w) => ({ ...w, points: w.points.map(([x, y]) => [x, height - y]) })),
  };
}

export function joined(pictures: Picture[], wires: Wire[] = []): Picture {
  return {
    placed: pictures.flatMap((picture) => picture.placed),
    wires: [...pictures.flatMap((picture) => picture.wires), ...wires],
  };
}

/** Points from their coordinates: x, y, x, y and so on. */
export function path(...coordinates: number[]): Point[] {
  return coordinates.flatMap((x, at): Point[] => (at % 2 ? [] : [[x, coordinates[at + 1] ?? 0]]));
}

function line(x: number, from: number, to: number): Point[] {
  return path(x, from, x, to);
}
