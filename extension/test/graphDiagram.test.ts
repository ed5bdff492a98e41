import assert from "node:assert/strict";
import { test } from "node:test";

import { NOT_FINITE, Scale, stripes, valuesOf, ZERO } from "../src/graph/colours";
import type { Box, Frame } from "../src/graph/diagram";
import { GraphState } from "../src/graph/state";
import { arrows, Nodes, pathOf } from "./graphSupport";

function residual(count: number): Nodes {
  const nodes = new Nodes();
  let last = nodes.add("stem");
  for (let at = 0; at < count; at++) last = nodes.block(`b${at}`, last);
  nodes.add("head", [last]);
  return nodes;
}

test("blocks that repeat are drawn once, between what precedes and follows them", () => {
  const { items, boxes } = residual(12).diagram();

  assert.equal(items[1]?.repeat?.count, 12);
  const expected = ["stem>b0.up", "b0.up>b0.down", "stem>b0.add", "b0.down>b0.add", "b0.add>head"];
  assert.deepEqual(arrows(boxes), expected);
});

test("a repeat shows the block that is revealed, and all of them when it is opened", () => {
  const nodes = residual(4);
  const state = Object.assign(new GraphState(), { revealed: "b2.up" });
  const { items, boxes } = nodes.diagram({ revealed: state.revealedIn(nodes.all), depth: 0 });

  assert.deepEqual(arrows(boxes).slice(0, 2), ["stem>b2.up", "b2.up>b2.down"]);
  const chosen = new Map([[items[1]?.repeat?.id ?? "", true]]);
  const all = nodes.diagram({ chosen, depth: 0 }).boxes;
  assert.deepEqual(arrows(all), ["stem>b0", "b0>b1", "b1>b2", "b2>b3", "b3>head"]);
});

test("a block with other sizes, other wiring or a far reader ends a repeat", () => {
  const changes: ((nodes: Nodes, add: number) => unknown)[] = [
    ({ all }, add) => Object.assign(all[add - 1] ?? {}, { signature: "wider" }),
    ({ all }, add) => all[add]?.inputs.shift(),
    ({ all }, add) => all[add + 2]?.inputs.push([0, ""]),
  ];
  for (const change of changes) {
    const nodes = residual(12);
    change(
      nodes,
      nodes.all.findIndex(({ path }) => path === "b5.add"),
    );
    assert.ok(
      nodes.diagram().items.every(({ repeat }) => (repeat?.count ?? 0) < 8),
      change.toString(),
    );
  }
  const nodes = residual(12);
  nodes.add("far", [nodes.all.findIndex(({ path }) => path === "b5.up")]);
  assert.deepEqual(
    nodes.diagram().items.flatMap(({ repeat }) => repeat?.count ?? []),
    [6, 6],
  );
});

test("arrows pass over reshapes, and over a mask only to what has no other input", () => {
  const nodes = new Nodes();
  const [x, ids] = [nodes.add("x", [], { type: "input" }), nodes.add("ids", [], { type: "input" })];
  const mask = nodes.add("mask", [ids], { minor: "side" });
  nodes.add("attend", [nodes.add("view", [x], { minor: "reshape" }), mask]);
  assert.deepEqual(nodes.diagram().boxes.map(pathOf), ["x", "attend"]);

  nodes.add("lookup", [mask]);
  assert.deepEqual(arrows(nodes.diagram().boxes), ["x>attend", "ids>lookup"]);
});

test("a norm is a strip of the layer before it, unless something else reads that layer", () => {
  const nodes = new Nodes();
  const conv = nodes.add("conv");
  const norm = nodes.add("bn", [conv], { family: "norm" });
  assert.deepEqual(nodes.diagram().boxes.map(pathOf), ["conv+bn"]);

  nodes.add("add", [conv, norm]);
  assert.deepEqual(nodes.diagram().boxes.map(pathOf), ["conv", "bn", "add"]);
});

test("a folded or repeated box shows each value in it, and totals by block", () => {
  const nodes = residual(3);
  const values = nodes.all.map((_, at) => at);
  const colouring = { name: "", values, unit: null, isTotal: false, note: "" };
  const folded = (nodes.diagram({ depth: 0 }).items[1] as Box).parts[0];
  const up = ((nodes.diagram().items[1] as Frame).items[0] as Box).parts[0];

  assert.deepEqual(valuesOf(folded, colouring), [2, 3, 4, 6, 7, 8, 10, 11, 12]);
  assert.deepEqual(valuesOf(up, colouring), [2, 6, 10]);
  assert.deepEqual(valuesOf(folded, { ...colouring, isTotal: true }), [1, 5, 9]);
});

test("one dead or broken layer among a thousand keeps a stripe", () => {
  const values = Array.from({ length: 1000 }, (_, at) => (at === 333 ? 0 : at === 777 ? NaN : 1));
  const scale = new Scale(values, false);
  const colours = stripes(values).map((value) => scale.colourOf(value));
  assert.deepEqual(
    colours.filter((colour) => colour !== colours[0]),
    [ZERO, NOT_FINITE],
  );
});

test("a negative sensitivity has the lowest colour, and a total of nothing has none", () => {
  const scale = new Scale([-0.2, 0, 0.01, 1], true);
  assert.equal(scale.colourOf(-0.2), scale.colourOf(0.01));
  assert.equal(scale.colourOf(0), null);
});

test("the graph takes over the grid's changes, and not its own again", () => {
  const state = new GraphState();
  assert.ok(state.follow({ folded: ["a"], opened: [], selected: ["b"] }));
  assert.deepEqual([state.chosen.get("a"), state.revealed], [false, "b"]);

  state.chosen.set("a", true);
  state.selected = ["c"];
  assert.ok(!state.follow({ folded: [], opened: [], selected: ["c"] }));
  assert.equal(state.revealed, "b");
});
