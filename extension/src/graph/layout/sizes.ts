/** The words on boxes and frames, and the room that they take, in pixels. */
import { canvasMeasure, type Measure } from "../../grid/textWidths";
import type { Box, Frame, Part, Repeat } from "../diagram";

/** These are as in graph.css. The family has the same widths wherever an exported file is opened. */
const FAMILY = "Helvetica, Arial, sans-serif";
export const FONT = { title: "12px", bold: "600 12px", legend: "11px", small: "10px" } as const;
type Font = (typeof FONT)[keyof typeof FONT];

export const HEIGHT = { box: 30, line: 20, strip: 14, stem: 13, heading: 20, badge: 16 };
export const PADDING = 7;
export const TOGGLE = 14;
const LEAST_WIDTH = 90;
const LONGEST_TEXT = 26;

const measures: Partial<Record<Font, Measure>> = {};

export function textWidth(text: string, font: Font): number {
  return Math.ceil((measures[font] ??= canvasMeasure(`${font} ${FAMILY}`))(text));
}

export function clipped(text: string): string {
  const letters = [...text];
  return letters.length > LONGEST_TEXT ? `${letters.slice(0, LONGEST_TEXT - 1).join("")}…` : text;
}

/** `BatchNorm` for `BatchNorm2d` and for ONNX's `BatchNormalization`. */
export function stripText({ call }: Part): string {
  return clipped(call.node.title.replace(/(?<=.)(\dd|Activation|(?<=Norm)alization)$/, ""));
}

export function badgeText({ count, isParallel, isUnrolled }: Repeat): string {
  return `${isUnrolled ? "− " : ""}×${count}${isParallel ? " side by side" : ""}`;
}

export function badgeWidth(repeat?: Repeat): number {
  return repeat ? textWidth(badgeText(repeat), FONT.bold) + 12 : 0;
}

/** What is written beside the arrow that leaves a box: the first of its shapes. */
export function shapeText({ parts }: Box): string {
  return clipped((parts.at(-1)?.call.node.shape ?? "").replace(/^\((.*?),.*/, "$1, …"));
}

export function isRound({ parts }: Box): boolean {
  return !!parts[0].call.node.symbol;
}

export interface BoxSize {
  width: number;
  /** That of the first part. */
  head: number;
  /** With the strips. */
  height: number;
  strips: number[];
}

export function boxSize(box: Box): BoxSize {
  const [{ call, name }, ...others] = box.parts;
  const strips = others.map((part) => textWidth(stripText(part), FONT.small) + 8);
  const needed = strips.reduce((sum, width) => sum + width, 0);
  const toggle = call.children.length ? TOGGLE : 0;
  const text = Math.max(
    textWidth(clipped(call.node.title), FONT.title) + 12,
    textWidth(clipped(name), FONT.small) + 12 + 2 * toggle,
  );
  const least = isRound(box) ? HEIGHT.line : Math.max(text, name ? LEAST_WIDTH : LEAST_WIDTH / 2);
  const width = Math.max(least, needed);
  const head = name && !isRound(box) ? HEIGHT.box : HEIGHT.line;
  const height = head + (strips.length ? HEIGHT.strip : 0);
  return { width, head, height, strips: strips.map((each) => (each * width) / needed) };
}

/** How far a box reaches to the right of its middle, with its shape and its badge. */
export function rightOf(box: Box, width: number): number {
  const badge = box.repeat ? badgeWidth(box.repeat) + 10 : 0;
  return Math.max(width / 2 + badge, textWidth(shapeText(box), FONT.small) + 4);
}

/** The room that a frame's heading needs on each side of the arrow that enters it. */
export function headingWidths({ part, repeat }: Frame): [number, number] {
  const name = part ? textWidth(clipped(part.name), FONT.bold) + TOGGLE + 8 : 0;
  const title = part ? textWidth(clipped(part.call.node.title), FONT.small) + 6 : 0;
  return [name, title + badgeWidth(repeat) + 8];
}
