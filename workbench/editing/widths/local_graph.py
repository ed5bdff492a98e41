"""A shortcut for large models: a graph of only the few operations that one width reaches."""

from collections import defaultdict
from collections.abc import Callable, Collection

from workbench.analysis.trace import Trace
from workbench.catalog.registry import kind_of
from workbench.conventions import NO_OBJECT_HEADS
from workbench.editing.widths.axes import Axis
from workbench.editing.widths.by_name import counting_weights
from workbench.editing.widths.dependencies import DependencyGraph
from workbench.editing.widths.rules.registry import add_operation
from workbench.execution.ops import Value


def local_graph(
    trace: Trace, path: str, requested: Callable[[DependencyGraph], Collection[Axis]]
) -> DependencyGraph | None:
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
    users: dict[object, list[int]] = defaultdict(list)
    for number, op in enumerate(trace.ops):
        if not graph.activations.isdisjoint(op.operands):
            graph.activations.update(op.outputs or ())
        for value in (*op.operands, *(op.outputs or ())):
            users[_key(value)].append(number)

    added: set[int] = set()
    values: list[Value] = []
    pending = {number for number, op in enumerate(trace.ops) if op.path == path}
    while pending:
        for op in (trace.ops[number] for number in sorted(pending)):
            if graph.activations.isdisjoint(op.operands):
                return None  # The role of a computed weight shows only in the order of the pass.
            add_operation(graph, op)
            values += op.operands + op.outputs if op.outputs else ()
        added |= pending
        roots = set(requested(graph))
        related = (graph.root(axis) for r in graph.relations for axis in (r.whole, *r.parts))
        # An axis of size 1 may have been taken for one that only broadcasts.
        if not roots or not roots.isdisjoint(related) or any(graph.sizes[a] == 1 for a in roots):
            return None
        reached = (value for value in values if not roots.isdisjoint(map(graph.root, graph[value])))
        pending = {number for value in reached for number in users[_key(value)]} - added
    counting = [weight for group in counting_weights(trace.rows) for weight in group]
    counts = {graph.root(axis) for weight in counting for axis in graph.axes_of(weight)[:1]}
    if path.rpartition(".")[2] in NO_OBJECT_HEADS or not counts.isdisjoint(requested(graph)):
        return None  # Only the whole graph has the ties from `by_name.py`.
    graph.pin_external_tensors(trace)
    return graph if added else None


def _key(value: Value) -> object:
    """Identifies a value. A weight goes by its tensor, since cached operations have own Values."""
    return value if value.source is None else id(value.source)
