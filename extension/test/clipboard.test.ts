import assert from "node:assert/strict";
import { test } from "node:test";

import { asText, isSingleCell } from "../src/grid/clipboard";
import { row, ROWS } from "./support";

const nameCell = (name: string) => asText([[row("a", "relu", { name })]]).slice(7, -2);

test("rows become tab-separated lines, with headings only for a whole table", () => {
  assert.equal(asText([ROWS.slice(1, 3)]), "1\tsequential\tbody\t\n2\tconv2d\tconv\t1, 4, 3\n");
  assert.equal(asText([ROWS.slice(0, 1)]), "depth\tmodule\tname\toptions\n0\tsequential\t\t\n");
});

test("rows from several depths are copied as siblings", () => {
  const subtrees = [[row("a.b", "relu")], [row("c", "sequential"), row("c.d", "relu")]];
  assert.equal(asText(subtrees), "2\trelu\tb\t\n2\tsequential\tc\t\n3\trelu\td\t\n");
});

test("a spreadsheet takes no cell for a formula", () => {
  for (const start of "=+-@") assert.equal(nameCell(`${start}A1`), `'${start}A1`);
  assert.equal(nameCell("a=-1"), "a=-1");
});

test("quotes, tabs and line breaks stay inside their cell", () => {
  assert.equal(nameCell('say "hi"'), '"say ""hi"""');
  for (const gap of "\t\r\n") assert.equal(nameCell(`a${gap}b`), `"a${gap}b"`);
});

test("a cell from a spreadsheet is one cell despite its line ending, and a row is not", () => {
  assert.equal(isSingleCell("1, 4, 3\r\n"), true);
  assert.equal(isSingleCell("1\trelu"), false);
  assert.equal(isSingleCell("relu\ntanh"), false);
});
