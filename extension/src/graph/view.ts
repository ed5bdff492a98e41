/** One view of the graph: it folds, lays out, draws and selects without the kernel. */
import type { Command } from "../commands";
import type { GraphColouring, GraphNode } from "../protocol";
import { shownCalls } from "./calls";
import { fold } from "./diagram";
import { draw, type Drawing, type Shape } from "./draw";
import { saveSvg } from "./export";
import { layOut, readableDepth, type Size } from "./layout";
import { describe, paint } from "./paint";
import { type GraphState, isCall } from "./state";
import { svg } from "./svg";
import type { Viewport } from "./viewport";

export interface ViewParts {
  viewport: Viewport;
  /** The element that holds the legend. */
  legend: HTMLElement;
  /** Tells screen readers where the cursor is. */
  status: HTMLElement;
  toGrid(command: Command): void;
}

export class GraphView {
  nodes: GraphNode[] = [];
  colourings: GraphColouring[] = [];
  private drawing: Drawing = { root: svg("g"), shapes: [], boxes: [] };
  private size: Size = { width: 1, height: 1 };
  private depth = 0;
  /** Identifies the shape that the keys act on, across drawings. */
  private cursorId = "";

  constructor(
    readonly state: GraphState,
    private readonly parts: ViewParts,
  ) {}

  get shapes(): Shape[] {
    return this.drawing.shapes;
  }

  get cursor(): Shape | undefined {
    return this.shapes.find((shape) => idOf(shape) === this.cursorId);
  }

  /** Draws anew, with as much unfolded as there is room for. */
  reset(): void {
    const calls = shownCalls(this.nodes, (at) => !this.nodes[at]?.minor);
    this.depth = readableDepth(calls, this.parts.viewport.space);
    this.redraw();
  }

  redraw(): void {
    const { nodes, state, depth } = this;
    const { viewport } = this.parts;
    const [revealed, before] = [state.revealedIn(nodes), this.cursor?.area];
    const calls = shownCalls(nodes, shownBy(nodes, state.showsMinor, revealed));
    const layout = layOut(fold(calls, { chosen: state.chosen, revealed, depth }), viewport.space);
    [this.drawing, this.size] = [draw(layout), layout];
    // Before it is on the page, so that the browser styles it only once.
    this.recolour();
    viewport.show(this.drawing);
    const after = this.cursor?.area;
    if (viewport.isMoved && before && after) viewport.panBy(before.x - after.x, before.y - after.y);
    this.refit();
    if (after) viewport.bringIntoView(after);
    this.mark();
  }

  recolour(): void {
    const colouring = this.colourings.find(({ name }) => name === this.state.colouring);
    this.parts.legend.replaceChildren(paint(this.shapes, this.nodes, colouring));
    this.refit(); // A longer legend can take a line of its own.
  }

  /** Moves the cursor to the row that the user has turned to in the grid. */
  showRevealed(): void {
    const shape = this.shapes.find((each) => keysOf(each).includes(this.state.revealed ?? ""));
    if (shape) this.moveCursor(shape);
  }

  /** With `extend`, it adds the shape's row to the selection or takes it out. */
  select(shape: Shape, extend = false): void {
    const { state } = this;
    const key = shape.part?.call.node.key;
    if (key) {
      const others = extend ? state.selected.filter((other) => other !== key) : [];
      const isDropped = extend && others.length > 0 && others.length < state.selected.length;
      state.selected = isDropped ? others : [key, ...others];
      this.parts.toGrid({ select: state.selected });
    }
    this.moveCursor(shape);
  }

  toggleFold(shape: Shape): void {
    const call = shape.part?.call;
    if (!call?.children.length) return this.toggleRepeat(shape);
    this.cursorId = idOf(shape);
    this.state.chosen.set(call.node.key, !shape.isOpen);
    this.parts.toGrid({ fold: [call.node.key], folded: shape.isOpen });
    this.redraw();
  }

  toggleRepeat(shape: Shape): void {
    if (!shape.repeat) return;
    this.cursorId = idOf(shape);
    this.state.chosen.set(shape.repeat.id, !shape.repeat.isUnrolled);
    this.redraw();
  }

  fit(): void {
    this.parts.viewport.fit(this.size, false);
  }

  /** Follows a small change of the space, unless the user has chosen what to look at. */
  refit(): void {
    if (!this.parts.viewport.isMoved) this.parts.viewport.fit(this.size, true);
  }

  save(): void {
    const { viewport, legend } = this.parts;
    const background = getComputedStyle(viewport.node).backgroundColor;
    this.mark([], "");
    saveSvg(this.drawing.root, this.size, legend.firstChild as SVGSVGElement, background);
    this.mark();
  }

  mark(selected = this.state.selected, cursor = this.cursorId): void {
    const keys = new Set(selected);
    for (const shape of this.shapes) {
      shape.node.classList.toggle(
        "wb-selected",
        keysOf(shape).some((key) => keys.has(key)),
      );
      shape.node.classList.toggle("wb-cursor", idOf(shape) === cursor);
    }
  }

  private moveCursor(shape: Shape): void {
    this.cursorId = idOf(shape);
    this.parts.viewport.bringIntoView(shape.area);
    const { part, repeat } = shape;
    this.parts.status.textContent = part ? describe(part, this.nodes) : `${repeat?.count} repeats`;
    this.mark();
  }
}

/** A minor node is shown while it is revealed, or a row that has only minor ones. */
function shownBy(nodes: GraphNode[], showsMinor: boolean, revealed: Set<number>) {
  const shown = nodes.map((node) => showsMinor || !node.minor);
  const [innermost] = revealed;
  if (innermost !== undefined) {
    let end = innermost + 1;
    while ((nodes[end]?.parent ?? -1) >= innermost) end++;
    const isLeaf = (at: number) => nodes[at + 1]?.parent !== at;
    const hasShown = shown.slice(innermost, end).some((is, at) => is && isLeaf(innermost + at));
    if (!hasShown) shown.fill(true, innermost, end);
  }
  return (at: number) => !!shown[at];
}

function idOf({ part, repeat }: Shape): string {
  const node = part?.call.node;
  return node
    ? `${node.key} ${node.call} ${node.type} ${isCall(node) || node.title}`
    : (repeat?.id ?? "");
}

/** The keys of the rows whose selection a shape shows. */
function keysOf({ part }: Shape): string[] {
  const calls = part?.twins.filter(({ node }) => isCall(node)) ?? [];
  return [...calls.map(({ node }) => node.key), ...(part?.holders ?? [])];
}
