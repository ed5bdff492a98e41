"""The registry of rules, and the helpers that rules are written with."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, TypeVar

import torch

from workbench.editing.widths.axes import Axes, Axis, AxisGraph
from workbench.execution.ops import Op

# A rule returns the axes that all outputs have, or a list with those of each output. It returns
# None for a use of the operation that it cannot handle.
Rule = Callable[[AxisGraph, Op], Axes | list[Axes] | None]
SomeRule = TypeVar("SomeRule", bound=Rule)

# The names of the rules for operations that torch tags as pointwise, and that take no tensors.
POINTWISE, CONSTANT = "<pointwise>", "<constant>"
_RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[SomeRule], SomeRule]:
    """Register a function as the rule for the aten operations in `names`, split at whitespace."""

    def add(function: SomeRule) -> SomeRule:
        _RULES.update(dict.fromkeys(names.split(), function))
        return function

    return add


def add_operation(graph: AxisGraph, op: Op) -> None:
    """Apply an operation's rule. If it has none that fits, all its axes are pinned."""
    if not op.outputs:
        return
    graph.path = op.path
    if not graph.activations.isdisjoint(op.operands):
        graph.activations.update(op.outputs)
    roles = len(graph.roles)
    try:
        found = (_rule_for(op.func, op.name) if op.operands else _RULES[CONSTANT])(graph, op)
    except (ArithmeticError, LookupError, TypeError, ValueError):
        found = None  # An overload that the rule does not expect, or an empty tensor.
    if op.is_backward:  # In a backward pass, weights read and write the other way round.
        del graph.roles[roles:]
    shapes = [value.shape for value in op.outputs]
    found = [found] * len(shapes) if isinstance(found, tuple) else found
    if found is None or [tuple(graph.sizes[a] for a in axes) for axes in found] != shapes:
        found = untied_outputs(graph, op)
        for axes in (*found, *(graph[value] for value in op.operands)):
            graph.pin(axes, f"widths cannot be followed through its {op.name}")
    for value, axes in zip(op.outputs, found, strict=True):
        graph[value] = axes


@cache
def _rule_for(func: Any, name: str) -> Rule:
    is_pointwise = torch.Tag.pointwise in getattr(func, "tags", ())
    return _RULES.get(name, _RULES[POINTWISE] if is_pointwise else lambda graph, op: None)


def output_shape(op: Op) -> tuple[int, ...]:
    """The shape of the operation's first output."""
    assert op.outputs
    return op.outputs[0].shape


def untied_outputs(graph: AxisGraph, op: Op) -> list[Axes]:
    """For each output, new axes that are tied to nothing."""
    return [tuple(map(graph.untied, value.shape)) for value in op.outputs or ()]


def replace_at(axes: Axes, at: int, *instead: Axis) -> Axes:
    """The axes with the one at position `at` replaced by any number of others."""
    return (*axes[:at], *instead, *axes[at + 1 :])


def axes_and_dim(graph: AxisGraph, op: Op) -> tuple[Axes, int]:
    """The axes of the first operand, and the `dim` argument as a non-negative position."""
    axes = graph[op.operands[0]]
    return axes, op.arg("dim") % max(len(axes), 1)


def broadcast(graph: AxisGraph, sizes: Sequence[int], operands: Sequence[Axes]) -> Axes:
    """The axes of an output of these sizes, tied to the operands' axes that broadcast to them."""
    return tuple(
        graph.broadcast_axis(size, [axes[back] for axes in operands if len(axes) >= -back])
        for back, size in enumerate(sizes, -len(sizes))
    )


def positions(dims: int | Iterable[int] | None, rank: int) -> list[int]:
    """A `dim` argument as non-negative positions. None or an empty list means all of them."""
    dims = [dims] if isinstance(dims, int) else list(dims or range(rank))
    return [dim % rank for dim in dims] if rank else []
