/** Small graphs for tests, as the kernel would send them. */
import { shownCalls } from "../src/graph/calls";
import { type Box, fold, type Folds } from "../src/graph/diagram";
import type { GraphNode } from "../src/protocol";

// Node has no canvas to measure text on.
const context = { measureText: (text: string) => ({ width: 6 * text.length }) };
Object.assign(globalThis, { document: { createElement: () => ({ getContext: () => context }) } });

export class Nodes {
  readonly all: GraphNode[] = [];

  /** Returns its position. Its key is its path, whose last name but for digits is its title. */
  add(path: string, inputs: number[] = [], more: Partial<GraphNode> = {}): number {
    const above = path.split(".").slice(0, -1).join(".");
    const parent = this.all.findLastIndex((node) => node.path === above);
    const title = (path.split(".").at(-1) ?? "").replace(/\d/g, "");
    const arriving = inputs.map((at): [number, string] => [at, "2×4"]);
    const names = { key: path, path, name: path, title, signature: "" };
    return (
      this.all.push({
        type: "row",
        parent,
        call: 0,
        inputs: arriving,
        shape: "2×4",
        ...names,
        ...more,
      }) - 1
    );
  }

  /** A residual block. */
  block(path: string, input: number): number {
    this.add(path);
    const inner = this.add(`${path}.down`, [this.add(`${path}.up`, [input])]);
    return this.add(`${path}.add`, [input, inner], { type: "operation", symbol: "+" });
  }

  get calls() {
    return shownCalls(this.all, (at) => !this.all[at]?.minor);
  }

  diagram(folds: Partial<Folds> = {}) {
    return fold(this.calls, { chosen: new Map(), revealed: new Set(), depth: 9, ...folds });
  }
}

export function pathOf(box: Box): string {
  return box.parts.map((part) => part.call.node.path).join("+");
}

export function arrows(boxes: Box[]): string[] {
  return boxes.flatMap((box) => box.sources.map((source) => `${pathOf(source)}>${pathOf(box)}`));
}
