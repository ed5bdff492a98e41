import assert from "node:assert/strict";
import { test } from "node:test";

import { inputRanks } from "../src/grid/inputRanks";
import type { Place } from "../src/protocol";
import { row, treeOf } from "./support";

const flows = (rank: number, outputRank: number) => ({ rank, outputRank });

test("a place has the rank of what arrives there, and then those that came before", () => {
  const { rows } = treeOf([
    row("", "sequential", flows(3, 2)),
    row("lift", "unsqueeze", flows(3, 5)),
    row("empty", "sequential", flows(5, 5)),
    row("flat", "flatten", flows(5, 2)),
  ]);
  const at = (where: Place["where"], anchor: string) => inputRanks(rows, { where, anchor });
  assert.deepEqual(at("before", "lift"), [3, 5, 4]);
  assert.deepEqual(at("after", "lift"), [5, 3, 4]);
  assert.deepEqual(at("into", "empty"), [5, 3, 4]);
  assert.deepEqual(at("into", "root"), [2, 5, 3, 4]);
});

test("after a problem it has the last rank that is known, and without any that of images", () => {
  const model = [row("", "sequential"), row("bad", "conv1d", flows(3, 0)), row("act", "relu")];
  const end: Place = { where: "after", anchor: "act" };
  assert.deepEqual(inputRanks(treeOf(model).rows, end), [3, 4]);
  assert.deepEqual(inputRanks(treeOf([row("", "sequential"), row("act", "relu")]).rows, end), [4]);
});
