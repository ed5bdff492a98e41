"""Rules for losses and distances, which some forwards compute themselves."""

import torch

from workbench.editing.widths.axes import ONE, Axes, AxisGraph
from workbench.editing.widths.rules.registry import (
    broadcast,
    output_shape,
    replace_at,
    rule,
)
from workbench.execution.ops import Op


@rule("cross_entropy_loss nll_loss nll_loss_nd nll_loss2d")
def _classification(graph: AxisGraph, op: Op) -> Axes:
    scores, target = (graph[value] for value in op.args[:2])
    at = min(1, len(scores) - 1)
    graph.tie_last(scores if len(target) == len(scores) else replace_at(scores, at), target)
    if weight := op.arg("weight"):
        graph.tie(scores[at], graph[weight][0])
    graph.mark_mixed([scores[at]])
    graph.ordered.append(scores[at])
    return replace_at(scores, at) if output_shape(op) else ()


@rule(
    """mse_loss l1_loss smooth_l1_loss huber_loss kl_div poisson_nll_loss binary_cross_entropy
    binary_cross_entropy_with_logits cosine_similarity pairwise_distance triplet_margin_loss"""
)
def _comparison(graph: AxisGraph, op: Op) -> Axes:
    """Tensors that are compared unit by unit, and then perhaps summed along one axis or all."""
    operands = [graph[value] for value in op.operands]
    sizes = torch.broadcast_shapes(*(value.shape for value in op.operands))
    axes = broadcast(graph, sizes, operands)
    if (shape := output_shape(op)) == sizes:
        return axes
    at = op.arg("dim", -1) % len(axes)
    graph.mark_mixed(axes[at : at + 1] if shape else axes)
    return replace_at(axes, at, *[ONE] * (len(shape) == len(axes))) if shape else ()


@rule("cdist")
def _distances(graph: AxisGraph, op: Op) -> Axes:
    one, other = (graph[value] for value in op.operands)
    graph.tie(one[-1], other[-1])
    graph.mark_mixed([one[-1]])
    return *broadcast(graph, output_shape(op)[:-2], [one[:-2], other[:-2]]), one[-2], other[-2]
