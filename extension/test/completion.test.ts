import assert from "node:assert/strict";
import { test } from "node:test";

import { completeKinds, completeOptions, searchKinds } from "../src/grid/completion";
import { kind } from "./support";

const KINDS = [
  kind("conv1d", "Conv1d", { family: "Convolution", ranks: [3] }),
  kind("conv2d", "Conv2d", { family: "Convolution", ranks: [4], options: ["groups"] }),
  kind("drop", "Dropout", { help: "Randomly zeroes some elements." }),
  kind("groupnorm", "GroupNorm", { family: "Normalisation" }),
  kind("leakyrelu", "LeakyReLU"),
  kind("onnx.relu", "Relu", { family: "ONNX" }),
  kind("relu6", "ReLU6"),
  kind("relu", "ReLU"),
];
const OPTIONS = ["in_channels", "out_channels", "kernel_size", "stride", "bias"];

const kinds = (text: string, ranks = [4]) => completeKinds(KINDS, text, ranks).map((c) => c.label);
const options = (before: string, after = "", inferred?: string) =>
  completeOptions(OPTIONS, before, before + after, inferred).map((c) => c.label);
const search = (text: string) =>
  searchKinds(KINDS, text, [4]).map((group) => group.map((k) => k.name));

test("an exact kind comes first, then prefixes, then other matches", () => {
  assert.deepEqual(kinds(" ReLU"), ["relu", "relu6", "leakyrelu"]);
  assert.deepEqual(kinds("dropout"), ["drop"]);
});

test("Enter accepts a prefix, but not a match in the middle or an empty cell's first kind", () => {
  const preselected = (text: string) => completeKinds(KINDS, text, [4])[0]?.preselected;
  assert.deepEqual(["leak", "kyre", ""].map(preselected), [true, false, false]);
});

test("the kind that suits the input's rank comes first", () => {
  assert.deepEqual(kinds("conv", [2, 4, 3]), ["conv2d", "conv1d"]);
  assert.deepEqual(kinds("conv", [3, 4]), ["conv1d", "conv2d"]);
});

test("a prefixed kind is offered only once its prefix is typed", () => {
  assert.ok(!kinds("").includes("onnx.relu"));
  assert.deepEqual(kinds("onn"), ["onnx.relu"]);
});

test("options that are given by position or by name are not offered", () => {
  assert.deepEqual(options("1, 4, "), ["kernel_size", "stride", "bias"]);
  assert.deepEqual(options("1, 4, ", ", stride = 2"), ["kernel_size", "bias"]);
  assert.deepEqual(options("1, 4, (3, 3), "), ["stride", "bias"]);
});

test("nothing is offered inside a value", () => {
  for (const text of ["bias=", "bias=s", "1, 4, (3, ", "mode='a, ", "sizes=[1, s", "1"]) {
    assert.deepEqual(options(text), [], text);
  }
});

test("a completion replaces just the word before the caret", () => {
  const [completion] = completeOptions(OPTIONS, "1, 4, 3, bi", "1, 4, 3, bi");
  assert.deepEqual([completion?.start, completion?.insert], [9, "bias="]);
});

test("the inferred option is offered only when the user begins to type it", () => {
  assert.deepEqual(options("", "", "in_channels"), OPTIONS.slice(1));
  assert.deepEqual(options("i", "", "in_channels"), ["in_channels"]);
});

test("the palette finds names before options and help, and groups them by family", () => {
  assert.deepEqual(search("group"), [["groupnorm"], ["conv2d"]]);
  assert.deepEqual(search("zero RANDOMLY"), [["drop"]]);
  assert.deepEqual(search("no such thing"), []);
  assert.equal(search("").flat().length, KINDS.length);
});

test("the palette too leads with the kind that suits the input's rank", () => {
  assert.equal(searchKinds(KINDS, "conv", [4])[0]?.[0]?.name, "conv2d");
  assert.equal(searchKinds(KINDS, "conv", [3])[0]?.[0]?.name, "conv1d");
});
