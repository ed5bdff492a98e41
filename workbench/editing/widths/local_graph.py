"""A shortcut for large models: a graph of only the few operations that one width reaches."""

from collections.abc import Callable, Collection

from workbench.analysis.trace import Trace
from workbench.catalog.registry import kind_of
from workbench.conventions import NO_OBJECT_HEADS
from workbench.editing.widths.axes import Axis
from workbench.editing.widths.by_name import counting_axes, counting_weights
from workbench.editing.widths.dependencies import DependencyGraph
from workbench.editing.widths.rules.registry import add_operation
from workbench.execution.ops import Value

# Gives the axes that an edit asks to resize, as far as a graph shows them.
Request = Callable[[DependencyGraph], Collection[Axis]]
# Each round looks at all operations. For a width that needs more, the whole graph is quicker.
_MAX_ROUNDS = 20


def local_graph(trace: Trace, path: str, requested: Request) -> DependencyGraph | None:
    """The part of the graph around the `requested` axes, or None if the whole graph is needed.

    It starts with the operations of the row at `path`, and adds each operation that uses a
    requested axis. It gives up at anything but plain ties, such as a reshape or a concatenation.
    """
    kinds = filter(None, map(kind_of, {type(module) for _, module in trace.rows}))
    if trace.kind != "fake" or trace.failure or any(kind.implied for kind in kinds):
        return None
    graph = DependencyGraph(trace, is_partial=True)
    if graph.has_other_mode() or any(tensor.ndim for tensor in graph.unused()):
        return None
    for op in trace.ops:
        if not graph.activations.isdisjoint(op.operands):
            graph.activations.update(op.outputs or ())
    if not _add_reached(graph, trace, path, requested):
        return None
    counts = {a for group in counting_weights(trace.rows) for a in counting_axes(graph, group)}
    if path.rpartition(".")[2] in NO_OBJECT_HEADS or not counts.isdisjoint(requested(graph)):
        return None  # Only the whole graph has the ties from `by_name.py`.
    graph.pin_external_tensors(trace)
    return graph


def _add_reached(graph: DependencyGraph, trace: Trace, path: str, requested: Request) -> bool:
    """Add the operations that the requested axes reach. Returns whether plain ties sufficed."""
    # A weight may have another Value in each operation that was copied from an earlier pass.
    weights = [value for op in trace.ops for value in op.operands if value.source is not None]
    waiting = {number: op.operands + (op.outputs or []) for number, op in enumerate(trace.ops)}
    pending, values = [n for n, op in enumerate(trace.ops) if op.path == path], list[Value]()
    for _ in range(_MAX_ROUNDS if pending else 0):
        for number in pending:
            if graph.activations.isdisjoint(trace.ops[number].operands):
                return False  # The role of a computed weight shows only in the order of the pass.
            add_operation(graph, trace.ops[number])
            values += waiting.pop(number)
        roots = set(requested(graph))
        related = (graph.root(axis) for r in graph.relations for axis in (r.whole, *r.parts))
        # An axis of size 1 may have been taken for one that only broadcasts.
        if not roots or not roots.isdisjoint(related) or any(graph.sizes[a] == 1 for a in roots):
            return False
        reached = {value for value in values if not roots.isdisjoint(map(graph.root, graph[value]))}
        values = [value for value in values if value not in reached]
        if sources := {id(value.source) for value in reached if value.source is not None}:
            reached.update([value for value in weights if id(value.source) in sources])
        pending = [n for n, uses in waiting.items() if not reached.isdisjoint(uses)]
        if not pending:
            return True
    return False
