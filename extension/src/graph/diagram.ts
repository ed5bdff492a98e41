/** Folds the tree of calls into the boxes and frames that are drawn. */
import { type Call, type Calls, isSource } from "./calls";
import { findRuns, type Run } from "./repeats";

/** These are drawn as strips on the layer that they follow. */
const STRIPS = ["norm", "activation", "dropout"];

/** One call as it is drawn. */
export interface Part {
  call: Call;
  /** All the calls that it stands for, in order. In a repeat, there is one for each block. */
  twins: Call[];
  name: string;
  /** The keys of the containers around it that have no frame. */
  holders: string[];
}

export interface Repeat {
  id: string;
  count: number;
  isParallel: boolean;
  isUnrolled: boolean;
}

/** A layer with its strips, or a folded container. */
export interface Box {
  parts: [Part, ...Part[]];
  repeat?: Repeat;
  /** Its position in `Diagram.boxes`. Arrows lead only to later boxes. */
  index: number;
  sources: Box[];
}

/** An open container, a repeat, or both. */
export interface Frame {
  part?: Part;
  repeat?: Repeat;
  items: Item[];
}

export type Item = Box | Frame;

export interface Diagram {
  items: Item[];
  boxes: Box[];
  /** Whether a greater `Folds.depth` would open more. */
  hasMore: boolean;
}

export interface Folds {
  /** Whether it is open, by the key of a row or the id of a repeat that the user has chosen for. */
  chosen: ReadonlyMap<string, boolean>;
  /** The positions of a node that must be seen, and of those around it. */
  revealed: ReadonlySet<number>;
  /** Containers are otherwise open down to this depth. A repeat opens half a level earlier. */
  depth: number;
}

export function isBox(item: Item): item is Box {
  return "parts" in item;
}

export function boxesIn(item: Item): Box[] {
  return isBox(item) ? [item] : item.items.flatMap(boxesIn);
}

export function fold({ top, leaves }: Calls, folds: Folds): Diagram {
  const folder = new Folder(leaves, folds);
  const parts = top.map((call) => ({ call, twins: [call], name: call.node.name, holders: [] }));
  const items = folder.items(parts, 0);
  const boxes = items.flatMap(boxesIn);
  const boxOf: Box[] = [];
  boxes.forEach((box, index) => {
    box.index = index;
    for (const { first, last } of box.parts.flatMap((part) => part.twins))
      for (let at = first; at <= last; at++) boxOf[at] = box;
  });
  for (const box of boxes) {
    // Only the first block of a repeat reads what precedes the repeat.
    const sources = box.parts.flatMap((part) => folder.sourcesOf(part.twins[0] as Call));
    box.sources = [...new Set(sources.map((at) => boxOf[at] as Box))].filter(
      (source) => source.index < box.index,
    );
  }
  return { items, boxes, hasMore: folder.hasMore };
}

class Folder {
  hasMore = false;

  constructor(
    private readonly leaves: Call[],
    private readonly folds: Folds,
  ) {}

  items(siblings: Part[], depth: number): Item[] {
    const calls = siblings.map((part) => part.call);
    const runs = new Map(findRuns(calls, this.leaves).map((run) => [run.start, run]));
    const items: Item[] = [];
    for (let at = 0; at < siblings.length; at++) {
      const run = runs.get(at);
      const added = run
        ? [this.repeat(run, siblings, depth)]
        : this.one(siblings[at] as Part, depth);
      for (const item of added) if (!this.attach(item, items.at(-1))) items.push(item);
      if (run) at += run.count * run.period - 1;
    }
    return items;
  }

  sourcesOf({ first, last }: Call): number[] {
    const sources = this.leaves.slice(first, last + 1).flatMap((leaf) => leaf.sources);
    return sources.filter((at) => at < first);
  }

  private one(part: Part, depth: number): Item[] {
    const { call } = part;
    const { chosen, revealed } = this.folds;
    const closed = [{ parts: [part], index: 0, sources: [] } satisfies Box];
    const choice = chosen.get(call.node.key);
    if (!call.children.length || choice === false) return closed;
    const inside = (holders: string[], at: number) => this.items(childrenOf(part, holders), at);
    const holders = [...part.holders, call.node.key];
    if (call.node.type === "list") return inside(holders, depth);
    if (choice === undefined && holdsRows(call) && call.last - call.first <= STRIPS.length) {
      // A convolution with its norm and its activation is one box, whatever holds them.
      const [only, ...others] = inside(holders, Infinity);
      if (only && !others.length && isBox(only) && !holdsRows(only.parts[0].call)) {
        only.parts[0].name = part.name;
        return [only];
      }
    }
    const isOpen = choice || call.children.some((child) => revealed.has(child.at));
    if (isOpen || (holdsRows(call) && depth + 1 <= this.folds.depth))
      return [{ part, items: this.contents(part, [], depth + 1) }];
    this.hasMore ||= holdsRows(call) && depth < Infinity;
    return closed;
  }

  /** What is in a frame. A container that is all of it gets no second frame. */
  private contents(part: Part, holders: string[], depth: number): Item[] {
    const children = childrenOf(part, holders);
    const only = children.length === 1 ? children[0] : undefined;
    const key = only?.call.node.key ?? "";
    if (!only || !holdsRows(only.call) || this.folds.chosen.has(key))
      return this.items(children, depth);
    return this.contents(only, [...holders, key], depth);
  }

  private repeat({ start, period, count, handed }: Run, siblings: Part[], depth: number): Item {
    const blocks = Array.from({ length: count }, (_, at) =>
      siblings.slice(start + at * period, start + (at + 1) * period),
    );
    const { key, call } = (siblings[start] as Part).call.node;
    const id = `${key} ${call} ×${period}`;
    const repeat = { id, count, isParallel: !handed, isUnrolled: !!this.folds.chosen.get(id) };
    if (repeat.isUnrolled)
      return { repeat, items: blocks.flatMap((block) => this.items(block, depth - 0.5)) };
    const isRevealed = (block: Part[]) =>
      block.some(({ call }) => this.folds.revealed.has(call.at));
    const shown = (blocks.find(isRevealed) ?? blocks[0] ?? []).map((part, offset) => {
      const twinsAt = (outer: number) => blocks.map((block) => block[offset]?.twins[outer] as Call);
      return { ...part, twins: part.twins.flatMap((_, outer) => twinsAt(outer)) };
    });
    const items = this.items(shown, depth - 0.5);
    const [only] = items;
    return only && items.length === 1 && !only.repeat ? { ...only, repeat } : { repeat, items };
  }

  /** Makes an item a strip of the box before it, if it is all that this box feeds. */
  private attach(item: Item, before: Item | undefined): boolean {
    if (!(before && isBox(before) && isBox(item)) || before.repeat || item.repeat) return false;
    const [{ call }, previous] = [item.parts[0], (before.parts.at(-1) as Part).call];
    const { family, problem } = call.node;
    const isNew = before.parts.every((part) => part.call.node.family !== family);
    if (!(family && STRIPS.includes(family) && isNew && item.parts.length === 1)) return false;
    if (
      problem ||
      previous.node.problem ||
      holdsRows(call) ||
      holdsRows(previous) ||
      isSource(previous.node)
    )
      return false;
    const targets = this.leaves.slice(previous.first, call.first).flatMap((leaf) => leaf.targets);
    const sources = this.sourcesOf(call);
    const isFed = sources.length > 0 && sources.every((at) => at >= previous.first);
    if (!isFed || targets.some((at) => at > call.last)) return false;
    before.parts.push(item.parts[0]);
    return true;
  }
}

function childrenOf({ call, twins }: Part, holders: string[]): Part[] {
  return call.children.map((child, at) => ({
    call: child,
    twins: twins.map((twin) => twin.children[at] as Call),
    name: child.node.name,
    holders,
  }));
}

/** A row that has only operations, such as a hand-written norm, counts as one layer. */
function holdsRows(call: Call): boolean {
  return call.children.some(({ node }) => node.type === "row" || node.type === "list");
}
