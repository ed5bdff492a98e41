"""Finds the attention heads among the axes of a pass, whatever their layout and their names.

A head axis is a factor of a layer's width that becomes a batch dimension of a product of two
activations. That holds for separate, fused and interleaved projections, and for fused kernels.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from workbench.editing.widths.axes import ONE, Axes, Axis, AxisGraph, BatchedProduct, Relation, Role


class Attention(NamedTuple):
    """The root axes of one attention, and the row whose forward multiplies queries and keys."""

    path: str
    # One axis, or two if the queries are laid out as groups × heads in a group.
    heads: Axes
    key_heads: Axes
    # The size of a query's head and of a value's, and any multiple that is split into them.
    head_sizes: Axes

    def counts(self, graph: AxisGraph, sizes: Mapping[Axis, int]) -> tuple[int, int]:
        """The numbers of query heads and of key heads, after an edit to these sizes."""
        heads, key_heads = (
            math.prod(sizes.get(axis, graph.sizes[axis]) for axis in axes)
            for axes in (self.heads, self.key_heads)
        )
        return heads, key_heads


def find_attentions(graph: AxisGraph) -> list[Attention]:
    """The attentions of a graph, in the order of the pass."""
    if not graph.batched_products:
        return []
    layouts, found = _Layouts(graph), dict[tuple[str, Axes], Attention]()
    for attention in filter(None, map(layouts.attention, graph.batched_products)):
        known = found.setdefault(attention[:2], attention)
        sizes = tuple(dict.fromkeys(known.head_sizes + attention.head_sizes))
        found[attention[:2]] = known._replace(head_sizes=sizes)
    return list(found.values())


class _Layouts:
    """How the widths of layers are split into factors. All its axes are roots."""

    def __init__(self, graph: AxisGraph) -> None:
        self._graph, self._repeats = graph, graph.free_repeats()
        self._splits: dict[Axis, list[Relation]] = defaultdict(list)
        self._containing: dict[Axis, list[Relation]] = defaultdict(list)
        for relation in graph.root_relations():
            self._splits[relation.whole].append(relation)
            for part in relation.parts if relation.is_product else ():
                self._containing[part].append(relation)
        ends = (axis for axis, role in graph.roles if role in (Role.READS, Role.WRITES))
        self._widths = self._within(map(graph.root, ends))
        self._factors = self._within(p for w in self._widths for p in self._factors_of(w))

    def attention(self, product: BatchedProduct) -> Attention | None:
        """The attention that a product belongs to, or None if it has no heads."""
        graph = self._graph
        sides = [tuple(self._heads_in(map(graph.root, axes))) for axes in product.batches]
        heads, key_heads = sorted(sides, key=lambda s: -math.prod(graph.sizes[a] for a in s))
        if not heads:
            return None
        for relation in self._splits[key_heads[0]] if len(key_heads) == 1 else ():
            if not self._repeats.isdisjoint(relation.parts):  # Each key head serves a group.
                key_heads = tuple(p for p in relation.parts if p not in {ONE, *self._repeats})
        counting = self._within(heads + key_heads)
        layouts = (r for a in heads + key_heads for r in self._containing[a])
        inner = [graph.root(product.summed), *(r.parts[-1] for r in layouts)]
        sizes = (a for a in inner if a in self._factors and counting.isdisjoint(self._within([a])))
        return Attention(product.path, heads, key_heads, tuple(dict.fromkeys(sizes)))

    def _heads_in(self, batch: Iterable[Axis]) -> Iterator[Axis]:
        """The factors of widths among these axes, also where they are merged with the batch."""
        for axis in batch:
            if axis in self._factors:
                yield axis
            elif axis not in self._widths:
                larger = self._graph.sizes[axis]
                merges = (r.parts for r in self._splits[axis] if r.is_product)
                found = (
                    [p for p in parts if p in self._factors or self._graph.sizes[p] < larger]
                    for parts in merges
                )
                yield from next(filter(None, (list(self._heads_in(p)) for p in found)), ())

    def _factors_of(self, axis: Axis) -> Iterator[Axis]:
        return (part for r in self._splits[axis] if r.is_product for part in r.parts)

    def _within(self, axes: Iterable[Axis]) -> set[Axis]:
        """The axes, and all that they are split into."""
        pending = list(found := set(axes))
        while pending:
            fresh = {part for r in self._splits[pending.pop()] for part in r.parts} - found
            found |= fresh
            pending += fresh
        return found - {ONE}
