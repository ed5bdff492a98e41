/** Small rows, trees and kinds for the tests. */
import { Tree } from "../src/grid/tree";
import type { ColumnInfo, KindInfo, RowRecord } from "../src/protocol";

/** A row whose key is its path. The root's is "root". */
export function row(path: string, module: string, more: Partial<RowRecord> = {}): RowRecord {
  const parts = path ? path.split(".") : [];
  return {
    key: path || "root",
    path,
    depth: parts.length,
    module,
    label: module,
    name: parts.at(-1) ?? "",
    options: "",
    optionNames: [],
    foreign: false,
    container: module === "sequential",
    ...more,
  };
}

export const ROWS = [
  row("", "sequential"),
  row("body", "sequential"),
  row("body.conv", "conv2d", { options: "1, 4, 3" }),
  row("body.act", "relu"),
  row("empty", "sequential"),
  row("head", "linear", { options: "144, 10", rank: 2 }),
];

export const keysOf = (rows: RowRecord[]) => rows.map(({ key }) => key);

export function treeOf(rows = ROWS): Tree {
  const tree = new Tree();
  tree.patch(rows, keysOf(rows));
  tree.refresh();
  return tree;
}

/** The keys of the lines that the tree shows now. */
export function visible(tree: Tree): string[] {
  tree.refresh();
  return tree.lines.map((line) => line.row.key);
}

export function kind(name: string, className: string, more: Partial<KindInfo> = {}): KindInfo {
  const blank = { help: "", options: [], defaults: {}, example: "", inferred: null, ranks: [] };
  return { name, className, family: "Other", ...blank, ...more };
}

export function column(id: string, priority: number, more: Partial<ColumnInfo> = {}): ColumnInfo {
  return { id, title: id, hint: "", priority, ...more };
}

export const figure = (value: number) => ({ text: String(value), hint: "", value });

/** A seeded generator of whole numbers below a limit (Park and Miller's). */
export function seeded(seed: number): (limit: number) => number {
  return (limit) => (seed = (seed * 48271) % 2147483647) % limit;
}

/** A random tree in table order. */
export function randomRows(random: (limit: number) => number): RowRecord[] {
  const rows = [row("", "sequential")];
  let parts: string[] = [];
  for (let count = random(30); count > 0; count--) {
    parts = [...parts.slice(0, random(parts.length + 1)), `n${count}`];
    rows.push(row(parts.join("."), "sequential"));
  }
  return rows;
}
