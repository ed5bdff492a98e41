import assert from "node:assert/strict";
import { test } from "node:test";

import { type Figure, fittedLayout, thinTicks, withIds } from "../src/charts/figure";

const NO_MARKS = { marked: null, cursor: null };

test("a trace keeps its id when others come and go", () => {
  const ids = (...names: string[]) =>
    withIds(names.map((name) => ({ name }))).map((trace) => (trace as { uid: string }).uid);
  const [before, after] = [ids("loss", "a b"), ids("NaN", "loss", "NaN", "a b")];
  assert.deepEqual([after[1], after[3]], before);
  assert.equal(new Set(after).size, 4);
  assert.match(after.join(""), /^[\w-]+$/);
});

test("an axis that turns logarithmic forgets its zoom, and the other axis keeps it", () => {
  const [linear, log] = (["linear", "log"] as const).map((type) =>
    fittedLayout({ data: [], layout: { xaxis: {}, yaxis: { type } } }, { width: 500 }, NO_MARKS),
  );
  assert.notEqual(linear?.yaxis?.uirevision, log?.yaxis?.uirevision);
  assert.equal(linear?.xaxis?.uirevision, log?.xaxis?.uirevision);
});

test("square tiles wrap to the width, and fill an enlarged chart", () => {
  const tiles = { count: 12, leastWidth: 100, height: null, gaps: [10, 10] as [number, number] };
  const figure: Figure = { data: [], layout: { meta: { tiles } } };
  const shape = (width: number, height?: number) => {
    const layout = fittedLayout(figure, { width, height }, NO_MARKS);
    return [layout.grid?.rows, layout.grid?.columns, layout.height];
  };
  assert.deepEqual(shape(90), [12, 1, 12 * 100 - 10]);
  assert.deepEqual(shape(250), [6, 2, 6 * 130 - 10]);
  assert.deepEqual(shape(1200, 800), [3, 4, 800]);
});

test("a crowded axis names blocks before the layers inside them", () => {
  const paths = ["a", "b", "c"].flatMap((block) => [
    ...Array.from({ length: 9 }, (_, at) => `${block}.layer${at}`),
    block,
  ]);
  const axis = { categoryarray: paths, tickvals: paths, ticktext: paths };
  assert.deepEqual(thinTicks(axis, paths, 300).ticktext?.slice(0, 3), ["a", "b", "c"]);
  assert.equal(thinTicks(axis, paths, 1000).ticktext?.length, 30);
});
