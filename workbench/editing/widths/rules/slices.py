"""Rules for the operations that concatenate, split, slice or index tensors."""

import torch

from workbench.editing.widths.axes import ONE, Axes, Axis, AxisGraph, Relation
from workbench.editing.widths.rules.elementwise import pointwise
from workbench.editing.widths.rules.registry import (
    axes_and_dim,
    broadcast,
    output_shape,
    replace_at,
    rule,
    untied_outputs,
)
from workbench.execution.ops import Op, Value


@rule("cat concat concatenate")
def _cat(graph: AxisGraph, op: Op) -> Axes:
    sizes = output_shape(op)
    at = op.arg("dim") % len(sizes)
    operands = [graph[value] for value in op.operands if len(value.shape) == len(sizes)]
    parts = [axes[at] for axes in operands]
    whole = graph.new(sizes[at], *parts)
    graph.sum(whole, parts, parts[::-1])
    others = broadcast(graph, replace_at(sizes, at), [replace_at(axes, at) for axes in operands])
    return *others[:at], whole, *others[at:]


@rule("stack")
def _stack(graph: AxisGraph, op: Op) -> Axes:
    at = op.arg("dim") % len(output_shape(op))
    axes = broadcast(graph, op.operands[0].shape, [graph[value] for value in op.operands])
    count = graph.new(len(op.operands))
    graph.pin([count], "that size is the number of tensors that the row stacks")
    return *axes[:at], count, *axes[at:]


@rule("chunk unsafe_chunk split unsafe_split split_with_sizes tensor_split")
def _split(graph: AxisGraph, op: Op) -> list[Axes]:
    axes, at = axes_and_dim(graph, op)
    sizes = [value.shape[at] for value in op.outputs or ()]
    parts = [graph.new(size, axes[at]) for size in sizes]
    even = len(set(sizes)) == 1
    is_strict = even and op.name.endswith("chunk")
    graph.sum(axes[at], parts, () if is_strict else parts[::-1], even=even)
    return [replace_at(axes, at, part) for part in parts]


@rule("glu")
def _glu(graph: AxisGraph, op: Op) -> Axes:
    axes, at = axes_and_dim(graph, op)
    half = graph.new(output_shape(op)[at], axes[at])
    graph.sum(axes[at], (half, half), (half,))
    return replace_at(axes, at, half)


@rule("unbind")
def _unbind(graph: AxisGraph, op: Op) -> Axes:
    axes, at = axes_and_dim(graph, op)
    graph.pin([axes[at]], "that size is the number of tensors that the row unpacks")
    return replace_at(axes, at)


@rule("select")
def _select(graph: AxisGraph, op: Op) -> Axes:
    axes, at = axes_and_dim(graph, op)
    _cut(graph, op, op.arg("index"), ONE, is_open=False)
    return replace_at(axes, at)


@rule("slice narrow")
def _slice(graph: AxisGraph, op: Op) -> Axes:
    axes, at = axes_and_dim(graph, op)
    whole, size = graph.sizes[axes[at]], output_shape(op)[at]
    start, step = op.arg("start") or 0, op.arg("step", 1)
    if size == whole:
        return axes
    part = graph.new(size, axes[at])
    if step == 1:
        _cut(graph, op, start, part, is_open=(op.arg("end") or 0) > whole)
    elif size * step == whole:
        graph.product(axes[at], (part, graph.new(step)), (part,))
    else:
        graph.pin((axes[at], part), "it takes a slice of it in steps")
    return replace_at(axes, at, part)


def _cut(graph: AxisGraph, op: Op, start: int, part: Axis, *, is_open: bool) -> None:
    """Record that `part` is a slice of the operand. `is_open` says that it runs to the end."""
    axes, at = axes_and_dim(graph, op)
    whole = axes[at]
    size, total = graph.sizes[part], graph.sizes[whole]
    offset = max(total + start, 0) if start < 0 else min(start, total)
    before, after = graph.new(offset), graph.new(total - offset - size)
    likeliest = before if start < 0 else part if is_open else after
    parts = [axis for axis in (before, part, after) if graph.sizes[axis] or axis == likeliest]
    # A half is far more often written `size // 2` than as a number that happens to be half.
    even = part != ONE and 2 * size == total and offset in (0, size)
    if even:
        parts = [axis for axis in parts if graph.sizes[axis]]
    adjustable = [likeliest, before] if part == ONE else [likeliest, part, after, before]
    graph.sum(whole, parts, [axis for axis in adjustable if axis in parts], even=even)
    if len(parts) > 1:
        cuts = graph.cuts[op.operands[0], at]
        cuts[offset] = graph.relations[-1], part
        _join_cuts(graph, whole, cuts)


def _join_cuts(graph: AxisGraph, whole: Axis, cuts: dict[int, tuple[Relation, Axis]]) -> None:
    """Once slices have taken an axis apart, as a fused projection's are, make them one split."""
    offsets = sorted(cuts)
    parts = [cuts[offset][1] for offset in offsets]
    ends = [offset + graph.sizes[part] for offset, part in zip(offsets, parts, strict=True)]
    # A loop over the classes runs for any number of them. It may skip the background.
    is_loop = set(parts) == {ONE}
    if len(parts) < 2 or offsets[0] > is_loop or ends != [*offsets[1:], graph.sizes[whole]]:
        return
    joined = {relation for relation, _ in cuts.values()}
    graph.relations = [relation for relation in graph.relations if relation not in joined]
    cuts.clear()
    if is_loop:
        graph.ordered.append(whole)
    else:
        graph.sum(whole, parts, parts[::-1], even=len({graph.sizes[p] for p in parts}) == 1)


@rule("pad constant_pad_nd")
def _pad(graph: AxisGraph, op: Op) -> Axes:
    axes, amounts = list(graph[op.operands[0]]), op.arg("pad")
    for back, (left, right) in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
        if left or right:
            inner, axes[-back] = axes[-back], graph.new(output_shape(op)[-back], axes[-back])
            if min(left, right) < 0:
                graph.pin((inner, axes[-back]), "it crops that axis")
            else:
                parts = graph.new(left), inner, graph.new(right)
                graph.sum(axes[-back], parts, (inner, parts[2]))
    return tuple(axes)


@rule("index_select gather take_along_dim topk")
def _lookup(graph: AxisGraph, op: Op) -> Axes:
    axes, at = axes_and_dim(graph, op)
    graph.mark_mixed([axes[at]])
    if op.name == "topk":
        return replace_at(axes, at, graph.untied(output_shape(op)[at]))
    graph.pin([axes[at]], "it picks units from it by their numbers")
    if op.name == "index_select":
        return replace_at(axes, at, *graph[op.operands[1]] or (ONE,))
    return broadcast(graph, output_shape(op), [replace_at(axes, at, ONE), graph[op.operands[1]]])


@rule("index index_put")
def _index(graph: AxisGraph, op: Op) -> Axes:
    axes = graph[op.operands[0]]
    mask = op.arg("indices")[0]
    is_masked = _is_mask(mask) and mask.shape == output_shape(op)
    if op.name == "index_put" and is_masked and not op.arg("values").shape:
        return broadcast(graph, output_shape(op), [axes, graph[mask]])  # As in `x[x < 0] = 0`.
    taken: list[int] = []
    at = 0
    for index in op.arg("indices"):
        width = len(index.shape) if _is_mask(index) else 1
        if index is not None:
            taken += range(at, at + width)
            _pick(graph, op.operands[0], axes[at : at + width], index)
        at += width
    kept = [axis for at, axis in enumerate(axes) if at not in taken]
    start = taken[0] if taken[-1] - taken[0] == len(taken) - 1 else 0
    if op.name == "index_put":
        graph.tie_last(kept[start:], graph[op.arg("values")])
        return axes
    picked = output_shape(op)[start : start + len(output_shape(op)) - len(kept)]
    return *kept[:start], *map(graph.untied, picked), *kept[start:]


def _pick(graph: AxisGraph, whole: Value, axes: Axes, index: Value) -> None:
    """Record an indexing. Indices that come from the data work at any size that includes them."""
    if not (graph.is_real and {whole, index} <= graph.activations):
        graph.pin(axes, "it picks units from it by their numbers")
        return
    graph.ordered += axes
    # All axes that one index selects from are tied, as a detector's boxes and scores are.
    graph.tie_last(graph[index] if _is_mask(index) else graph.picked.setdefault(index, axes), axes)


@rule("nonzero nonzero_numpy argwhere")
def _positions(graph: AxisGraph, op: Op) -> list[Axes]:
    axes = graph[op.operands[0]]
    graph.ordered += axes
    if op.outputs and len(output_shape(op)) == 1:
        graph.picked.update(zip(op.outputs, zip(axes), strict=False))
    return untied_outputs(graph, op)


@rule("where")
def _where(graph: AxisGraph, op: Op) -> Axes | list[Axes]:
    return _positions(graph, op) if len(op.args) == 1 else pointwise(graph, op)


@rule("index_add index_copy scatter scatter_add scatter_reduce")
def _scatter(graph: AxisGraph, op: Op) -> Axes:
    axes, at = axes_and_dim(graph, op)
    graph.pin([axes[at]], "it puts units into it by their numbers")
    for other in op.operands[1:]:
        if len(other.shape) == len(axes):
            graph.tie_last(replace_at(axes, at), replace_at(graph[other], at))
    return axes


def _is_mask(index: Value | None) -> bool:
    return index is not None and index.meta.dtype in (torch.bool, torch.uint8)
