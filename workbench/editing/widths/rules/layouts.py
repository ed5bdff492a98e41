"""Rules for the operations that rearrange units: transposes, reshapes and repeats."""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, pairwise
from operator import mul

import torch

from workbench.editing.widths.axes import ONE, Axes, Axis, AxisGraph
from workbench.editing.widths.rules.registry import (
    axes_and_dim,
    broadcast,
    output_shape,
    positions,
    replace_at,
    rule,
)
from workbench.execution.ops import Op


@rule(
    "permute transpose swapaxes swapdims t numpy_T mT mH matrix_H adjoint movedim moveaxis squeeze"
)
def _reordering(graph: AxisGraph, op: Op) -> Axes:
    """Run the operation on a meta tensor whose strides label its axes, to see where they go."""
    axes, sizes = graph[op.operands[0]], op.operands[0].shape
    labelled = torch.empty_strided(sizes, [*range(1, len(sizes) + 1)], device="meta")
    return tuple(axes[label - 1] for label in op.func(labelled, *op.args[1:]).stride())


@rule("view_as_complex")
def _as_complex(graph: AxisGraph, op: Op) -> Axes:
    *axes, parts = graph[op.operands[0]]
    graph.pin([parts], "that size is the two parts of a complex number")
    return tuple(axes)


@rule("view_as_real")
def _as_real(graph: AxisGraph, op: Op) -> Axes:
    parts = graph.new(2)
    graph.pin([parts], "that size is the two parts of a complex number")
    return *graph[op.operands[0]], parts


@rule("unsqueeze")
def _unsqueeze(graph: AxisGraph, op: Op) -> Axes:
    axes, at = graph[op.operands[0]], op.arg("dim") % len(output_shape(op))
    return *axes[:at], ONE, *axes[at:]


@rule("expand broadcast_to expand_as broadcast_tensors")
def _expand(graph: AxisGraph, op: Op) -> Axes:
    operands = [graph[value] for value in op.operands]
    axes = broadcast(graph, output_shape(op), operands)
    graph.repeats += set(axes).difference([ONE], *operands) if len(operands) == 1 else ()
    return axes


@rule("meshgrid")
def _meshgrid(graph: AxisGraph, op: Op) -> Axes:
    axes = tuple(axis for value in op.operands for axis in graph[value])
    return (*axes[1::-1], *axes[2:]) if op.arg("indexing") == "xy" else axes


def _nested(graph: AxisGraph, parts: Sequence[Axis], adjustable: Sequence[Axis]) -> Axis:
    """The axis that these axes flatten into."""
    if len(parts) == 1:
        return parts[0]
    whole = graph.new(math.prod(graph.sizes[part] for part in parts), *parts)
    graph.product(whole, parts, adjustable)
    return whole


@rule("flatten")
def _flatten(graph: AxisGraph, op: Op) -> Axes:
    axes = graph[op.operands[0]] or (ONE,)
    first, last = positions([op.arg("start_dim"), op.arg("end_dim")], len(axes))
    parts = axes[first : last + 1]
    return *axes[:first], _nested(graph, parts, parts), *axes[last + 1 :]


@rule("unflatten")
def _unflatten(graph: AxisGraph, op: Op) -> Axes:
    (axes, at), asked = axes_and_dim(graph, op), op.arg("sizes")
    parts = _reshaped(graph, axes[at : at + 1], output_shape(op)[at : at + len(asked)], asked)
    return replace_at(axes, at, *parts)


@rule("view reshape unsafe_view reshape_alias view_as reshape_as")
def _reshape(graph: AxisGraph, op: Op) -> Axes | None:
    before, sizes = op.operands[0].shape, output_shape(op)
    if math.prod(before) != math.prod(sizes) or 0 in sizes:
        return None
    axes = _reshaped(graph, graph[op.operands[0]], sizes, asked_sizes(op) or ())
    return broadcast(graph, sizes, [axes, *(graph[other] for other in op.operands[1:])])


def asked_sizes(op: Op) -> list[int] | None:
    """The output's sizes as the forward wrote them, including any -1. None for other operations."""
    if op.name == "unflatten":
        sizes = op.operands[0].shape
        return list(replace_at(sizes, op.arg("dim") % len(sizes), *op.arg("sizes")))
    if op.name in ("view", "reshape", "unsafe_view", "expand"):
        asked: list[int] | None = op.arg("size", op.arg("shape"))
        return asked
    return None


def _reshaped(graph: AxisGraph, axes: Axes, sizes: Sequence[int], asked: Sequence[int]) -> Axes:
    """The axes after a reshape to `sizes`. `asked` has the sizes as they were written."""
    flexible = asked.index(-1) if -1 in asked else -1
    # A 1 is taken to only broadcast, unless it may be the number of heads before the head size.
    is_split = len(sizes) > max(len(axes), 3) and sizes[-1] > 1 < sizes[1]
    growing = {flexible, len(sizes) - 2} if is_split else {flexible}
    result: list[Axis] = []
    for sources, targets in _groups([graph.sizes[axis] for axis in axes], sizes, growing):
        parts = [axes[at] for at in sources]
        if len(targets) == 1:
            result.append(_nested(graph, parts, parts) if parts else ONE)
        elif targets:
            made = [
                ONE if sizes[at] == 1 and at not in growing else graph.new(sizes[at], *parts)
                for at in targets
            ]
            free = made[targets.index(flexible)] if flexible in targets else ONE
            _regroup(graph, parts, made, free)
            result += made
    return tuple(result)


def _groups(
    before: Sequence[int], after: Sequence[int], growing: Collection[int]
) -> Iterator[tuple[range, range]]:
    """Split a reshape into the shortest runs of dimensions that have equally many elements.

    `growing` has the positions in `after` where a size of 1 may grow, such as that of the -1.
    """
    i = j = 0
    while i < len(before) or j < len(after):
        start = i, j
        one = before[i] if i < len(before) else None
        other = after[j] if j < len(after) else None
        if one is None or other is None or (other == 1 != one and j not in growing):
            i, j = i + (other is None), j + (other is not None)
        else:
            i, j = i + 1, j + 1
            while one != other:
                if one < other:
                    one, i = one * before[i], i + 1
                else:
                    other, j = other * after[j], j + 1
            if j in growing and j == len(after) - 1 and i == len(before):
                j += 1  # A final -1 that came out as 1 may grow.
        yield range(start[0], i), range(start[1], j)


def _regroup(
    graph: AxisGraph, before: Sequence[Axis], after: Sequence[Axis], flexible: Axis
) -> None:
    """Relate two shapes of the same elements through their finest common factors."""
    if len(before) == 1:
        graph.product(before[0], after, (flexible, *after))
        return
    ends = [[*accumulate(map(graph.sizes.__getitem__, s), mul, initial=1)] for s in (before, after)]
    cuts = sorted({*ends[0], *ends[1]})
    if any(high % low for low, high in pairwise(cuts)):
        graph.pin((*before, *after), "its reshape mixes this axis with another")
        return
    factors = {high: graph.new(high // low) for low, high in pairwise(cuts)}
    owned = {
        axis: [factor for cut, factor in factors.items() if low < cut <= high]
        for side, side_ends in zip((before, after), ends, strict=True)
        for axis, (low, high) in zip(side, pairwise(side_ends), strict=True)
    }
    for axis, parts in owned.items():
        graph.product(axis, parts, sorted(parts, key=lambda p: p not in owned.get(flexible, ())))


@rule("repeat tile")
def _repeat(graph: AxisGraph, op: Op) -> Axes:
    axes, sizes = graph[op.operands[0]], output_shape(op)
    axes = (ONE,) * (len(sizes) - len(axes)) + axes
    return tuple(
        _repeated(graph, a, size, inner=False) for a, size in zip(axes, sizes, strict=True)
    )


@rule("repeat_interleave")
def _repeat_interleave(graph: AxisGraph, op: Op) -> Axes | None:
    if len(op.operands) > 1 or op.arg("dim") is None:
        return None
    axes, at = axes_and_dim(graph, op)
    return replace_at(axes, at, _repeated(graph, axes[at], output_shape(op)[at], inner=True))


def _repeated(graph: AxisGraph, axis: Axis, size: int, *, inner: bool) -> Axis:
    if size == graph.sizes[axis] or not size:
        return axis
    copies = graph.new(size // graph.sizes[axis])
    graph.repeats.append(copies)
    return _nested(graph, (axis, copies) if inner else (copies, axis), (axis, copies))


@rule("pixel_shuffle pixel_unshuffle")
def _pixel_shuffle(graph: AxisGraph, op: Op) -> Axes:
    *batch, before, height, width = graph[op.operands[0]]
    after, *spatial = (graph.new(size, before) for size in output_shape(op)[-3:])
    few, many = sorted((before, after), key=graph.sizes.__getitem__)
    graph.product(many, (few, graph.untied(graph.sizes[many] // graph.sizes[few])), (few,))
    graph.pin((height, width, *spatial), "that size is a side of the image that the row shuffles")
    return *batch, after, *spatial


@rule("channel_shuffle native_channel_shuffle")
def _channel_shuffle(graph: AxisGraph, op: Op) -> Axes:
    axes, groups = graph[op.operands[0]], graph.untied(op.arg("groups"))
    each = graph.new(graph.sizes[axes[1]] // graph.sizes[groups], axes[1])
    graph.product(axes[1], (groups, each), (each,))
    return replace_at(axes, 1, _nested(graph, (each, groups), (each,)))
