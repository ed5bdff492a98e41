"""Finds the attention heads among the axes of a pass, whatever their layout and their names.

A head axis is a factor of a layer's width that becomes a batch dimension of a product of two
activations. That holds for separate, fused and interleaved projections, and for fused kernels.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from workbench.editing.widths.axes import ONE, Axes, Axis, AxisGraph, BatchedProduct, Role, Splits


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
        splits = self._splits = Splits(graph)
        ends = (axis for axis, role in graph.roles if role in (Role.READS, Role.WRITES))
        self._widths = splits.within(map(graph.root, ends))
        layouts = [parts for width in self._widths for parts in splits.products(width)]
        self._factors = splits.within(part for parts in layouts for part in parts)
        # For each factor, the last factor of the widths that have it.
        self._innermost: dict[Axis, list[Axis]] = defaultdict(list)
        for parts in layouts:
            for part in parts:
                self._innermost[part].append(parts[-1])

    def attention(self, product: BatchedProduct) -> Attention | None:
        """The attention that a product belongs to, or None if it has no heads."""
        graph, within = self._graph, self._splits.within
        sides = [tuple(self._heads_in(map(graph.root, axes))) for axes in product.batches]
        heads, key_heads = sorted(sides, key=lambda s: -math.prod(graph.sizes[a] for a in s))
        if not heads:
            return None
        for parts in self._splits.products(key_heads[0]) if len(key_heads) == 1 else ():
            if not self._repeats.isdisjoint(parts):  # Each key head serves a group.
                key_heads = tuple(p for p in parts if p != ONE and p not in self._repeats)
        counting = within(heads + key_heads)
        inner = [product.summed, *(a for axis in heads + key_heads for a in self._innermost[axis])]
        factors = (axis for axis in map(graph.root, inner) if axis in self._factors)
        sizes = (axis for axis in factors if counting.isdisjoint(within([axis])))
        return Attention(product.path, heads, key_heads, tuple(dict.fromkeys(sizes)))

    def _heads_in(self, batch: Iterable[Axis]) -> Iterator[Axis]:
        """The factors of widths among these axes, also where they are merged with the batch."""
        for axis in batch:
            if axis in self._factors:
                yield axis
            elif axis not in self._widths:
                merges = (self._factors.intersection(p) for p in self._splits.products(axis))
                yield from sorted(next(filter(None, merges), ()))
