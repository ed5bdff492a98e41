import assert from "node:assert/strict";
import { test } from "node:test";

import { fitWidths } from "../src/grid/widths";
import type { ColumnSet } from "../src/protocol";
import { row, ROWS } from "./support";

const measure = (text: string) => 6 * text.length;

function fit(width: number, columns: ColumnSet | string[] = "shapes", rows = ROWS, dragged = {}) {
  const widths = fitWidths(rows, columns, width, measure, new Map(Object.entries(dragged)));
  return new Map(widths.map(({ key, newWidth }) => [key, newWidth]));
}

const total = (widths: Map<string, number>) => [...widths.values()].reduce((a, b) => a + b, 0);

test("the columns fill the grid exactly, at any usual width", () => {
  for (let width = 560; width < 2000; width += 7) {
    assert.deepEqual([total(fit(width)), total(fit(width, "gradients"))], [width, width]);
  }
});

test("a wide grid shows all columns, a narrow one a set, and a very narrow one no buffers", () => {
  const shown = (widths: Map<string, number>) =>
    ["input", "gradient", "buffers"].filter((key) => widths.has(key));
  assert.equal(fit(1400).size, 12);
  assert.deepEqual(shown(fit(900, "shapes")), ["input", "buffers"]);
  assert.deepEqual(shown(fit(900, "gradients")), ["gradient", "buffers"]);
  assert.deepEqual(shown(fit(600, "shapes")), ["input"]);
});

test("a list shows just those columns", () => {
  assert.deepEqual([...fit(1400, ["module", "parms"]).keys()], ["module", "parms", "options"]);
});

test("a column grows with its text, but one huge name does not squeeze the options out", () => {
  const withName = (length: number) =>
    fit(1000, "shapes", [...ROWS, row("x".repeat(length), "relu")]);
  assert.ok(Number(withName(12).get("name")) > measure("x".repeat(12)));
  assert.ok(Number(withName(500).get("options")) > 300);
});

test("the module and the name shrink to keep the last column in view", () => {
  const long = [...ROWS, row("x".repeat(40), "y".repeat(40))];
  assert.equal(total(fit(480, "shapes", long)), 480);
});

test("a width that the user dragged stays, however narrow the grid is", () => {
  const widths = fit(500, "shapes", ROWS, { name: 300, options: 40 });
  assert.deepEqual([widths.get("name"), widths.get("options")], [300, 40]);
});

test("a hidden grid gets no widths", () => {
  assert.equal(fit(0).size, 0);
});
