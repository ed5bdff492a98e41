"""Which call feeds which, worked out from the operations that a trace records."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.analysis.spans import CallSpan, SpanRecorder
from workbench.execution.fake import FakeTensor, TensorMeta, aten
from workbench.execution.observers import Execution, Observer, RowCall, Site
from workbench.execution.operations import Operation, OperationNames
from workbench.execution.ops import Op, Value
from workbench.execution.reachable import Reachable
from workbench.model.nested import tensors_in
from workbench.rows.row import ancestors, parent_path

# Their schemas allow a view, but a forward that writes to their result counts on a copy.
_COPIES = ("to", "contiguous")


class Edge(NamedTuple):
    """A tensor, with the innermost call that made it, or its number among the model's inputs."""

    source: Site | int
    shape: tuple[int, ...]


@dataclass(eq=False)
class Node:
    """One call of a row or of an operation."""

    span: CallSpan
    # Where its arguments come from. Parameters, buffers and other constants have no edge.
    inputs: tuple[Edge, ...]
    # For a call with others inside it, what its output is, or is computed from.
    results: tuple[Edge, ...] = ()
    # Whether edges start here. They do at every innermost call, and at a container that computes
    # its output itself, as a residual kind adds up its `results`.
    computes: bool = False
    # The paths of the parameters and buffers that it reads itself.
    weights: dict[str, None] = field(default_factory=dict)
    # Whether its values depend on the model's inputs. Positions and masks often do not.
    follows_input: bool = False

    @property
    def call(self) -> RowCall:
        return self.span.call


@dataclass
class Dataflow:
    """The calls of one pass, in the order in which they began. The root's is the first."""

    names: OperationNames
    # By number, the model's inputs, each with the name of the argument that it is or is in.
    inputs: list[tuple[str, TensorMeta]] = field(default_factory=list)
    nodes: dict[Site, Node] = field(default_factory=dict)
    # Those that ran in this pass, by path.
    operations: dict[str, Operation] = field(default_factory=dict)

    def feeders(self) -> dict[str, tuple[str, ...]]:
        """By path, the paths that feed any of its calls. The root's stands for the inputs."""
        found: dict[str, dict[str, None]] = defaultdict(dict)
        for site, node in self.nodes.items():
            for source, _ in node.inputs if site.path else ():
                found[site.path]["" if isinstance(source, int) else source.path] = None
        return {site.path: tuple(found[site.path]) for site in self.nodes}

    def parent_of(self, path: str) -> str:
        """An operation's owner, or a row's parent."""
        return self.operations[path].owner if path in self.operations else parent_path(path)

    def in_order(self, rows: Sequence[str]) -> list[str]:
        """A table's paths and the operations as one tree, with siblings in the order they ran."""
        return in_order(rows, (site.path for site in self.nodes), self.operations)


def in_order(
    rows: Sequence[str], calls: Iterable[str], operations: Mapping[str, Operation]
) -> list[str]:
    """`Dataflow.in_order`, for any pass whose `calls` are known by their paths."""

    def parent_of(path: str) -> str:
        return operations[path].owner if path in operations else parent_path(path)

    starts: dict[str, int] = {}
    for at, path in enumerate(calls):
        if path not in starts:  # A list of layers starts with the first of them to run.
            for above in (path, parent := parent_of(path), *ancestors(parent)):
                starts.setdefault(above, at)
    children: dict[str, list[str]] = defaultdict(list)
    for path in (*rows[1:], *operations):
        siblings = children[parent_of(path)]
        # A row that never ran stays after the one before it in the table.
        starts.setdefault(path, starts[siblings[-1]] if siblings else 0)
        siblings.append(path)
    found, pending = [], [""]
    while pending:
        found.append(path := pending.pop())
        pending += sorted(children[path], key=starts.__getitem__)[::-1]
    return found


@dataclass(eq=False)
class _Origin:
    """The edges that lead to a tensor's values."""

    edges: tuple[Edge, ...]
    # While no call has claimed the values: the position of the operation that computed them.
    computed_at: int = -1


class DataflowRecorder(Observer):
    """Builds a `Dataflow`. In the list of observers it comes after `spans`, which it builds on."""

    def __init__(self, spans: SpanRecorder, names: OperationNames) -> None:
        self.found, self._spans = Dataflow(names), spans
        self._origins: dict[Value, _Origin] = {}
        # A write in place gives a tensor a new value. By each later one, its first.
        self._firsts: dict[Value, Value] = {}
        self._bases: dict[Value, Value] = {}
        # The calls under way, with the values of their arguments by the tensors' ids.
        self._open: list[tuple[Node, dict[int, Value]]] = []
        self._weights: dict[Value, str] = {}
        self._followed = 0

    def around_forward(self, execution: Execution) -> AbstractContextManager[Any]:
        self._follow_operations()
        model, given = execution.model, (execution.args, execution.kwargs)
        for path, tensor in (*model.named_parameters(), *model.named_buffers()):
            self._weights[self._value(tensor)] = path
        # A batch may be an object, as PyG's is.
        inputs = {id(t): t for t in (*tensors_in(given), *Reachable((), given).tensors)}
        names = {id(t): name for name, each in execution.kwargs.items() for t in tensors_in(each)}
        for number, tensor in enumerate(inputs.values()):
            value = self._value(tensor)
            unnamed = f"input {number}" if len(inputs) > 1 else "input"
            self.found.inputs.append((names.get(id(tensor), unnamed), value.meta))
            self._origins[value] = _Origin((Edge(number, value.shape),))
        return nullcontext()

    def enter(self, call: RowCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._follow_operations()
        while self._open and self._open[-1][0].call is not call.caller:
            self._open.pop()  # It ended in an error that the model caught.
        given = {id(tensor): self._value(tensor) for tensor in tensors_in((args, kwargs))}
        node = Node(self._spans.found[-1], self._edges(given.values()))
        self.found.nodes[call.site] = node
        self._open.append((node, given))
        if call.operation:
            self.found.operations[call.path] = call.operation

    def leave(self, call: RowCall, output: Any) -> Any:
        self._follow_operations()
        node, given = self._open.pop()
        while node.call is not call:
            node, given = self._open.pop()
        tensors = tensors_in(output)
        is_innermost = self._spans.found[-1] is node.span
        if not is_innermost:
            node.results = self._edges(map(self._value, tensors))
        node.follows_input = any(map(self._follows_input, node.results or node.inputs))
        node.computes = is_innermost
        for tensor in tensors:
            value = given.get(id(tensor)) or self._value(tensor)
            origin, made = self._origins.get(value), (Edge(call.site, value.shape),)
            if origin and origin.computed_at >= node.span.first_op:
                origin.edges, origin.computed_at, node.computes = made, -1, True
            elif is_innermost and (origin or value.source is None or id(tensor) not in given):
                if tensor is output and origin and _can_alias(tensor):
                    output = tensor = self._alias(tensor, value)
                self._origins[self._value(tensor)] = _Origin(made)
        return output

    def _alias(self, tensor: Tensor, before: Value) -> Tensor:
        """A call that passes a tensor on must not seem to feed that tensor's other readers."""
        self._spans.recorder.bind(tensor, before)
        alias: Tensor = aten.alias(tensor)
        self._follow_operations()
        return alias

    def _value(self, tensor: Tensor) -> Value:
        value = self._spans.recorder.value(tensor)
        return self._firsts.get(value, value)

    def _edges(self, values: Iterable[Value]) -> tuple[Edge, ...]:
        origins = filter(None, map(self._origins.get, values))
        return tuple(dict.fromkeys(edge for origin in origins for edge in origin.edges))

    def _follows_input(self, edge: Edge) -> bool:
        return isinstance(edge.source, int) or self.found.nodes[edge.source].follows_input

    def _follow_operations(self) -> None:
        """Carry the edges through the operations that have run since the last call of this."""
        ops = self._spans.recorder.ops
        for at in range(self._followed, len(ops)):
            self._follow(ops[at], at)
        self._followed = len(ops)

    def _follow(self, op: Op, at: int) -> None:
        operands = [self._firsts.get(value, value) for value in op.operands]
        for path in filter(None, map(self._weights.get, operands)) if self._open else ():
            self._open[-1][0].weights[path] = None
        edges = self._edges(operands)
        if operands and op.signature.is_mutable and op.signature.returns_operand:
            target = op.kwargs.get("out")
            written = self._firsts.get(target, target) if type(target) is Value else operands[0]
            self._firsts.update(dict.fromkeys((op.outputs or ())[:1], written))
            self._origins[written] = origin = _Origin(edges, at)
            while written in self._bases:  # A write to a view is one to its base.
                self._origins[written := self._bases[written]] = origin
            return
        for value in op.outputs or ():
            if value not in op.operands:
                self._origins[value] = _Origin(edges, at)
                if op.signature.returns_operand and operands and op.name not in _COPIES:
                    self._bases[value] = operands[0]


def _can_alias(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return type(tensor) in (Tensor, FakeTensor) and is_dense and not tensor.requires_grad
