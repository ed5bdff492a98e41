import assert from "node:assert/strict";
import { test } from "node:test";

import { type Box, boxesIn, isBox } from "../src/graph/diagram";
import { type Layout, layOut, READABLE, readableDepth, scaleToFit } from "../src/graph/layout";
import type { Placed, Point } from "../src/graph/layout/block";
import { Nodes, pathOf } from "./graphSupport";

const SPACE = { width: 1100, height: 560 };

/** Nested containers whose layers read one or two recent values, or none. */
function randomNodes(seed: number): Nodes {
  const pick = (count: number) => (seed = (seed * 48271) % 2147483647) % count;
  const [nodes, values] = [new Nodes(), [] as number[]];
  const fill = (prefix: string, depth: number) => {
    for (let at = 0, count = 2 + pick(5); at < count; at++) {
      const [path, signature] = [`${prefix}n${at}`, `${nodes.all.length}`];
      if (depth < 2 && !pick(2)) {
        nodes.add(path, [], { signature });
        fill(`${path}.`, depth + 1);
        continue;
      }
      const inputs = [0, 1].flatMap((n) =>
        pick(4 - n) ? (values.at(-1 - pick(3 + 4 * n)) ?? []) : [],
      );
      values.push(nodes.add(path, inputs, { signature, symbol: pick(3) ? undefined : "+" }));
    }
  };
  fill("", 0);
  return nodes;
}

function contains({ x, y, width, height }: Placed, [px, py]: Point, margin: number): boolean {
  return px > x - margin && px < x + width + margin && py > y - margin && py < y + height + margin;
}

function corners({ x, y, width, height }: Placed): Point[] {
  return [x, x + width].flatMap((px) => [y, y + height].map((py): Point => [px, py]));
}

/** The boxes that one comes to by following the wires from a box, end to end. */
function reached({ wires }: Layout, from: Placed, places: Map<unknown, Placed>): string[] {
  const own = wires.filter(({ source }) => source === from.item);
  const found = new Set(own.filter(({ points }) => contains(from, points[0] as Point, 0.5)));
  const targets = new Set<Box>();
  for (const { points, target } of found) {
    const [x, y] = points.at(-1) as Point;
    if (target && contains(places.get(target) as Placed, [x, y], 0.5)) targets.add(target);
    for (const next of own) {
      const [nextX, nextY] = next.points[0] as Point;
      if (Math.hypot(nextX - x, nextY - y) < 0.6) found.add(next);
    }
  }
  return [...targets].map(pathOf).sort();
}

function check(nodes: Nodes): Map<string, Placed> {
  const diagram = nodes.diagram();
  const layout = layOut(diagram, SPACE);
  const boxes = layout.placed.filter(({ item }) => isBox(item));
  const places = new Map(boxes.map((each) => [each.item, each]));
  for (const placed of boxes) {
    const box = placed.item as Box;
    const readers = diagram.boxes.filter(({ sources }) => sources.includes(box));
    assert.deepEqual(reached(layout, placed, places), readers.map(pathOf).sort());
    for (const other of layout.placed.filter(({ item }) => !boxesIn(item).includes(box)))
      assert.ok(!corners(placed).some((corner) => contains(other, corner, 0)), pathOf(box));
    for (const { points } of layout.wires.filter((w) => w.source !== box && w.target !== box)) {
      const crosses = ([x, y]: Point, at: number) => {
        const [toX, toY] = points[at + 1] ?? [x, y];
        const clamp = (value: number, a: number, b: number) =>
          Math.min(Math.max(value, Math.min(a, b)), Math.max(a, b));
        const middle: Point = [placed.x + placed.width / 2, placed.y + placed.height / 2];
        return contains(placed, [clamp(middle[0], x, toX), clamp(middle[1], y, toY)], -1);
      };
      assert.ok(!points.some(crosses), `A wire crosses ${pathOf(box)}.`);
    }
  }
  return new Map(boxes.map((each) => [pathOf(each.item as Box), each]));
}

test("in random graphs, wires join exactly the boxes that feed each other, and cross none", () => {
  for (let seed = 1; seed <= 30; seed++) check(randomNodes(seed));
});

test("nested skips at falling resolutions make a U, with each skip level", () => {
  const nodes = new Nodes();
  const add = (path: string, side: number, ...inputs: number[]) =>
    nodes.add(path, inputs, { shape: `1×8×${side}×${side}` });
  const a = add("a", 32);
  const b = add("b", 16, a);
  add("d", 32, add("c", 16, add("bottom", 8, b), b), a);

  const places = check(nodes);

  const by = (side: "x" | "y") =>
    [...places].sort(([, p], [, q]) => p[side] - q[side]).map(([path]) => path);
  assert.deepEqual(by("x"), ["a", "b", "bottom", "c", "d"]);
  assert.deepEqual(by("y"), ["d", "a", "c", "b", "bottom"]);
});

test("a U with several layers on each level has them in rows", () => {
  const nodes = new Nodes();
  const level = (name: string, side: number, ...inputs: number[]) =>
    [..."xyz"].reduce(
      (given, letter) => [nodes.add(name + letter, given, { shape: `1×8×${side}×${side}` })],
      inputs,
    );
  const a = level("a", 32);
  const b = level("b", 16, ...a);
  level("e", 32, ...level("d", 16, ...level("c", 8, ...b), ...b), ...a);

  const heights = [...check(nodes).values()].map(({ y }) => y);

  assert.equal(new Set(heights).size, 3);
  assert.deepEqual(heights, heights.toReversed());
});

test("a model opens as far as it can be read in the space that there is", () => {
  const nodes = new Nodes();
  let last = nodes.add("stem");
  for (const letter of "abcdefghijkl") last = nodes.block(letter, last);

  const depth = readableDepth(nodes.calls, SPACE);

  assert.equal(nodes.diagram({ depth }).boxes.length, 37);
  assert.ok(scaleToFit(layOut(nodes.diagram({ depth }), SPACE), SPACE) >= READABLE);
  const small = readableDepth(nodes.calls, { width: 400, height: 300 });
  assert.equal(nodes.diagram({ depth: small }).boxes.length, 13);
});

test("in a U, a second input's wires go round the box beside it", () => {
  const nodes = new Nodes();
  const add = (path: string, inputs: number[], size: number, more = {}) =>
    nodes.add(path, inputs, { shape: `1×8×${size}×${size}`, signature: path, ...more });
  const time = add("embed", [add("t", [], 1, { type: "input" })], 1, { shape: "1×8" });
  const skips = [add("stem", [add("x", [], 32, { type: "input" })], 32)];
  for (const size of [16, 8, 4]) skips.push(add(`down${size}`, [time, ...skips.slice(-1)], size));
  let last = add("middle", [time, skips.pop() as number], 4);
  for (const size of [8, 16, 32])
    last = add(`up${size}`, [time, last, skips.pop() as number], size);

  const { placed, wires } = layOut(nodes.diagram(), SPACE);
  const far = wires.filter(({ look }) => look);
  assert.equal(far.filter(({ look }) => look === "labelled").length, 3);
  for (const { points } of far)
    points.slice(1).forEach(([x1, y1], at) => {
      const [x0, y0] = points[at] as Point;
      for (let share = 0; share < 1; share += 0.02) {
        const point: Point = [x0 + (x1 - x0) * share, y0 + (y1 - y0) * share];
        const hit = placed.find((box) => contains(box, point, -1));
        assert.equal(hit && pathOf(hit.item as Box), undefined);
      }
    });
});
