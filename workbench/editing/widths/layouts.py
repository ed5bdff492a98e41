"""Rules for the operations that lay the same units out another way."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from operator import mul

import torch

from workbench.editing.widths.axes import ONE, Axes, Axis, Graph
from workbench.editing.widths.rule_registry import broadcast, operand, positions, put, rule, shape
from workbench.execution.ops import Op


@rule(
    "permute transpose swapaxes swapdims t numpy_T mT mH matrix_H adjoint movedim moveaxis squeeze"
)
def _reordering(graph: Graph, op: Op) -> list[Axes]:
    """The operation itself shows where the axes go, on a tensor whose strides label them."""
    axes, sizes = graph[op.operands[0]], op.operands[0].shape
    labelled = torch.empty_strided(sizes, [*range(1, len(sizes) + 1)], device="meta")
    return [tuple(axes[label - 1] for label in op.func(labelled, *op.args[1:]).stride())]


@rule("view_as_complex")
def _as_complex(graph: Graph, op: Op) -> list[Axes]:
    *axes, parts = graph[op.operands[0]]
    graph.pin([parts], "that size is the two parts of a complex number")
    return [tuple(axes)]


@rule("view_as_real")
def _as_real(graph: Graph, op: Op) -> list[Axes]:
    parts = graph.new(2)
    graph.pin([parts], "that size is the two parts of a complex number")
    return [(*graph[op.operands[0]], parts)]


@rule("unsqueeze")
def _unsqueeze(graph: Graph, op: Op) -> list[Axes]:
    axes, at = graph[op.operands[0]], op.arg("dim") % len(shape(op))
    return [(*axes[:at], ONE, *axes[at:])]


@rule("expand broadcast_to expand_as")
def _expand(graph: Graph, op: Op) -> list[Axes]:
    return [broadcast(graph, shape(op), [graph[value] for value in op.operands])]


@rule("broadcast_tensors")
def _broadcast_tensors(graph: Graph, op: Op) -> list[Axes]:
    axes = broadcast(graph, shape(op), [graph[value] for value in op.operands])
    return [axes] * len(op.operands)


@rule("meshgrid")
def _meshgrid(graph: Graph, op: Op) -> list[Axes]:
    axes = tuple(axis for value in op.operands for axis in graph[value])
    return [(*axes[1::-1], *axes[2:]) if op.arg("indexing") == "xy" else axes] * len(axes)


def _nested(graph: Graph, parts: Sequence[Axis], takers: Sequence[Axis]) -> Axis:
    if len(parts) == 1:
        return parts[0]
    whole = graph.new(math.prod(graph.sizes[part] for part in parts), *parts)
    graph.product(whole, parts, takers)
    return whole


@rule("flatten")
def _flatten(graph: Graph, op: Op) -> list[Axes]:
    axes = graph[op.operands[0]] or (ONE,)
    first, last = positions([op.arg("start_dim"), op.arg("end_dim")], len(axes))
    parts = axes[first : last + 1]
    return [(*axes[:first], _nested(graph, parts, parts), *axes[last + 1 :])]


@rule("unflatten")
def _unflatten(graph: Graph, op: Op) -> list[Axes]:
    (axes, at), asked = operand(graph, op), op.arg("sizes")
    parts = _reshaped(graph, axes[at : at + 1], shape(op)[at : at + len(asked)], asked)
    return [put(axes, at, *parts)]


@rule("view reshape unsafe_view reshape_alias view_as reshape_as")
def _reshape(graph: Graph, op: Op) -> list[Axes] | None:
    before, sizes = op.operands[0].shape, shape(op)
    if math.prod(before) != math.prod(sizes) or 0 in sizes:
        return None
    axes = _reshaped(graph, graph[op.operands[0]], sizes, asked_sizes(op) or ())
    return [broadcast(graph, sizes, [axes, *(graph[other] for other in op.operands[1:])])]


def asked_sizes(op: Op) -> list[int] | None:
    """The output's sizes as the forward spelled them, with any -1."""
    if op.name == "unflatten":
        sizes = op.operands[0].shape
        return list(put(sizes, op.arg("dim") % len(sizes), *op.arg("sizes")))
    if op.name in ("view", "reshape", "unsafe_view", "expand"):
        asked: list[int] | None = op.arg("size", op.arg("shape"))
        return asked
    return None


def _reshaped(graph: Graph, axes: Axes, sizes: Sequence[int], asked: Sequence[int]) -> Axes:
    flexible = asked.index(-1) if -1 in asked else -1
    result: list[Axis] = []
    for sources, targets in _groups([graph.sizes[axis] for axis in axes], sizes, flexible):
        parts = [axes[at] for at in sources]
        if len(targets) == 1:
            result.append(_nested(graph, parts, parts) if parts else ONE)
        elif targets:
            made = [
                ONE if sizes[at] == 1 and at != flexible else graph.new(sizes[at], *parts)
                for at in targets
            ]
            _regroup(
                graph, parts, made, made[targets.index(flexible)] if flexible in targets else ONE
            )
            result += made
    return tuple(result)


def _groups(
    before: Sequence[int], after: Sequence[int], flexible: int
) -> Iterator[tuple[range, range]]:
    """The shortest runs of positions that hold as many elements before as after."""
    i = j = 0
    while i < len(before) or j < len(after):
        start = i, j
        one, other = (
            sizes[at] if at < len(sizes) else None for sizes, at in ((before, i), (after, j))
        )
        if one is None or other is None or (other == 1 != one and j != flexible):
            i, j = i + (other is None), j + (other is not None)
        else:
            i, j = i + 1, j + 1
            while one != other:
                if one < other:
                    one, i = one * before[i], i + 1
                else:
                    other, j = other * after[j], j + 1
            if j == flexible == len(after) - 1 and i == len(before):
                j += 1  # A last -1 that came out as 1 may become more.
        yield range(start[0], i), range(start[1], j)


def _regroup(graph: Graph, before: Sequence[Axis], after: Sequence[Axis], flexible: Axis) -> None:
    """Tie two ways to nest the same elements, by the finest factors that both are made of."""
    if len(before) == 1:
        graph.product(before[0], after, (flexible, *after))
        return
    ends = [
        list(accumulate((graph.sizes[a] for a in side), mul, initial=1)) for side in (before, after)
    ]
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
        graph.product(
            axis, parts, sorted(parts, key=lambda part: part not in owned.get(flexible, ()))
        )


@rule("repeat tile")
def _repeat(graph: Graph, op: Op) -> list[Axes]:
    axes, sizes = graph[op.operands[0]], shape(op)
    axes = (ONE,) * (len(sizes) - len(axes)) + axes
    return [
        tuple(_repeated(graph, a, size, inner=False) for a, size in zip(axes, sizes, strict=True))
    ]


@rule("repeat_interleave")
def _repeat_interleave(graph: Graph, op: Op) -> list[Axes] | None:
    if len(op.operands) > 1 or op.arg("dim") is None:
        return None
    axes, at = operand(graph, op)
    return [put(axes, at, _repeated(graph, axes[at], shape(op)[at], inner=True))]


def _repeated(graph: Graph, axis: Axis, size: int, *, inner: bool) -> Axis:
    if size == graph.sizes[axis] or not size:
        return axis
    copies = graph.new(size // graph.sizes[axis])
    return _nested(graph, (axis, copies) if inner else (copies, axis), (axis, copies))


@rule("pixel_shuffle pixel_unshuffle")
def _pixel_shuffle(graph: Graph, op: Op) -> list[Axes]:
    *batch, before, height, width = graph[op.operands[0]]
    after, *picture = (graph.new(size, before) for size in shape(op)[-3:])
    few, many = sorted((before, after), key=graph.sizes.__getitem__)
    graph.product(many, (few, graph.free(graph.sizes[many] // graph.sizes[few])), (few,))
    graph.pin((height, width, *picture), "that size is a side of the picture that the row shuffles")
    return [(*batch, after, *picture)]


@rule("channel_shuffle native_channel_shuffle")
def _channel_shuffle(graph: Graph, op: Op) -> list[Axes]:
    axes, groups = graph[op.operands[0]], graph.free(op.arg("groups"))
    each = graph.new(graph.sizes[axes[1]] // graph.sizes[groups], axes[1])
    graph.product(axes[1], (groups, each), (each,))
    return [put(axes, 1, _nested(graph, (each, groups), (each,)))]
