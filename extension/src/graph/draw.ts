/** Draws a layout as SVG. Colours and the selection are applied to the drawing afterwards. */
import { familyOf } from "./calls";
import { type Box, type Frame, isBox, type Part, type Repeat } from "./diagram";
import type { Layout } from "./layout";
import type { Placed, Point, Wire } from "./layout/block";
import { badgeText, badgeWidth, boxSize, clipped, HEIGHT, isRound } from "./layout/sizes";
import { shapeText, stripText, TOGGLE } from "./layout/sizes";
import { svg } from "./svg";

const CORNER = 6;

export type Area = Pick<Placed, "x" | "y" | "width" | "height">;

/** Something that can be selected: a part of a box, a frame, or a repeat that is only that. */
export interface Shape {
  node: SVGGElement;
  area: Area;
  part?: Part;
  repeat?: Repeat;
  isOpen: boolean;
  /** Where its colours go. A frame has none. */
  fill?: SVGGElement;
  tip: SVGTitleElement;
}

export interface Drawing {
  root: SVGGElement;
  /** In the order in which they run. */
  shapes: Shape[];
  /** Each box with its labels. */
  boxes: { node: SVGGElement; area: Area }[];
}

export function draw({ placed, wires }: Layout): Drawing {
  const [frames, front] = [svg("g"), svg("g")];
  const boxes: Drawing["boxes"] = [];
  const shapes = placed.flatMap((each) => {
    const { item } = each;
    const layer = isBox(item) ? front.appendChild(svg("g")) : frames;
    if (isBox(item)) boxes.push({ node: layer, area: each });
    const drawn = isBox(item) ? drawBox(item, each, layer) : [drawFrame(item, each)];
    for (const { node } of drawn) layer.append(node);
    return drawn;
  });
  // A repeat without a container goes with the first shape in it.
  const orders = new Map<Shape, number>();
  let order = 0;
  for (const shape of shapes.toReversed())
    orders.set(shape, (order = shape.part?.twins[0]?.at ?? order));
  shapes.sort((a, b) => (orders.get(a) ?? 0) - (orders.get(b) ?? 0));
  // Faint wires fade as a group, or those that run together would add up to black.
  const [faint, lines] = [svg("g", { opacity: 0.4 }), svg("g")];
  for (const wire of wires) (wire.look === "faint" ? faint : lines).append(...drawWire(wire));
  return { root: svg("g", { class: "wb-drawing" }, frames, faint, lines, front), shapes, boxes };
}

function drawBox(
  box: Box,
  { x, y, width, height, isFlipped }: Placed,
  layer: SVGGElement,
): Shape[] {
  const { head, strips } = boxSize(box);
  const [main, ...others] = box.parts;
  const [middle, top] = [x + width / 2, isFlipped ? y + height - head : y];
  const own = isRound(box) ? HEIGHT.line : width;
  const first = partShape(
    main,
    { x: middle - own / 2, y: top, width: own, height: head },
    isRound(box),
  );
  const { symbol, title } = main.call.node;
  const baseline = top + (head === HEIGHT.box ? 13 : 14);
  first.node.append(
    text(
      symbol ? "wb-sign" : "wb-what",
      middle,
      baseline + (symbol ? 1 : 0),
      symbol ?? clipped(title),
    ),
  );
  if (head === HEIGHT.box) first.node.append(text("wb-name", middle, top + 25, clipped(main.name)));
  if (main.call.children.length) first.node.append(toggle(x + 1, top + head - TOGGLE - 1, false));
  if ((first.repeat = box.repeat)) {
    for (const by of [6, 3])
      layer.append(
        svg("rect", {
          class: "wb-card",
          x: x + by,
          y: y + by / 2,
          width,
          height: height - by,
          rx: 3,
        }),
      );
    first.node.append(badge(box.repeat, x + width + 9, top + head / 2 - HEIGHT.badge / 2));
  }
  layer.append(text("wb-shape", middle + 4, isFlipped ? y - 4 : y + height + 10.5, shapeText(box)));

  let left = x;
  return [
    first,
    ...others.map((part, at) => {
      const area = {
        x: left,
        y: isFlipped ? y : y + head,
        width: strips[at] ?? 0,
        height: HEIGHT.strip,
      };
      const shape = partShape(part, area, false);
      shape.node.append(text("wb-strip", left + area.width / 2, area.y + 10.5, stripText(part)));
      left += area.width;
      return shape;
    }),
  ];
}

function partShape(part: Part, area: Area, isCircle: boolean): Shape {
  const { type, problem, unreached, path } = part.call.node;
  const isEnd = type === "input" || type === "output";
  const outline = { ...area, rx: isCircle || isEnd ? area.height / 2 : 2 };
  const [fill, tip] = [svg("g", { class: "wb-fill" }), svg("title")];
  const sort = familyOf(part.call) ?? type;
  const node = svg(
    "g",
    { class: "wb-node", "data-sort": sort, "data-path": isEnd ? "" : path },
    tip,
  );
  node.classList.toggle("wb-failed", !!problem || hasProblem(part.call));
  node.classList.toggle("wb-unreached", !!unreached);
  node.append(
    svg("rect", { class: "wb-card", ...outline }),
    svg("rect", { class: "wb-tint", ...outline }),
  );
  node.append(fill, svg("rect", { class: "wb-outline", ...outline }));
  return { node, area, part, isOpen: false, fill, tip };
}

function hasProblem(call: Part["call"]): boolean {
  return call.children.some((child) => child.node.problem || hasProblem(child));
}

function drawFrame({ part, repeat }: Frame, { x, y, width, height, isFlipped }: Placed): Shape {
  const [area, tip] = [{ x, y, width, height }, svg("title")];
  const node = svg("g", { class: `wb-frame${repeat ? " wb-repeat" : ""}` }, tip);
  const top = isFlipped ? y + height - HEIGHT.heading : y;
  const end = x + width - badgeWidth(repeat) - 3;
  node.append(svg("rect", { class: "wb-outline", ...area, rx: CORNER }));
  if (part) {
    node.dataset.path = part.call.node.path;
    node.append(
      toggle(x + 2, top + 3, true),
      text("wb-heading", x + TOGGLE + 3, top + 14, clipped(part.name)),
    );
    node.append(text("wb-class", end - 3, top + 14, clipped(part.call.node.title)));
  }
  if (repeat) node.append(badge(repeat, end, top + 3));
  return { node, area, part, repeat, isOpen: true, tip };
}

function drawWire({ source, target, points, look }: Wire): SVGElement[] {
  const isGuess = !!(target ?? source).parts[0].call.node.unreached;
  const drawn: SVGElement[] = [
    svg("path", { class: `wb-wire${isGuess ? " wb-guess" : ""}`, d: rounded(points) }),
  ];
  const [[x0, y0], [x, y]] = points.slice(-2) as [Point, Point];
  if (target) {
    const [dx, dy] =
      Math.abs(x - x0) > Math.abs(y - y0) ? [Math.sign(x - x0), 0] : [0, Math.sign(y - y0) || 1];
    const corner = (side: number) => `${x - 6 * dx + side * dy} ${y - 6 * dy + side * dx}`;
    drawn.push(svg("path", { class: "wb-arrow", d: `M${x} ${y}L${corner(3)}L${corner(-3)}Z` }));
  }
  if (look === "labelled")
    drawn.push(text("wb-shape wb-along", (x0 + x) / 2, y - 4, shapeText(source)));
  return drawn;
}

function rounded(points: Point[]): string {
  const format = (point: number[]) => point.map((each) => +each.toFixed(1)).join(" ");
  const towards = ([x, y]: Point, [toX, toY]: Point) => {
    const share = Math.min(CORNER / (Math.hypot(toX - x, toY - y) || 1), 0.5);
    return format([x + (toX - x) * share, y + (toY - y) * share]);
  };
  const steps = points.map((point, at) => {
    const [before, after] = [points[at - 1], points[at + 1]];
    if (!before || !after) return `${before ? "L" : "M"}${format(point)}`;
    return `L${towards(point, before)}Q${format(point)} ${towards(point, after)}`;
  });
  return steps.join("");
}

function text(className: string, x: number, y: number, content: string): SVGTextElement {
  return svg("text", { class: className, x, y }, content);
}

function toggle(x: number, y: number, isOpen: boolean): SVGGElement {
  const [middleX, middleY] = [x + TOGGLE / 2, y + TOGGLE / 2];
  const d = `M${middleX - 3.5} ${middleY}h7${isOpen ? "" : `M${middleX} ${middleY - 3.5}v7`}`;
  const area = svg("rect", { x, y, width: TOGGLE, height: TOGGLE, rx: 3 });
  return svg(
    "g",
    { class: "wb-toggle" },
    svg("title", {}, isOpen ? "Fold" : "Unfold"),
    area,
    svg("path", { d }),
  );
}

function badge(repeat: Repeat, x: number, y: number): SVGGElement {
  const [width, height] = [badgeWidth(repeat), HEIGHT.badge];
  const tip = repeat.isUnrolled ? "Draw them as one" : `Draw all ${repeat.count}`;
  const node = svg("g", { class: "wb-count" }, svg("title", {}, tip));
  node.append(svg("rect", { x, y, width, height, rx: height / 2 }));
  node.append(text("", x + width / 2, y + 12, badgeText(repeat)));
  return node;
}
