import assert from "node:assert/strict";
import { test } from "node:test";

import { dropPlace, dropSide } from "../src/grid/drag";
import { treeOf } from "./support";

const FRACTIONS = [0.1, 0.4, 0.6, 0.9];

test("the middle of a container drops into it, and nothing drops above the root", () => {
  const tree = treeOf();
  const sides = (key: string) => FRACTIONS.map((fraction) => dropSide(tree.line(key), fraction));
  assert.deepEqual(sides("head"), ["above", "above", "below", "below"]);
  assert.deepEqual(sides("body"), ["above", "inside", "inside", "below"]);
  assert.deepEqual(sides("root"), ["below", "inside", "inside", "below"]);
});

test("a row lands where the indicator showed", () => {
  const tree = treeOf();
  const place = (key: string, fraction: number) => dropPlace(tree, tree.line(key), fraction);
  assert.deepEqual(place("head", 0.1), { where: "before", anchor: "head" });
  assert.deepEqual(place("head", 0.9), { where: "after", anchor: "head" });
  assert.deepEqual(place("body", 0.5), { where: "into", anchor: "body" });
  assert.deepEqual(place("body", 0.9), { where: "before", anchor: "body.conv" });
});

test("a drop on no row, or on one that the model does not have yet, goes to the end", () => {
  const tree = treeOf();
  const key = tree.beginNewRow({ where: "before", anchor: "head" });
  tree.refresh();
  for (const over of [undefined, tree.line(key)]) {
    assert.deepEqual(dropPlace(tree, over, 0.1), { where: "into", anchor: "root" });
  }
});
