"""Where slices cut an axis, before and after a width edit."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from workbench.editing.widths.axes import ONE, Axis
from workbench.editing.widths.dependencies import DependencyGraph, Sizes
from workbench.execution.ops import Op


class Cut(NamedTuple):
    """The part that a slice takes, with the parts of its axis before and after that."""

    before: Sequence[Axis]
    part: Axis
    after: Sequence[Axis]


def start_of(op: Op) -> int | None:
    """The position, from the front, at which a slice or an index starts. None for other calls."""
    if op.name not in ("slice", "narrow", "select"):
        return None
    start, size = op.arg("start", op.arg("index")) or 0, op.operands[0].shape[op.arg("dim")]
    return max(start + size, 0) if start < 0 else start


def cut_of(graph: DependencyGraph, sizes: Sizes, op: Op) -> Cut | None:
    """For an operation of the graph that slices an axis which is being resized."""
    if (start := start_of(op)) is None or not op.outputs:
        return None
    whole = graph[op.operands[0]][op.arg("dim")]
    part = ONE if op.name == "select" else graph[op.outputs[0]][op.arg("dim")]
    for relation in graph.relations if graph.root(whole) in sizes else ():
        if relation.whole == whole and not relation.is_product:
            parts = relation.parts
            for at, offset in enumerate(accumulate(graph.shape(parts, {})[:-1], initial=0)):
                if (offset, parts[at]) == (start, part):
                    return Cut(parts[:at], part, parts[at + 1 :])
    return None


def moved_cuts(graph: DependencyGraph, sizes: Sizes) -> dict[Axis, int]:
    """Sizes that move each cut of an axis as far as another split has moved one before it."""
    splits: dict[Axis, list[Sequence[Axis]]] = defaultdict(list)
    for relation in graph.relations:
        if not relation.is_product and (whole := graph.root(relation.whole)) in sizes:
            splits[whole].append(relation.parts)
    found = {}
    for whole, lists in splits.items():
        shifts = {
            old: new - old
            for parts in lists
            for old, new in zip(
                *(accumulate(graph.shape(parts, s)) for s in ({}, sizes)), strict=True
            )
            if new != old < graph.sizes[whole]
        }
        for parts in lists:
            end = shifted = 0
            for part in parts:
                end += graph.sizes[part]
                shift = shifts.get(max((cut for cut in shifts if cut <= end), default=0), 0)
                if end < graph.sizes[whole] and shift != shifted and part != ONE:
                    found[graph.root(part)], shifted = graph.sizes[part] + shift - shifted, shift
    return found
