/** Saves the drawing as an SVG file that needs no style sheet. */
import { element } from "../dom";
import type { Size } from "./layout";
import { LEGEND_HEIGHT } from "./paint";
import { svg } from "./svg";

const PAINT = ["fill", "fill-opacity", "opacity"];
const STROKE = ["stroke", "stroke-width", "stroke-dasharray", "shape-rendering"];
const TEXT = ["font-family", "font-size", "font-weight", "font-style", "text-anchor"];
const MARGIN = 10;

/** The drawing must be on the page, whose theme it takes. */
export function saveSvg(
  drawing: SVGGElement,
  size: Size,
  legend: SVGSVGElement,
  background: string,
): void {
  const width = Math.max(size.width, legend.width.baseVal.value + MARGIN);
  const height = size.height + LEGEND_HEIGHT + MARGIN;
  const file = svg("svg", { width, height, viewBox: `0 0 ${width} ${height}` });
  file.append(svg("rect", { width, height, fill: background }), withStyles(drawing));
  file.append(svg("g", { transform: `translate(${MARGIN} ${size.height})` }, withStyles(legend)));
  // XML cannot hold control characters, and a row's name can.
  const text = new XMLSerializer().serializeToString(file).replace(/[^\P{Cc}\n]/gu, "\ufffd");
  const href = URL.createObjectURL(new Blob([text], { type: "image/svg+xml" }));
  Object.assign(element("a"), { href, download: "graph.svg" }).click();
  URL.revokeObjectURL(href);
}

function withStyles(original: SVGElement): SVGElement {
  const copy = original.cloneNode(true) as SVGElement;
  const copies = copy.querySelectorAll("rect, path, text");
  original.querySelectorAll("rect, path, text").forEach((node, at) => {
    const style = getComputedStyle(node);
    for (const name of [...PAINT, ...(node.tagName === "text" ? TEXT : STROKE)])
      copies[at]?.setAttribute(name, style.getPropertyValue(name));
  });
  for (const control of copy.querySelectorAll(".wb-toggle, .wb-count title")) control.remove();
  for (const hidden of copy.querySelectorAll("[display]")) hidden.removeAttribute("display");
  return copy;
}
