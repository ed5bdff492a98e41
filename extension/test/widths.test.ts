import assert from "node:assert/strict";
import { test } from "node:test";

import { loadChoice, noChoice, saveChoice } from "../src/grid/columnChoice";
import { textMeasurer } from "../src/grid/textWidths";
import { type FitInput, fitWidths } from "../src/grid/widths";
import { column, figure, row } from "./support";

const measure = (text: string) => 6 * text.length;
const COLUMNS = [
  column("depth", 52),
  column("module", 100),
  column("name", 90),
  column("options", 80),
  column("buffers", 1),
  column("input", 58, { group: "Shapes" }),
  column("output", 70),
  column("gradient", 85, { group: "Gradients", look: "chart" }),
  column("status", 99),
];
const SHAPE = { text: "8×64×112×112", hint: "" };
const CELLS = { buffers: figure(129), input: SHAPE, output: SHAPE, gradient: figure(1) };
const MODEL = [row("", "Net", { foreign: true }), row("a.b.c.downsample", "batchnorm2d", CELLS)];

function fit(width: number, more: Partial<FitInput> = {}, rows = MODEL) {
  const text = textMeasurer(COLUMNS, measure, !!more.rankedBy)(rows);
  const usual = { columns: COLUMNS, text, measure, width, group: "Gradients", choice: noChoice() };
  return fitWidths({ ...usual, ...more });
}

const ids = (widths: Map<string, number>) => [...widths.keys()].join(" ");
const total = (widths: Map<string, number>) => [...widths.values()].reduce((a, b) => a + b, 0);

test("at any width the columns fill the grid, no kind is cut, and more room loses none", () => {
  for (const group of ["Shapes", "Gradients"]) {
    let before: string[] = [];
    for (let width = 200; width < 2000; width += 7) {
      const widths = fit(width, { group });
      assert.equal(total(widths), width);
      assert.ok(Number(widths.get("module")) > measure("batchnorm2d") + 4 * 11 + 13);
      assert.ok(before.every((id) => widths.has(id)));
      before = [...widths.keys()];
    }
  }
});

test("columns give way by priority and group, and one without cells never shows", () => {
  assert.equal(ids(fit(1400)), "depth module name options buffers input output gradient");
  assert.equal(ids(fit(400)), "module name options gradient");
  assert.equal(ids(fit(400, { group: "Shapes" })), "module name options output");
});

test("a column grows with its text, but one huge name does not squeeze the options out", () => {
  const withName = (length: number) => fit(1000, {}, [...MODEL, row("x".repeat(length), "relu")]);
  assert.ok(Number(withName(12).get("name")) > measure("x".repeat(12)));
  assert.ok(Number(withName(500).get("options")) > 200);
});

test("the user's columns and widths stay, however narrow the grid is", () => {
  const choice = { shown: { buffers: true, name: true, options: false }, widths: { name: 300 } };
  assert.equal(ids(fit(300, { choice })), "module name buffers");
  assert.deepEqual(
    [fit(300, { choice }).get("name"), fit(1400, { choice }).has("options")],
    [300, false],
  );
});

test("a ranking always shows the path and its figure, and no depth", () => {
  const choice = { shown: { buffers: false, depth: true }, widths: {} };
  assert.equal(ids(fit(200, { rankedBy: "buffers", choice })), "module name buffers");
});

test("a stored choice of version 1 is read, and anything else is ignored", () => {
  let stored: string | null = null;
  const store = () => ({
    getItem: () => stored,
    setItem: (_: string, text: string) => (stored = text),
  });
  const choice = { shown: { flops: false }, widths: { name: 120 } };
  saveChoice(store, choice);
  assert.equal(stored, '{"version":1,"shown":{"flops":false},"widths":{"name":120}}');
  assert.deepEqual(loadChoice(store), choice);
  for (stored of [null, "{", '{"version":1}', '{"version":2,"shown":{"a":true},"widths":{}}']) {
    assert.deepEqual(loadChoice(store), noChoice());
  }
});
