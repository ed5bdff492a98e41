"""From an edit of a row's options, or from a mismatch, to the sizes that it asks of axes."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from workbench.analysis.trace import Trace
from workbench.analysis.trace import trace as take_trace
from workbench.catalog.kind import SPATIAL, Kind, Unreadable
from workbench.catalog.registry import kind_of
from workbench.editing.widths.axes import Axis
from workbench.editing.widths.by_name import tie_counts
from workbench.editing.widths.dependencies import DependencyGraph
from workbench.editing.widths.options import as_sizes, stated_axes, stating, tensors_of
from workbench.editing.widths.unused import tie_unused
from workbench.errors import TableError, describe_row
from workbench.execution.mismatch import size_fix

# These follow a width, but editing one of them means something else.
_NO_WIDTHS = frozenset({*SPATIAL, "groups", "num_groups", "num_parameters"})


def may_be_width(option: str, value: Any) -> bool:
    return option not in _NO_WIDTHS and min(as_sizes(value), default=0) > 0


def ties_of(trace: Trace, example: Any) -> DependencyGraph:
    """The whole graph, with a pass in the other mode too if that may differ."""
    graph, model = DependencyGraph(trace), trace.rows[0][1]
    if graph.has_other_mode():
        graph.add(take_trace(model, example, training=not model.training))
    tie_unused(graph)
    tie_counts(graph)
    return graph


def demands_of(
    graph: DependencyGraph, path: str, options: Mapping[str, Any], option: str
) -> dict[Axis, int]:
    """What one of the user's `options` asks for. Nothing, if it is no width that the pass used."""
    module = graph.modules[path]
    stated, kind = stated_axes(graph, module), kind_of(type(module))
    if option not in stated:
        return _of_tensors(graph, module, kind, option, options[option]) if kind else {}
    demands: dict[Axis, int] = {}
    # Those of the others that hold already are to stay.
    for name in (*(options.keys() & stated.keys()), option):
        wanted, axes = as_sizes(options[name]), stated[name]
        holds = wanted == graph.shape(axes, {})
        if len(wanted) == len(axes) and holds != (name == option):
            demands.update(zip(map(graph.root, axes), wanted, strict=True))
    return demands if any(graph.sizes[axis] != size for axis, size in demands.items()) else {}


def _of_tensors(
    graph: DependencyGraph, module: nn.Module, kind: Kind, option: str, value: Any
) -> dict[Axis, int]:
    """For an option such as `d_model`: how the tensors of a blank module change with it."""
    try:
        options = kind.read_options(module)
        before, after = (tensors_of(kind.blank(o)) for o in (options, options | {option: value}))
    except (Unreadable, TableError):
        return {}
    demands: dict[Axis, int] = {}
    if kind.constant_buffers or before.keys() != after.keys():
        return demands
    for name, tensor in tensors_of(module).items():
        if name in before and id(tensor) in graph.tensors:
            sizes = zip(graph.axes_of(tensor), before[name].shape, after[name].shape, strict=False)
            demands |= {graph.root(a): new for a, old, new in sizes if graph.sizes[a] == old != new}
    return demands


class Fix(NamedTuple):
    """The edit that mends a mismatch."""

    path: str
    option: str
    old: int
    new: int


def mismatch_advice(trace: Trace) -> str:
    """Names the edit that mends a failed pass, if that edit is on another row."""
    fix = find_fix(trace)
    if fix is None or trace.failure is None or fix.path == trace.failure.call.path:
        return ""
    return f"To match them, set {fix.option}={fix.new} on {describe_row(fix.path)}."


def find_fix(trace: Trace) -> Fix | None:
    if trace.failure is None:
        return None
    if fix := size_fix(trace.failure.call):
        return Fix(trace.failure.call.path, fix.option, fix.has, fix.needs)
    return min(_operand_fixes(trace), default=(0, None))[1]


def _operand_fixes(trace: Trace) -> Iterator[tuple[int, Fix]]:
    """Where two branches do not add up: the rows that set their widths, with how many follow."""
    op = trace.failure.op if trace.failure else None
    if op is None or op.name not in ("add", "sub", "mul", "div") or len(op.operands) != 2:
        return
    graph = DependencyGraph(trace)
    pairs = zip(*(reversed(graph[value]) for value in op.operands), strict=False)
    clashes = [pair for pair in pairs if len({graph.sizes[axis] for axis in pair} - {1}) == 2]
    if len(clashes) != 1:
        return
    pinned = {graph.root(axis) for axis, _ in graph.pins}
    for axis, other in (clashes[0], clashes[0][::-1]):
        names = [
            name for name in graph.names if [*map(graph.root, name.axes)] == [graph.root(axis)]
        ]
        for name in names[:1] if graph.root(axis) not in pinned else ():
            for path in stating(graph, name):
                yield len(names), Fix(path, name.option, graph.sizes[axis], graph.sizes[other])
