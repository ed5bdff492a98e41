import assert from "node:assert/strict";
import { test, type TestContext } from "node:test";

import { KernelConnection } from "../src/grid/kernel";
import type { GridMessage, Reply } from "../src/protocol";

function connect(context: TestContext) {
  context.mock.timers.enable({ apis: ["setTimeout"] });
  const [sent, busy, selected] = [[] as GridMessage[], [] as boolean[], [] as string[][]];
  const state = { isBehind: false, lost: [] as string[] };
  const kernel = new KernelConnection((message) => sent.push(message), {
    busy: (isBusy) => busy.push(isBusy),
    selected: (keys) => selected.push(keys),
    behind: (isBehind) => (state.isBehind = isBehind),
    lost: (reason) => state.lost.push(reason),
  });
  const reply = (message: GridMessage | undefined, more: Partial<Reply> = {}) => {
    assert.ok(message && "id" in message);
    kernel.receive({ type: "reply", id: message.id, keys: [], refusal: null, ...more });
  };
  return { kernel, sent, busy, selected, state, reply };
}

test("each gesture gets its own reply, and the grid is busy until the last", async (context) => {
  const { kernel, sent, busy, reply } = connect(context);
  const [undo, redo] = [kernel.perform("undo", {}), kernel.perform("redo", {})];
  const refusal = { message: "There is nothing to redo.", column: null };

  reply(sent[1], { refusal });
  assert.deepEqual([await redo, busy.at(-1)], [refusal, true]);
  reply(sent[0]);
  assert.deepEqual([await undo, busy.at(-1)], [null, false]);
});

test("quick selections are sent as one, and always before a gesture", (context) => {
  const { kernel, sent } = connect(context);
  for (const key of "abc") kernel.select([key], true);
  context.mock.timers.tick(1000);
  kernel.select(["d"], true);
  void kernel.perform("run", {});
  context.mock.timers.tick(1000);

  const summary = sent.map((message) => (message.type === "select" ? message.keys : message.type));
  assert.deepEqual(summary, [["c"], ["d"], "gesture"]);
});

test("a reply does not select rows if the user has selected others since", async (context) => {
  const { kernel, sent, selected, reply } = connect(context);
  for (const byUser of [true, false]) {
    const done = kernel.perform("duplicate", { keys: ["a"] });
    kernel.select(["b"], byUser);
    reply(sent.at(-1), { keys: [`copy, by user: ${byUser}`] });
    await done;
  }
  assert.deepEqual(selected, [["copy, by user: false"]]);
});

test("a pause after a reply is reported once, and not after the view closes", async (context) => {
  const { kernel, sent, reply } = connect(context);
  for (const closes of [false, true]) {
    const done = kernel.perform("undo", {});
    reply(sent.at(-1));
    await done;
    if (closes) kernel.dispose();
    context.mock.timers.tick(60_000);
  }
  assert.deepEqual(
    sent.map(({ type }) => type),
    ["gesture", "idle", "gesture"],
  );
});

test("a refused request for source rejects with the kernel's message", async (context) => {
  const { kernel, sent, reply } = connect(context);
  const source = kernel.source("python");
  reply(sent[0], { refusal: { message: "Save it first.", column: null } });
  await assert.rejects(source, { message: "Save it first." });
});

test("the kernel is behind until it has sent the last selection back", (context) => {
  const { kernel, state } = connect(context);
  kernel.select(["a"], true);
  kernel.select(["b"], true);
  kernel.acknowledged(["a"]);
  assert.equal(state.isBehind, true);
  kernel.acknowledged(["b"]);
  assert.equal(state.isBehind, false);
});

test("after a reconnection, only what the kernel has passed over is lost", async (context) => {
  const { kernel, sent, state, reply } = connect(context);
  const [dropped, queued] = [kernel.perform("undo", {}), kernel.perform("redo", {})];
  kernel.hello();
  const later = kernel.perform("run", {});
  reply(sent[1]);
  await queued;
  kernel.welcomed();
  reply(sent[3]);
  assert.match((await dropped)?.message ?? "", /connection was lost/);
  assert.deepEqual([await queued, await later, state.lost.length], [null, null, 1]);
});

test("once the kernel has ended, every gesture is refused and none is sent", async (context) => {
  const { kernel, sent, busy } = connect(context);
  const waiting = kernel.perform("undo", {});
  kernel.end("Gone.");
  const refusals = await Promise.all([waiting, kernel.perform("redo", {})]);
  assert.deepEqual(
    refusals.map((refusal) => refusal?.message),
    ["Gone.", "Gone."],
  );
  assert.deepEqual([sent.length, busy.at(-1)], [1, false]);
});
