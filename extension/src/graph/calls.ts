/** The tree of the calls that are on show, with arrows that pass over the hidden ones. */
import type { GraphNode } from "../protocol";

export interface Call {
  /** The position of its node. */
  at: number;
  node: GraphNode;
  children: Call[];
  /** The range of the innermost calls that it consists of, as positions in `Calls.leaves`. */
  first: number;
  last: number;
  /** For an innermost call, the positions of those that feed it and of those that it feeds. */
  sources: number[];
  targets: number[];
  /** It is equal for calls that compute the same with other weights. */
  signature: number;
}

export interface Calls {
  top: Call[];
  leaves: Call[];
}

export function shownCalls(nodes: GraphNode[], isShown: (at: number) => boolean): Calls {
  const parents = new Set(nodes.map((node) => node.parent));
  const feeders = shownFeeders(nodes, isShown);
  const read = new Set(feeders.filter((_, at) => isShown(at)).flat());
  const calls = nodes.map((node, at): Call => {
    return { at, node, children: [], first: 0, last: 0, sources: [], targets: [], signature: 0 };
  });
  const isUnread = ({ at, node }: Call) => isSource(node) && !read.has(at);
  const leaves = calls.filter((c) => !parents.has(c.at) && isShown(c.at) && !isUnread(c));
  leaves.forEach((leaf, position) => {
    leaf.first = leaf.last = position;
    for (const source of (feeders[leaf.at] ?? []).flatMap((at) => calls[at] ?? [])) {
      leaf.sources.push(source.first);
      source.targets.push(position);
    }
  });

  const [top, kept, signatures] = [[] as Call[], new Set(leaves), new Map<string, number>()];
  for (const call of calls.toReversed()) {
    const { node, children } = call;
    if (!children.length && !kept.has(call)) continue;
    children.reverse();
    call.first = children[0]?.first ?? call.first;
    call.last = children.at(-1)?.last ?? call.last;
    const own = [node.type, node.title, node.shape, node.signature, node.problem, node.unreached];
    const text = [...own, ...children.map((child) => child.signature)].join("|");
    call.signature = signatures.get(text) ?? signatures.size;
    signatures.set(text, call.signature);
    (calls[node.parent]?.children ?? top).push(call);
  }
  return { top: top.reverse(), leaves };
}

/** What a box is coloured by. A container of no known family is a block. */
export function familyOf({ node, children }: Call): string | undefined {
  return node.family ?? (children.length ? "block" : undefined);
}

export function isSource(node: GraphNode): boolean {
  return node.type === "input" || node.type === "parameter";
}

/**
 * For each node, the shown nodes that feed it. What comes by way of a hidden side computation, such
 * as a mask, counts only for a node that has no other input.
 */
function shownFeeders(nodes: GraphNode[], isShown: (at: number) => boolean): number[][] {
  const [direct, aside]: [number[][], number[][]] = [[], []];
  return nodes.map((node, at) => {
    const [main, side] = [new Set<number>(), new Set<number>()];
    for (const [source] of node.inputs) {
      for (const each of isShown(source) ? [source] : (direct[source] ?? [])) main.add(each);
      for (const each of isShown(source) ? [] : (aside[source] ?? [])) side.add(each);
    }
    direct[at] = node.minor === "side" ? [] : [...main];
    aside[at] = node.minor === "side" ? [...main, ...side] : [...side];
    return [...(main.size ? main : side)];
  });
}
