import assert from "node:assert/strict";
import { test } from "node:test";

import { shownVerdict } from "../src/grid/marks";
import type { Mark, RowDetails, Tone } from "../src/protocol";
import { row, treeOf } from "./support";

const mark = (tone: Tone): Mark => ({ text: tone, hint: "", tone });
const PASSED = { verdict: mark("pass") };

/** The verdict that a passed parent shows, and the tone and count of what it hides. */
function folded(children: RowDetails[], how: "fold" | "filter" = "fold") {
  const inside = children.map((details, at) => row(`block.inner.n${at}`, "relu", details));
  const parents = [row("", "Net"), row("block", "Container", PASSED), row("block.inner", "Inner")];
  const tree = treeOf([...parents, ...inside]);
  if (how === "fold") tree.toggle("block");
  else tree.filter = "container";
  tree.refresh();
  const line = tree.line("block");
  assert.ok(line);
  return [shownVerdict(line.row, line.hidden)?.tone, line.hidden?.mark.tone, line.hidden?.count];
}

test("a folded row shows the worst mark inside it, and no pass over anything worse", () => {
  const [failed, warned] = [{ verdict: mark("fail") }, { badges: [mark("note"), mark("warning")] }];
  assert.deepEqual(folded([PASSED, PASSED]), ["pass", "pass", 2]);
  assert.deepEqual(folded([PASSED, { verdict: mark("skip") }]), ["skip", "skip", 1]);
  assert.deepEqual(folded([warned, PASSED]), [undefined, "warning", 1]);
  assert.deepEqual(folded([warned, failed, { problem: "It fails." }]), [undefined, "fail", 2]);
  assert.deepEqual(folded([failed], "filter"), [undefined, "fail", 1]);
});
