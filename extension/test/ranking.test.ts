import assert from "node:assert/strict";
import { test } from "node:test";

import { nextRanking } from "../src/grid/ranking";
import { column, figure, row, treeOf, visible } from "./support";

const [FLOPS, GRADIENT] = [column("flops", 1, { cumulative: true }), column("gradient", 1)];
const MODEL = [
  row("", "Net", { flops: figure(14) }),
  row("list", "modulelist"),
  row("list.attn", "Attention", { flops: figure(9), gradient: figure(2) }),
  row("list.attn.qkv", "linear", { flops: figure(4), gradient: figure(3) }),
  row("unused", "linear"),
  row("head", "linear", { flops: figure(5), gradient: { text: "NaN", hint: "", alarm: true } }),
];

test("a sum of children is not ranked, a NaN leads and a row without a figure comes last", () => {
  const tree = treeOf(MODEL);
  tree.toggle("list");
  tree.ranking = nextRanking(null, FLOPS);
  assert.deepEqual(visible(tree), ["list.attn", "head", "list.attn.qkv", "unused"]);
  tree.ranking = nextRanking(tree.ranking, GRADIENT);
  assert.deepEqual(visible(tree), ["head", "list.attn.qkv", "list.attn", "unused"]);
  tree.ranking = nextRanking(tree.ranking, GRADIENT);
  assert.deepEqual(visible(tree), ["head", "list.attn", "list.attn.qkv", "unused"]);
  tree.ranking = nextRanking(tree.ranking, GRADIENT);
  assert.deepEqual(visible(tree), ["root", "list", "unused", "head"]);
});

test("a ranking shows the filter's matches without context, and any row that is asked for", () => {
  const tree = treeOf(MODEL);
  tree.ranking = nextRanking(null, FLOPS);
  tree.filter = "linear";
  assert.deepEqual(visible(tree), ["head", "list.attn.qkv", "unused"]);
  tree.reveal("root");
  assert.equal(visible(tree)[0], "root");
});
