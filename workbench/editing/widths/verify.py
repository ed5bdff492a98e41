"""Compares the trace of an edited model with what the dependency graph predicted.

A trace cannot tell a number in the code from `x.shape[1]`. Only a second run shows which it was.
"""

from typing import NamedTuple

from workbench.analysis.trace import Trace
from workbench.editing.widths.axes import Axis
from workbench.editing.widths.cuts import cut_of, start_of
from workbench.editing.widths.dependencies import DependencyGraph, Sizes
from workbench.editing.widths.rules.layouts import asked_sizes
from workbench.execution.ops import Op
from workbench.rows.options import format_shape


class Divergence(NamedTuple):
    """The first place where a pass differs from the prediction, and `cause` as a message."""

    # How far the trial got: the index of the pass, the operations that agreed, and those that ran.
    progress: tuple[int, int, int]
    path: str
    # The sizes that the forward used instead of the predicted ones, by root.
    found: dict[Axis, int]
    cause: str
    # Where the pass first took another branch, if that was before it failed.
    branch_path: str | None = None
    # If one operation is at fault: the new trace, and that operation as it was and as it is.
    # An index that is out of range fails before it is recorded.
    ops: tuple[Trace, Op, Op | None] | None = None


def first_divergence(
    graph: DependencyGraph, sizes: Sizes, number: int, after: Trace
) -> Divergence | None:
    """Compare `after` with the graph's trace at index `number`. None means that they agree."""
    before = graph.traces[number]
    old, new = _operations(before), _operations(after)
    ran = len(new) - bool(after.failure and after.failure.op)
    agreed, branch_path = ran, None
    for position, (was, now) in enumerate(zip(old, new, strict=False)):
        if was is now:
            continue
        if was.func is not now.func or was.path != now.path or was.outputs is None:
            agreed, branch_path = position, now.path
            break
        found = _unexpected_sizes(graph, sizes, was, now)
        is_uneven = now.outputs is not None and len(now.outputs) != len(was.outputs)
        if position >= before.reliable_ops and now.outputs is not None:
            found, is_uneven = {a: size for a, size in found.items() if a in sizes}, False
        if found or is_uneven:
            cause = f"its {now.name} would give other sizes"
            progress, ops = (number, position, position), (after, was, now)
            return Divergence(progress, now.path, found, cause, ops=ops)
    progress = number, agreed, ran
    if after.failure and not (before.failure and len(new) >= len(old)):
        cause = after.failure.consequence()
        is_at_op = branch_path is None and ran < len(old)
        failed = (after, old[ran], after.failure.op) if is_at_op else None
        return Divergence(progress, after.failure.call.path, {}, cause, branch_path, failed)
    for was_result, result in zip(before.results, after.results, strict=False):
        if before.kind == "fake" and result.shape != graph.shape(graph[was_result], sizes):
            cause = f"it would then return {format_shape(result.shape)}"
            return Divergence(progress, "", {}, cause, branch_path)
    return None


def _unexpected_sizes(graph: DependencyGraph, sizes: Sizes, was: Op, now: Op) -> dict[Axis, int]:
    """The sizes that an operation now has, by root, where others were predicted."""
    assert was.outputs is not None
    asked = asked_sizes(now)
    shapes = [asked] if asked else [value.shape for value in now.outputs or ()]
    found: dict[Axis, int] = {}
    for value, shape in zip(was.outputs, shapes, strict=False):
        axes = graph[value]
        if len(axes) == len(shape):
            for axis, size in zip(axes, shape, strict=True):
                root = graph.root(axis)
                if size not in (-1, sizes.get(root, graph.sizes[root])):
                    found.setdefault(root, size)
        if found:
            break  # A split's later parts only get what is left.
    # A slice of the right size may still start where it used to.
    if not found and start_of(now) == start_of(was) and (cut := cut_of(graph, sizes, was)):
        found = {root: graph.sizes[root] for root in map(graph.root, cut.before) if root in sizes}
    return found


def first_rescaled_row(before: Trace, after: Trace) -> str | None:
    """The first row that now computes with another constant, as in `x / x.shape[-1] ** 0.5`."""
    for was, now in zip(_operations(before), _operations(after), strict=False):
        if was.func is not now.func:
            break
        # A lazy row draws its weights in the pass.
        if was is not now and now.name != "uniform" and _numbers(was) != _numbers(now):
            return now.path
    return None


def same_computation(before: Trace, after: Trace) -> bool:
    """Whether two passes run the same operations, with the same sizes, numbers and flags."""

    def facts(op: Op) -> tuple[object, ...]:
        constants = [a for a in (*op.args, *op.kwargs.values()) if type(a) in (bool, float, str)]
        return op.func, [value.shape for value in op.outputs or ()], constants, _numbers(op)

    old, new = (list(map(facts, _operations(trace))) for trace in (before, after))
    return not after.failure and old == new


def _numbers(op: Op) -> list[float]:
    """The operation's scalar arguments that enter its arithmetic, unlike sizes and dimensions."""
    types = (int, float) if op.name in ("mul", "div", "add", "sub", "pow") else (float,)
    return [arg for arg in (*op.args, *op.kwargs.values()) if type(arg) in types]


def _operations(trace: Trace) -> list[Op]:
    """The trace's operations without `contiguous`, which comes and goes with the strides."""
    return [op for op in trace.ops if op.name != "contiguous"]
