"""Turns the dataflow of a pass into the graph's nodes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate, takewhile

from torch import nn

from workbench.analysis.dataflow import Dataflow, Edge, Node
from workbench.analysis.trace import Trace
from workbench.catalog.onnx.operator import Operator
from workbench.editing.model_index import ModelIndex
from workbench.execution.observers import Site
from workbench.execution.ops import Op
from workbench.rows.options import format_shape
from workbench.rows.row import ancestors, is_within
from workbench.widgets.graph.labels import is_join, label, last_name
from workbench.widgets.graph.minor import SideComputations, keeps_values, passes_on, reads_floats
from workbench.widgets.graph.node_list import Inputs, NodeList
from workbench.widgets.graph.unreached import add_unreached
from workbench.widgets.protocol.graph import GraphNode

_ROOT = Site("")
# More outputs than this share one node.
_MOST_OUTPUTS = 3


def nodes_of_table(index: ModelIndex, keys: Mapping[str, str]) -> list[GraphNode]:
    """For a model without a pass."""
    found = NodeList(index, keys)
    if index.rows[0].children:
        add_unreached(found, "", -1, [], {})
    else:
        found.add_row("row", -1, _ROOT, [])
    return found.nodes


def nodes_of_pass(trace: Trace, index: ModelIndex, keys: Mapping[str, str]) -> list[GraphNode]:
    """Every call of a pass that has a dataflow. After a failure come the rows that were left."""
    assert trace.dataflow
    return _PassReader(trace, trace.dataflow, NodeList(index, keys)).read()


def flops_by_call(trace: Trace) -> dict[Site, int]:
    before = [0, *accumulate(op.flops for op in trace.ops)]
    return {s.call.site: before[s.ends[0]] - before[s.first_op] for s in trace.spans if s.ends}


class _PassReader:
    """Walks the tree of calls."""

    def __init__(self, trace: Trace, flow: Dataflow, found: NodeList) -> None:
        self._trace, self._flow, self._found, self._nodes = trace, flow, found, found.nodes
        self._children: dict[Site, list[Node]] = defaultdict(list)
        for node in flow.nodes.values():
            if node.call.caller:
                self._children[node.call.caller.site].append(node)
        self._parameters: dict[str, nn.Parameter] = dict(trace.rows[0][1].named_parameters())
        self._problems = found.index.shapes["problem"].dropna().to_dict()
        # By the source of an edge, the position of its node.
        self._positions: dict[Site | int, int] = {}
        # By path, the nodes that end a row's latest call.
        self._reached: dict[str, list[int]] = {}
        # The calls under way when the pass failed, and the nodes that end what is drawn of them.
        self._failed: set[Site] = set()
        self._last: list[int] = []
        self._side = SideComputations()

    def read(self) -> list[GraphNode]:
        call = self._trace.failure.call if self._trace.failure else None
        while call:
            self._failed.add(call.site)
            call = call.caller
        root = self._flow.nodes[_ROOT]
        if _ROOT in self._children:
            self._add_inside(root, -1)
        else:
            self._add_inputs(self._new_inputs(root))
            self._add_innermost(root, -1)
            if self._failed:
                add_unreached(self._found, "", -1, self._last, {})
        if not self._failed:
            self._add_outputs(root)
        self._side.mark(self._nodes)
        for node in self._nodes:
            if node.get("unreached") or "problem" in node:
                node.pop("minor", None)
        return self._nodes

    def _new_inputs(self, node: Node) -> list[int]:
        """The model's inputs that have no node yet, and that this call or one inside it reads."""
        children = self._children.get(node.call.site, ())
        given = (source for source, _ in (*node.inputs, *node.results) if isinstance(source, int))
        numbers = (*given, *(number for child in children for number in self._new_inputs(child)))
        return [number for number in dict.fromkeys(numbers) if number not in self._positions]

    def _add_inputs(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            name, meta = self._flow.inputs[number]
            at = self._found.add("input", -1, _ROOT, [], format_shape(meta.shape))
            self._positions[number], self._nodes[at]["title"] = at, name
            if meta.dtype.is_floating_point or meta.dtype.is_complex:
                self._side.sources.add(at)

    def _add_outputs(self, root: Node) -> None:
        inputs = self._inputs(root.results)
        if root.computes:
            inputs = [(self._positions[_ROOT], _output_of(root))]
        for some in [[each] for each in inputs] if len(inputs) <= _MOST_OUTPUTS else [inputs]:
            self._found.add("output", -1, _ROOT, some)

    def _add_inside(self, node: Node, at: int) -> None:
        """Add a call's children, inside the lists that hold them, and then what it computes."""
        path = node.call.path
        lists: list[tuple[str, int]] = [(path, at)]
        for child in self._children[node.call.site]:
            above = () if child.call.operation else ancestors(child.call.path)
            wanted = [*takewhile(lambda each: each != path and is_within(each, path), above)][::-1]
            while [each for each, _ in lists[1:]] != wanted[: len(lists) - 1]:
                lists.pop()
            # An input comes just before the first of the outermost calls that needs it.
            if at < 0 and (numbers := self._new_inputs(child)):
                del lists[1:]
                self._add_inputs(numbers)
            for each in wanted[len(lists) - 1 :]:
                lists.append((each, self._found.add_row("list", lists[-1][1], Site(each), [])))
                self._reached[each] = []
            self._add_call(child, lists[-1][1])
        if at < 0:
            self._add_inputs(self._new_inputs(node))
        has_failed_itself = node.call.site in self._failed and not self._last
        if node.computes or has_failed_itself:
            # After a failure, the rest of an open list is still to come.
            self._add_result(node, lists[-1][1] if has_failed_itself else at)
        for each, position in reversed(lists) if node.call.site in self._failed else ():
            self._last = add_unreached(self._found, each, position, self._last, self._reached)
            self._reached[each] = self._last

    def _add_call(self, node: Node, parent: int) -> None:
        call = node.call
        if call.site not in self._children:
            self._add_innermost(node, parent)
            return
        at = self._found.add_row("row", parent, call.site, [], _output_of(node))
        self._add_inside(node, at)
        if call.site not in self._failed:
            ends = [source for source, _ in self._inputs(node.results)]
            self._reached[call.path] = [self._positions[call.site]] if node.computes else ends

    def _add_innermost(self, node: Node, parent: int) -> None:
        call, ops, inputs = node.call, self._ops(node), self._inputs(node.inputs)
        is_reshape = node.span.ends is not None and passes_on(node, ops)
        if operation := call.operation:
            weights = [path for path in node.weights if path in self._parameters]
            # A class token or a table of positions is drawn, but a layer's own weight is not.
            if is_reshape or is_join(operation.name):
                inputs += [self._add_parameter(path, call.site, parent) for path in weights]
            at = self._found.add("operation", parent, call.site, inputs, _output_of(node))
            label(self._nodes[at], operation.name)
            has_weights = bool(weights)
        else:
            at = self._found.add_row("row", parent, call.site, inputs, _output_of(node))
            has_weights = self._found.parameters[call.path] > 0
            is_reshape &= not has_weights
            if isinstance(call.module, Operator) and not node.follows_input:
                self._side.constants.add(at)
        if is_reshape:
            self._nodes[at]["minor"] = "reshape"
        if has_weights:
            self._side.sources.add(at)
        if is_reshape or reads_floats(ops):
            self._side.carriers.add(at)
        self._finish(node, at)

    def _add_parameter(self, path: str, site: Site, parent: int) -> tuple[int, str]:
        parameter = self._parameters[path]
        shape = "" if nn.parameter.is_lazy(parameter) else format_shape(parameter.shape)
        at = self._found.add("parameter", parent, site, [], shape)
        self._nodes[at]["title"] = last_name(path)
        self._side.sources.add(at)
        return at, shape

    def _add_result(self, node: Node, parent: int) -> None:
        """A residual kind's sum, say, or the place where a forward's own code raised an error."""
        returned = node.span.ends is not None
        last = self._children[node.call.site][-1]
        inputs = self._inputs(node.results) or [(at, "") for at in self._reached[last.call.path]]
        at = self._found.add("result", parent, node.call.site, inputs, _output_of(node))
        own = (op for op in reversed(self._ops(node)) if op.path == node.call.path)
        computing = [op.name for op in own if not keeps_values(op)]
        label(self._nodes[at], computing[0] if computing and returned else "forward")
        if returned and not computing:
            self._nodes[at]["minor"] = "reshape"
        self._side.carriers.add(at)
        self._finish(node, at)

    def _finish(self, node: Node, at: int) -> None:
        call, failure = node.call, self._trace.failure
        self._positions[call.site], self._reached[call.path] = at, [at]
        if failure and call.site == failure.call.site:
            self._nodes[at]["problem"], self._last = failure.describe(), [at]
        elif not failure and call.path in self._problems:
            self._nodes[at]["problem"] = self._problems[call.path]

    def _inputs(self, edges: Iterable[Edge]) -> Inputs:
        known = (edge for edge in edges if edge.source in self._positions)
        return [(self._positions[source], format_shape(shape)) for source, shape in known]

    def _ops(self, node: Node) -> list[Op]:
        span = node.span
        return self._trace.ops[span.first_op : span.ends[0] if span.ends else span.first_op]


def _output_of(node: Node) -> str:
    return "" if node.span.output is None else format_shape(node.span.output)
