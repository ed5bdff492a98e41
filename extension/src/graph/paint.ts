/** Colours a drawing, writes its tooltips, and draws the legend. */
import type { GraphColouring, GraphNode } from "../protocol";
import { familyOf } from "./calls";
import {
  blend,
  formatValue,
  NOT_FINITE,
  ownValue,
  Scale,
  stripes,
  valuesOf,
  ZERO,
} from "./colours";
import type { Part } from "./diagram";
import type { Shape } from "./draw";
import { FONT, textWidth } from "./layout/sizes";
import { svg } from "./svg";

export const LEGEND_HEIGHT = 16;
const RAMP = { steps: 24, width: 5 };

/** Without a colouring, boxes have the colours of their families. Returns the legend. */
export function paint(
  shapes: Shape[],
  nodes: GraphNode[],
  colouring?: GraphColouring,
): SVGSVGElement {
  const values = shapes.map(({ part, fill }) =>
    part && fill && colouring ? valuesOf(part, colouring) : [],
  );
  const scale = new Scale(values.flat(), !!colouring?.isTotal);
  shapes.forEach(({ node, area, part, fill, tip }, at) => {
    const own = values[at] ?? [];
    if (part)
      tip.textContent = describe(part, nodes) + (colouring ? measured(part, own, colouring) : "");
    // Stripes would stick out of a circle.
    const isRound = !!part?.call.node.symbol;
    const shown = isRound && own.length ? [Math.min(...stripes(own))] : stripes(own);
    const colours = shown.map((value) => scale.colourOf(value));
    const width = area.width / colours.length;
    const stripe = (colour: string, n: number) =>
      svg("rect", { ...area, x: area.x + n * width, width, fill: colour, rx: isRound ? width : 0 });
    fill?.replaceChildren(...colours.flatMap((colour, n) => (colour ? stripe(colour, n) : [])));
    node.classList.toggle("wb-painted", colours.some(Boolean));
    node.classList.toggle("wb-plain", !!colouring?.values.length);
  });
  return colouring ? scaleLegend(colouring, scale) : familyLegend(shapes);
}

export function describe({ call, twins }: Part, nodes: GraphNode[]): string {
  const { path, type, title, shape, inputs, problem } = call.node;
  const isCall = type !== "input" && type !== "output";
  const [first, last] = [twins[0]?.node.path, twins.at(-1)?.node.path];
  const arriving = ([at, size]: [number, string]) =>
    `From ${nodes[at]?.path || nodes[at]?.title}${size && `: ${size}`}`;
  const lines = [
    isCall && `${path || "The model"}${call.node.call ? `, call ${call.node.call + 1}` : ""}`,
    title,
    twins.length > 1 &&
      `One of ${twins.length} alike${first === last ? "" : `, from ${first} to ${last}`}`,
    ...inputs.slice(0, 6).map(arriving),
    shape && `Output: ${shape}`,
    problem,
  ];
  return lines.filter(Boolean).join("\n");
}

function measured({ call }: Part, values: number[], colouring: GraphColouring): string {
  const format = (value: number) => formatValue(value, colouring.unit);
  const own = ownValue(call, colouring) ?? (values.length === 1 ? values[0] : undefined);
  const range = () =>
    [Math.min, Math.max].map((pick) => format(values.reduce((a, b) => pick(a, b))));
  const line = own === undefined ? "" : `\n${colouring.name}: ${format(own)}`;
  return values.length > 1
    ? `${line}\nThe stripes, first to last, span ${range().join(" to ")}`
    : line;
}

/** Lays out swatches and words from left to right. */
class Legend {
  private readonly node = svg("svg", { class: "wb-legend", height: LEGEND_HEIGHT });
  private x = 0;

  words(text: string, after = 10): void {
    this.node.append(svg("text", { x: this.x, y: 12 }, text));
    this.x += textWidth(text, FONT.legend) + after;
  }

  swatch(attributes: Record<string, string>, width = 11, after = 4): void {
    this.node.append(svg("rect", { ...attributes, x: this.x, y: 3, width, height: 11 }));
    this.x += width + after;
  }

  finish(): SVGSVGElement {
    this.node.setAttribute("width", String(this.x));
    return this.node;
  }
}

function scaleLegend({ name, values, unit, note }: GraphColouring, scale: Scale): SVGSVGElement {
  const legend = new Legend();
  if (values.length) {
    legend.words(name);
    legend.words(formatValue(scale.low, unit), 4);
    for (let at = 0; at < RAMP.steps; at++)
      legend.swatch(
        { fill: blend(at / (RAMP.steps - 1)) },
        RAMP.width,
        at === RAMP.steps - 1 ? 4 : 0,
      );
    legend.words(formatValue(scale.high, unit));
  }
  const extras = [
    [scale.hasZero, ZERO, "zero or none"],
    [scale.hasNaN, NOT_FINITE, "NaN or inf"],
  ] as const;
  for (const [, fill, meaning] of extras.filter(([isThere]) => isThere)) {
    legend.swatch({ fill });
    legend.words(meaning);
  }
  legend.words(note);
  return legend.finish();
}

function familyLegend(shapes: Shape[]): SVGSVGElement {
  const legend = new Legend();
  for (const family of new Set(
    shapes.flatMap(({ part, fill }) => (fill && part && familyOf(part.call)) ?? []),
  )) {
    legend.swatch({ class: "wb-tint", "data-sort": family });
    legend.words(family);
  }
  return legend.finish();
}
