"""The register of rules: how each operation ties the axes of its operands and its outputs."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import torch

from workbench.editing.widths.axes import ONE, Axes, Axis, Graph, Role
from workbench.execution.ops import Op

# Gives the axes of each output, or None where the operation is used in a way that it cannot follow.
Rule = Callable[[Graph, Op], Sequence[Axes] | None]

_RECTIFIERS = ("relu", "relu6", "leaky_relu", "gelu", "silu", "mish", "hardswish")
_RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    def add(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), function))
        return function

    return add


def add_operation(graph: Graph, op: Op) -> None:
    if not op.outputs:
        return
    graph.path = op.path
    if not graph.activations.isdisjoint(op.operands):
        graph.activations.update(op.outputs)
    roles = len(graph.roles)
    try:
        found = _rule_for(op.func, op.name)(graph, op) if op.operands else _constant(graph, op)
    except (ArithmeticError, LookupError, TypeError, ValueError):
        found = None  # A rare overload, or no elements.
    if op.is_backward:  # There a weight reads the units that it wrote on the way forwards.
        del graph.roles[roles:]
    shapes = [value.shape for value in op.outputs]
    if found is None or [tuple(graph.sizes[a] for a in axes) for axes in found] != shapes:
        found = [tuple(map(graph.free, shape)) for shape in shapes]
        for axes in (*found, *(graph[value] for value in op.operands)):
            graph.pin(axes, f"widths cannot be followed through its {op.name}")
    for value, axes in zip(op.outputs, found, strict=True):
        graph[value] = axes


@cache
def _rule_for(func: Any, name: str) -> Rule:
    is_pointwise = torch.Tag.pointwise in getattr(func, "tags", ())
    return _RULES.get(name, pointwise if is_pointwise else lambda graph, op: None)


def shape(op: Op) -> tuple[int, ...]:
    """That of the first output."""
    assert op.outputs
    return op.outputs[0].shape


def put(axes: Axes, at: int, *instead: Axis) -> Axes:
    return (*axes[:at], *instead, *axes[at + 1 :])


def operand(graph: Graph, op: Op) -> tuple[Axes, int]:
    """The first operand's axes, and the position that `dim` names."""
    axes = graph[op.operands[0]]
    return axes, op.arg("dim") % max(len(axes), 1)


def broadcast(graph: Graph, sizes: Sequence[int], operands: Sequence[Axes]) -> Axes:
    return tuple(
        graph.joined(size, [axes[back] for axes in operands if len(axes) >= -back])
        for back, size in enumerate(sizes, -len(sizes))
    )


def positions(dims: int | Iterable[int] | None, rank: int) -> list[int]:
    """A `dim` argument as positions. None or an empty list means all."""
    dims = [dims] if isinstance(dims, int) else list(dims or range(rank))
    return [dim % rank for dim in dims] if rank else []


# Torch tags most pointwise operations as such, but not these.
@rule(
    """add sub mul div rsub pow and or xor iand ior ixor not_equal greater less multiply divide
    subtract true_divide floor_divide masked_fill copy complex polar isclose isin
    hardswish hardsigmoid hardtanh relu6 elu selu celu gelu silu mish
    leaky_relu softplus softshrink hardshrink log_sigmoid threshold clip negative square absolute
    special_expit special_erf arctan2 arctan arccos arcsin isfinite real imag conj weight_norm"""
)
def pointwise(graph: Graph, op: Op) -> list[Axes] | None:
    assert op.outputs
    if len(op.operands) == 1:
        value, number = op.operands[0], op.arg("other")
        if op.name in _RECTIFIERS or (op.name == "hardtanh" and op.arg("min_val") == 0):
            graph.rectified += graph[value]
        if op.name == "add" and value not in graph.activations and isinstance(number, int | float):
            graph.offsets |= dict.fromkeys(graph[value], number)
        return [graph[value]] * len(op.outputs)
    if (
        op.name == "mul"
        and len(weights := [v for v in op.operands if v not in graph.activations]) == 1
    ):
        graph.roles += [(axis, Role.SCALE) for axis in graph[weights[0]]]
    axes = broadcast(graph, shape(op), [graph[value] for value in op.operands])
    if op.name in ("add", "sub") and graph.activations.issuperset(op.operands):
        graph.streams += axes
    return [axes] * len(op.outputs)


@rule(
    """to to_copy type_as contiguous clone detach alias resolve_conj resolve_neg fill zero
    dropout native_dropout feature_dropout alpha_dropout feature_alpha_dropout rrelu bernoulli
    normal uniform exponential zeros_like ones_like empty_like full_like rand_like randn_like
    randint_like tril triu fake_quantize_per_tensor_affine lift_fresh_copy"""
)
def _like_the_first(graph: Graph, op: Op) -> list[Axes]:
    assert op.outputs
    return [graph[op.operands[0]]] * len(op.outputs)


@rule("new_zeros new_ones new_empty new_full")
def _constant(graph: Graph, op: Op) -> list[Axes]:
    assert op.outputs
    found = [tuple(map(graph.free, value.shape)) for value in op.outputs]
    if op.name in ("arange", "linspace", "logspace"):
        graph.ordered += found[0]
    return found


@rule("softmax safe_softmax log_softmax cumsum cumprod logcumsumexp sort argsort roll flip")
def _along(graph: Graph, op: Op) -> list[Axes]:
    assert op.outputs
    axes = graph[op.operands[0]]
    graph.blend(axes[at] for at in positions(op.arg("dim", op.arg("dims")), len(axes)))
    return [axes] * len(op.outputs)


@rule(
    """sum mean prod var std var_mean std_mean amax amin max min argmax argmin median any all norm
    linalg_norm linalg_vector_norm frobenius_norm logsumexp nansum nanmean count_nonzero aminmax
    is_all_true is_any_true"""
)
def _reduction(graph: Graph, op: Op) -> Sequence[Axes] | None:
    assert op.outputs
    if len(op.operands) > 1:  # `max` of two tensors.
        return pointwise(graph, op)
    axes = graph[op.operands[0]]
    reduced = positions(op.arg("dim"), len(axes))
    if op.outputs[0].meta.dtype != torch.bool:  # A check of the values is no part of the output.
        graph.blend(axes[at] for at in reduced)
    kept = len(shape(op)) == len(axes)
    result = tuple(
        ONE if at in reduced else a for at, a in enumerate(axes) if kept or at not in reduced
    )
    return [result] * len(op.outputs)


@rule("one_hot")
def _one_hot(graph: Graph, op: Op) -> list[Axes]:
    classes = graph.new(shape(op)[-1])
    graph.pin([classes], "that size is the number of classes")
    return [(*graph[op.operands[0]], classes)]
