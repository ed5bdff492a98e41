import assert from "node:assert/strict";
import { test } from "node:test";

import { Selection } from "../src/grid/selection";
import type { RowRecord } from "../src/protocol";
import { keysOf, randomRows, row, ROWS, seeded, treeOf, visible } from "./support";

function filtered(filter: string, rows: RowRecord[] = ROWS) {
  const tree = treeOf(rows);
  tree.filter = filter;
  tree.refresh();
  return { tree, selection: new Selection(tree) };
}

const NET = [
  row("", "Net", { options: "hidden_act='relu'" }),
  row("a", "ConvReLU"),
  row("a.conv", "conv2d"),
  row("a.act", "relu"),
  row("b", "sequential"),
  row("b.fc", "linear"),
  row("b.act", "relu"),
];

test("neither Ctrl+A nor a range takes a parent that holds matches and other rows", () => {
  const { selection } = filtered("relu", NET);
  selection.selectMatches();
  assert.deepEqual(selection.keys, ["a.act", "b.act"]);
  selection.moveTo("root");
  assert.deepEqual([selection.keys, selection.cursor], [[], "root"]);
  selection.moveTo("b.act", true);
  assert.deepEqual(selection.keys, ["b.act", "a.act"]);
  selection.toggle("b");
  assert.deepEqual(selection.keys, ["b.act", "a.act"]);
});

test("a word in the root's options never selects the whole model", () => {
  const { tree, selection } = filtered("hidden_act", NET);
  selection.selectMatches();
  assert.deepEqual([visible(tree), selection.keys], [["root"], []]);
});

test("Ctrl+A takes every matching leaf, and no parent of a match with rows that do not", () => {
  const random = seeded(3);
  for (let round = 0; round < 200; round++) {
    const rows = randomRows(random).map((r) => ({ ...r, label: random(3) ? "relu" : "other" }));
    const { selection } = filtered("relu", rows);
    selection.selectMatches();
    for (const { key, path, label } of rows.slice(1)) {
      const inside = new Set(rows.filter((r) => r.path.startsWith(`${path}.`)).map((r) => r.label));
      assert.equal(selection.keys.includes(key), label === "relu" && inside.size < 2);
    }
  }
});

test("a filter drops the selected rows that it hides or shows only as context", () => {
  const { tree, selection } = filtered("");
  selection.moveTo("body");
  selection.moveTo("head", true);
  tree.filter = "relu";
  tree.refresh();
  selection.prune();
  assert.deepEqual([selection.keys, selection.cursor], [["body.act"], "body.act"]);
});

test("a row that is selected from elsewhere shows until the filter changes", () => {
  for (const key of ["head", "body"]) {
    const { tree, selection } = filtered("relu");
    selection.set([key]);
    assert.ok(visible(tree).includes(key));
    selection.prune();
    assert.deepEqual(selection.keys, [key]);
    selection.selectMatches();
    assert.deepEqual(selection.keys, ["body.act"]);
    tree.filter = "rel";
    assert.deepEqual(visible(tree), ["root", "body", "body.act"]);
  }
});

test("a row that was edited or added stays in view, though it does not match", () => {
  const { tree } = filtered("relu");
  const key = tree.beginNewRow({ where: "into", anchor: "root" });
  tree.patch([row("body.act", "gelu"), row("new", "tanh", { key })], [...keysOf(ROWS), key]);
  assert.deepEqual(visible(tree), ["root", "body", "body.act", key]);
});

test("under a filter, rows fold apart from the tree's folds, and a match unfolds", () => {
  const { tree, selection } = filtered("relu", NET);
  tree.toggle("a");
  tree.refresh();
  selection.selectMatches();
  assert.deepEqual(selection.keys, ["b.act"]);
  tree.filter = "sequential";
  assert.deepEqual(visible(tree), ["root", "b"]);
  tree.toggle("b");
  assert.deepEqual(visible(tree), ["root", "b", "b.fc", "b.act"]);
  tree.filter = "";
  assert.deepEqual(visible(tree), keysOf(NET));
});
