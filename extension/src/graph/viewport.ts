/** The window on the drawing, which pans and zooms. */
import { select } from "d3-selection";
import { zoom, type D3ZoomEvent, zoomIdentity, zoomTransform } from "d3-zoom";

import type { Area, Drawing } from "./draw";
import { scaleToFit, type Size } from "./layout";
import { svg } from "./svg";

const LARGEST_FIT = 1.3;
/** A drawing that would be smaller than the first scale starts at the second, and is panned. */
const [SMALLEST_FIT, PANNED] = [0.55, 0.9];
const MARGIN = 24;
/** Beyond this many boxes, those out of sight are hidden, as laying out their text takes long. */
const MANY_BOXES = 200;
/** How far a box's labels may reach beyond it. */
const OVERHANG = 200;

export class Viewport {
  readonly node = svg("svg", { class: "wb-canvas", tabindex: 0, role: "application" });
  /** Whether the user has panned or zoomed since the drawing was fitted. */
  isMoved = false;
  private boxes: Drawing["boxes"] = [];
  private readonly content = this.node.appendChild(svg("g"));
  private readonly selection = select(this.node);
  private readonly zoom = zoom<SVGSVGElement, unknown>()
    .scaleExtent([0.01, 4])
    .clickDistance(4)
    // Until the graph has the focus, the wheel scrolls the notebook.
    .filter(
      (event: MouseEvent) =>
        !event.button && (event.type !== "wheel" || event.ctrlKey || this.hasFocus),
    )
    .on("zoom", ({ transform }: D3ZoomEvent<SVGSVGElement, unknown>) => {
      this.hideUnseen();
      this.content.setAttribute("transform", transform.toString());
      this.isMoved = true;
    });

  constructor() {
    this.selection.call(this.zoom).on("dblclick.zoom", null);
    // d3 keeps the press from the page, which would have moved the focus.
    this.node.addEventListener("pointerdown", () => this.node.focus({ preventScroll: true }));
  }

  get space(): Size {
    return { width: this.node.clientWidth, height: this.node.clientHeight };
  }

  get hasFocus(): boolean {
    return document.activeElement === this.node;
  }

  show({ root, boxes }: Drawing): void {
    this.boxes = boxes.length > MANY_BOXES ? boxes : [];
    this.hideUnseen();
    this.content.replaceChildren(root);
  }

  private hideUnseen(): void {
    if (!this.boxes.length) return;
    const [transform, { width, height }] = [zoomTransform(this.node), this.space];
    const [[left, top], [right, bottom]] = [
      transform.invert([0, 0]),
      transform.invert([width, height]),
    ];
    const overlaps = (start: number, length: number, from: number, to: number) =>
      start - OVERHANG < to && start + length + OVERHANG > from;
    for (const { node, area } of this.boxes) {
      const isSeen =
        overlaps(area.x, area.width, left, right) && overlaps(area.y, area.height, top, bottom);
      if (isSeen) node.removeAttribute("display");
      else if (!node.hasAttribute("display")) node.setAttribute("display", "none");
    }
  }

  /** Shows all of a drawing, or with `keepReadable` the start of one that would be too small. */
  fit(size: Size, keepReadable: boolean): void {
    const { space } = this;
    const fitting = Math.min(scaleToFit(size, space), LARGEST_FIT);
    const scale = keepReadable && fitting < SMALLEST_FIT ? PANNED : fitting;
    const start = (side: keyof Size) => Math.max((space[side] - size[side] * scale) / 2, 0);
    this.zoom.transform(
      this.selection,
      zoomIdentity.translate(start("width"), start("height")).scale(scale),
    );
    this.isMoved = false;
  }

  zoomBy(factor: number): void {
    this.zoom.scaleBy(this.selection, factor);
  }

  /** The distances are in the drawing's units. */
  panBy(dx: number, dy: number): void {
    this.zoom.translateBy(this.selection, dx, dy);
  }

  /** Pans as little as possible to show an area, or its top left corner if it is too large. */
  bringIntoView({ x, y, width, height }: Area): void {
    const [transform, { space }] = [zoomTransform(this.node), this];
    const shift = (start: number, length: number, room: number) => {
      const end = start + length * transform.k;
      if (start >= 0 && end <= room) return 0;
      return Math.max(Math.min(room - MARGIN - end, 0), MARGIN - start) / transform.k;
    };
    const dx = shift(transform.applyX(x), width, space.width);
    const dy = shift(transform.applyY(y), height, space.height);
    if (dx || dy) this.panBy(dx, dy);
  }
}
