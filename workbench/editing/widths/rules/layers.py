"""Rules for the operations of torch's layers."""

import re
from collections.abc import Sequence

from workbench.editing.widths.axes import Axes, Axis, AxisGraph, Role
from workbench.editing.widths.rules.registry import broadcast, output_shape, rule, untied_outputs
from workbench.execution.ops import Op, Value

_ROLES = {role.name.lower(): role for role in Role}


def add_matrix(graph: AxisGraph, weight: Value, reads: Axis) -> Axis:
    """Tie a weight matrix to the axis that it reads, and return the axis that it writes."""
    writes, own = graph[weight]
    graph.tie(reads, own)
    graph.roles += [(own, Role.READS), (writes, Role.WRITES)]
    return writes


def add_per_unit(graph: AxisGraph, axes: Axes, **tensors: Value | None) -> None:
    """Tie tensors with one value for each unit to `axes`. Each keyword names the tensor's role."""
    for role, value in tensors.items():
        if value is not None:
            for axis, own in zip(axes[::-1], graph[value][::-1], strict=False):
                graph.tie(axis, own)
                graph.roles.append((own, _ROLES[role]))


@rule("linear")
def _linear(graph: AxisGraph, op: Op) -> Axes | None:
    (*batch, features), weight = graph[op.args[0]], op.args[1]
    if len(weight.shape) != 2:
        return None
    out = add_matrix(graph, weight, features)
    add_per_unit(graph, (out,), bias=op.arg("bias"))
    graph.add_options(weight, in_features=graph[weight][1], out_features=out)
    return *batch, out


@rule("bilinear")
def _bilinear(graph: AxisGraph, op: Op) -> Axes:
    one, other, (out, first, second) = (graph[value] for value in op.args[:3])
    graph.tie(one[-1], first)
    graph.tie(other[-1], second)
    graph.roles += [(first, Role.READS), (second, Role.READS), (out, Role.WRITES)]
    add_per_unit(graph, (out,), bias=op.arg("bias"))
    graph.add_options(op.args[2], in1_features=first, in2_features=second, out_features=out)
    return *broadcast(graph, output_shape(op)[:-1], [one[:-1], other[:-1]]), out


@rule("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution")
def _convolution(graph: AxisGraph, op: Op) -> Axes:
    axes, weight = graph[op.args[0]], op.args[1]
    whole, share, *kernel = graph[weight]
    at = len(axes) - len(kernel) - 1
    is_transposed = "transpose" in op.name or op.arg("transposed", False)
    groups = graph.new(op.arg("groups"))
    # The weight's first axis has all channels of one side, and its second those of one group.
    other = share
    if graph.sizes[groups] > 1:
        other = graph.new(graph.sizes[groups] * graph.sizes[share], share)
        each = graph.new(graph.sizes[whole] // graph.sizes[groups])
        _split_into_groups(graph, other, groups, share)
        _split_into_groups(graph, whole, groups, each)
    (reads, writes), roles = (other, whole), (Role.READS, Role.WRITES)
    if is_transposed:
        (reads, writes), roles = (whole, other), (Role.WRITES, Role.READS)
    # New groups of a transposed convolution write new channels too, so they need weights.
    if is_transposed and graph.sizes[share] == 1 < graph.sizes[groups]:
        roles = Role.WRITES, Role.WRITES
    graph.tie(axes[at], reads)
    graph.roles += [(share, roles[0]), (whole, roles[1])]
    add_per_unit(graph, (writes,), bias=op.arg("bias"))
    graph.add_options(weight, in_channels=reads, out_channels=writes, groups=groups)
    return *axes[:at], writes, *_spatial_axes(graph, axes[at + 1 :], output_shape(op)[at + 1 :])


def _split_into_groups(graph: AxisGraph, channels: Axis, groups: Axis, each: Axis) -> None:
    """More channels make larger groups, unless each has one channel, as in a depthwise layer."""
    adjustable = (groups, each) if graph.sizes[each] == 1 else (each, groups)
    graph.product(channels, (groups, each), adjustable)


def _spatial_axes(graph: AxisGraph, axes: Axes, sizes: Sequence[int]) -> Axes:
    """The output axes of a sliding window. One that keeps its size may still be resized."""
    graph.mark_mixed(axes)
    result = tuple(
        axis if graph.sizes[axis] == size else graph.untied(size)
        for axis, size in zip(axes, sizes, strict=True)
    )
    if result != axes:
        advice = "First give the bench an example of another size, or change the window"
        graph.pin({*axes} ^ {*result}, f"it slides a window along that axis. {advice}")
    return result


def _of_each_rank(names: str) -> str:
    """The names with 1, 2 and 3 in place of each #."""
    return " ".join(names.replace("#", rank) for rank in "123")


@rule(_of_each_rank("avg_pool#d max_pool#d max_pool#d_with_indices max_unpool#d"))
@rule(_of_each_rank("upsample_nearest#d upsample_nearest_exact#d"))
@rule(
    """upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
    upsample_bilinear2d_aa upsample_bicubic2d_aa"""
)
def _resampling(graph: AxisGraph, op: Op) -> Axes:
    axes, rank = graph[op.operands[0]], _rank(op)
    return *axes[:-rank], *_spatial_axes(graph, axes[-rank:], output_shape(op)[-rank:])


@rule(_of_each_rank("adaptive_avg_pool#d adaptive_max_pool#d"))
def _adaptive_pooling(graph: AxisGraph, op: Op) -> Axes:
    axes, rank = graph[op.operands[0]], _rank(op)
    graph.mark_mixed(axes[-rank:])
    spatial = tuple(map(graph.untied, output_shape(op)[-rank:]))
    graph.pin(spatial, "that size is the size that the row pools to")
    return *axes[:-rank], *spatial


def _rank(op: Op) -> int:
    return int(re.findall(r"(\d)d", op.name)[0])


@rule("grid_sampler grid_sampler_2d")
def _grid_sample(graph: AxisGraph, op: Op) -> Axes:
    axes, grid = (graph[value] for value in op.operands)
    graph.pin([grid[-1]], "that size is the number of coordinates")
    return *axes[:2], *grid[1:-1]


@rule("im2col")
def _unfold(graph: AxisGraph, op: Op) -> Axes:
    *batch, channels, _, _ = graph[op.operands[0]]
    values, places = graph.new(output_shape(op)[-2], channels), graph.untied(output_shape(op)[-1])
    window = graph.untied(graph.sizes[values] // graph.sizes[channels])
    graph.product(values, (channels, window), (channels,))
    return *batch, values, places


@rule("roi_align roi_pool")
def _regions(graph: AxisGraph, op: Op) -> Axes:
    boxes, _, *spatial = map(graph.untied, output_shape(op))
    return boxes, graph[op.operands[0]][1], *spatial


@rule("batch_norm instance_norm group_norm")
def _channel_norm(graph: AxisGraph, op: Op) -> Axes:
    axes, weight = graph[op.args[0]], op.arg("weight")
    mean, variance = op.arg("running_mean"), op.arg("running_var")
    add_per_unit(graph, axes[1:2], gain=weight, bias=op.arg("bias"), mean=mean, variance=variance)
    if op.name == "group_norm":
        groups = graph.untied(op.arg("num_groups"))
        each = graph.new(graph.sizes[axes[1]] // graph.sizes[groups])
        _split_into_groups(graph, axes[1], groups, each)
        graph.mark_mixed([each, *axes[2:]])  # An exported one has its groups' channels there.
        graph.add_options(weight, num_channels=axes[1], num_groups=groups)
    else:
        if op.arg("training", True):  # As where a weight is standardised.
            graph.mark_mixed((axes[0], *axes[2:]))
        graph.add_options(weight or mean, num_features=axes[1])
    return axes


@rule("layer_norm rms_norm")
def _layer_norm(graph: AxisGraph, op: Op) -> Axes:
    axes = graph[op.args[0]]
    last = axes[-len(op.arg("normalized_shape")) :]
    add_per_unit(graph, last, gain=op.arg("weight"), bias=op.arg("bias"))
    graph.mark_mixed(last)
    graph.add_options(op.arg("weight"), normalized_shape=last)
    return axes


@rule("prelu")
def _prelu(graph: AxisGraph, op: Op) -> Axes:
    axes, slopes = graph[op.args[0]], graph[op.args[1]]
    if slopes and graph.sizes[slopes[0]] > 1:
        graph.tie(axes[1], slopes[0])
        graph.add_options(op.args[1], num_parameters=slopes[0])
    return axes


@rule("embedding embedding_bag")
def _embedding(graph: AxisGraph, op: Op) -> list[Axes]:
    rows, features = graph[op.args[0]]
    graph.roles += [(rows, Role.INDEXED), (features, Role.WRITES)]
    graph.add_options(op.args[0], num_embeddings=rows, embedding_dim=features)
    if op.name == "embedding":
        return [(*graph[op.args[1]], features)]
    (bags, _), *bookkeeping = untied_outputs(graph, op)
    return [(bags, features), *bookkeeping]
