/** The values that a box stands for, and the scale that turns them into colours. */
import type { GraphColouring } from "../protocol";
import type { Call } from "./calls";
import type { Part } from "./diagram";

/** From low to high. All are light enough for dark text, so they serve both themes. */
export const STOPS = ["#6aa5dc", "#b5dcec", "#fdf6c3", "#fdc477", "#f58b52"];
export const ZERO = "#9a9aa4";
export const NOT_FINITE = "#ff5fb0";
/** A narrower scale would make much of ordinary differences. */
const DECADES = { least: 3, most: 12 };
const MOST_STRIPES = 48;

/** NaN stands for values that are not finite. */
export function valuesOf(part: Part, colouring: GraphColouring): number[] {
  return part.twins.flatMap((call) => valuesIn(call, colouring));
}

export function ownValue({ at }: Call, { values }: GraphColouring): number | null {
  const value = values[at] ?? null;
  return value === "nan" ? NaN : value;
}

function valuesIn(call: Call, colouring: GraphColouring): number[] {
  const own = ownValue(call, colouring);
  if (colouring.isTotal && own !== null) return [own];
  const inside = call.children.flatMap((child) => valuesIn(child, colouring));
  if (!inside.length) return own === null ? [] : [own];
  return colouring.isTotal ? [inside.reduce((sum, value) => sum + value)] : inside;
}

/** Neighbours share a stripe where there are too many, which then shows the most alarming. */
export function stripes(values: number[]): number[] {
  const size = Math.ceil(values.length / MOST_STRIPES);
  const count = values.length && Math.ceil(values.length / size);
  return Array.from({ length: count }, (_, at) =>
    Math.min(...values.slice(at * size, (at + 1) * size)),
  );
}

/** A logarithmic scale that ends at the largest of some values. */
export class Scale {
  readonly high: number;
  readonly low: number;
  readonly hasZero: boolean;
  readonly hasNaN: boolean;

  constructor(values: number[], isTotal: boolean) {
    const positive = values.filter((value) => value > 0);
    const least = positive.reduce((a, b) => Math.min(a, b), Infinity);
    this.high = positive.reduce((a, b) => Math.max(a, b), 0) || 1;
    const narrowest = this.high / 10 ** (isTotal ? 1 : DECADES.least);
    this.low = Math.max(Math.min(least, narrowest), this.high / 10 ** DECADES.most);
    this.hasZero = !isTotal && values.some((value) => value <= 0);
    this.hasNaN = values.some(Number.isNaN);
  }

  /** It is null for a total of nothing, which is no news. */
  colourOf(value: number): string | null {
    if (Number.isNaN(value)) return NOT_FINITE;
    // A row without which the loss falls matters least, and must not look unmeasured.
    if (value < 0) return blend(0);
    if (!value) return this.hasZero ? ZERO : null;
    return blend(Math.log(value / this.low) / Math.log(this.high / this.low));
  }
}

/** The colour at a place from 0 to 1. */
export function blend(place: number): string {
  const at = Math.min(Math.max(place, 0), 1) * (STOPS.length - 1);
  const channel = (stop: number, start: number) =>
    parseInt(STOPS[stop]?.slice(start, start + 2) ?? "", 16);
  const mixed = [1, 3, 5].map((start) => {
    const [from, to] = [channel(Math.floor(at), start), channel(Math.ceil(at), start)];
    return Math.round(from + (to - from) * (at % 1));
  });
  return `rgb(${mixed.join(", ")})`;
}

/** As `3.7e-2`, or with a unit as `2.37 M` or `14 ms`. */
export function formatValue(value: number, unit: string | null): string {
  if (Number.isNaN(value)) return "NaN or inf";
  if (!value) return "0";
  if (unit === null) return value.toExponential(1).replace("+", "");
  const power = Math.min(Math.max(Math.floor(Math.log10(Math.abs(value) * 1.0005) / 3), -3), 4);
  const prefix = ["n", "µ", "m", "", "k", "M", "G", "T"][power + 3] ?? "";
  return `${+(value / 1000 ** power).toPrecision(3)} ${prefix}${unit}`.trim();
}
