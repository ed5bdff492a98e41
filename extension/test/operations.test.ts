import assert from "node:assert/strict";
import { test } from "node:test";

import { matching } from "../src/grid/patterns";
import type { RowRecord } from "../src/protocol";
import { keysOf, row, treeOf, visible } from "./support";

function operation(owner: string, name: string, text: string): RowRecord {
  const [path, depth] = [`${owner}:${name}`, row(owner, "").depth + 1];
  return row(path, name.replace(/_\d+$/, ""), { depth, expression: { text, hint: "" } });
}

const foreign = { foreign: true, operations: "unfolded", container: true } as const;
const ROWS = [
  row("", "Net", foreign),
  row("block", "Block", foreign),
  row("block.first", "linear", { slot: 1 }),
  operation("block", "relu", "F.relu(x)"),
  row("block.second", "linear", { slot: 0 }),
  operation("block", "add", "x + F.relu(y)"),
  operation("", "relu_2", "x.relu()"),
  row("act", "Swish", { foreign: true, operations: "folded" }),
];

test("copied rows are the table's, in its order", () => {
  const subtrees = treeOf(ROWS).rows.subtrees(["block", "block:relu", ":relu_2", "act"]);
  assert.deepEqual(subtrees.map(keysOf), [["block", "block.second", "block.first"], ["act"]]);
});

test("a row without children can be unfolded, and a new row never goes before an operation", () => {
  const tree = treeOf([row("", "Net", foreign), operation("", "relu", ""), ...ROWS.slice(-1)]);
  assert.equal(tree.line("act")?.fold, "closed");
  assert.deepEqual(tree.placeBelow("root"), { where: "before", anchor: "act" });
  assert.deepEqual(tree.placeBelow(":relu"), { where: "after", anchor: ":relu" });
});

test("the filter takes patterns, and does not search an operation's source", () => {
  const tree = treeOf(ROWS);
  const found = (filter: string) => {
    tree.filter = filter;
    return visible(tree).filter((key) => tree.line(key)?.role === "match");
  };
  assert.deepEqual(found("relu"), ["block:relu", ":relu_2"]);
  assert.deepEqual(found("*:relu"), ["block:relu", ":relu_2"]);
  assert.deepEqual(found("block.*"), ["block.first", "block.second"]);
  assert.deepEqual(found("block.* sec"), ["block.second"]);
});

test("a star stays within a name unless it leads, is doubled, or would match nothing", () => {
  const paths = ["", "l.0.out", "l.0.attn.out", "l.1.out", "l(2).x"];
  const found = (pattern: string) => [...matching(pattern, paths)];
  assert.deepEqual(found("l.*.out"), ["l.0.out", "l.1.out"]);
  assert.deepEqual(found("*.out"), paths.slice(1, 4));
  assert.deepEqual(found("l.**.out"), paths.slice(1, 4));
  assert.deepEqual(found("l.*n.out"), ["l.0.attn.out"]);
  assert.deepEqual(found("l.[!0].out"), ["l.1.out"]);
  assert.deepEqual(found("l(?).x"), ["l(2).x"]);
  assert.deepEqual(found("l.[9-0].out"), []);
});

test("the row that replaces a matched operation stays in view", () => {
  const tree = treeOf(ROWS);
  tree.filter = "*:add";
  tree.refresh();
  const rows = ROWS.map((each) => (each.key === "block:add" ? row("block.add", "gelu") : each));
  tree.patch(rows, keysOf(rows));
  assert.deepEqual(visible(tree), ["root", "block", "block.add"]);
});
