"""Finds the nodes that a paper's figure would leave out."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from workbench.analysis.dataflow import Node
from workbench.execution.operations import RESHAPES
from workbench.execution.ops import Op
from workbench.widgets.protocol.graph import GraphNode

# They keep the values too, but are the first thing to look for where a gradient dies.
_STOP_GRADIENTS = ("detach", "data")


def passes_on(node: Node, ops: Sequence[Op]) -> bool:
    """Whether an innermost call only rearranges its input, or returns it as it is."""
    operation = node.call.operation
    if operation and (operation.is_reshape or operation.name in _STOP_GRADIENTS):
        return operation.is_reshape
    if not ops:  # One that returns something else has made it from the shape alone.
        return bool(node.call.input == node.span.output)
    return all(map(keeps_values, ops))


def keeps_values(op: Op) -> bool:
    if "dropout" in op.name:
        return not (op.arg("train", True) and op.arg("p", 1))
    if op.name == "cat":  # As when a cache of keys is still empty.
        return sum(0 not in value.shape for value in op.operands) == 1
    is_view = op.signature.returns_operand and not op.signature.is_mutable
    return is_view or op.name in RESHAPES or op.name == "to_copy"


def reads_floats(ops: Sequence[Op]) -> bool:
    dtypes = (value.meta.dtype for op in ops for value in op.operands)
    return any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes)


@dataclass
class SideComputations:
    """Finds masks, positions, arithmetic on shapes, prepared weights and unused operations.

    Each attribute holds positions of nodes.

    Attributes:
        sources: Parameters and floating-point inputs. What none of them flows into is on the side.
        carriers: The nodes that they flow through, unlike one that reads only a shape.
        constants: ONNX operators that compute from weights alone.
    """

    sources: set[int] = field(default_factory=set)
    carriers: set[int] = field(default_factory=set)
    constants: set[int] = field(default_factory=set)

    def mark(self, nodes: Sequence[GraphNode]) -> None:
        feeders = [[source for source, _ in node["inputs"]] for node in nodes]
        live = set(self.sources)
        for at in sorted(self.carriers):
            if not live.isdisjoint(feeders[at]):
                live.add(at)
        outputs = {at for at, node in enumerate(nodes) if node["type"] == "output"}
        results = [source for at in outputs for source in feeders[at]]
        if not (live.intersection(results) if results else live):
            return  # The model itself computes with integers.
        used: set[int] = set()
        for at, node in reversed(list(enumerate(nodes))):
            # A row stays even if it leads nowhere, since that is worth seeing.
            needs_use = at in self.constants or (node["type"] == "operation" and bool(results))
            if at in used or not needs_use:
                takes_all = at in self.constants or at in outputs
                used.update(each for each in feeders[at] if takes_all or each not in self.constants)
                used.add(at)
        parents = {node["parent"] for node in nodes}
        for at, node in enumerate(nodes):
            is_call = node["type"] in ("row", "operation", "result") and at not in parents
            if is_call and not (at in live and at in used):
                node.setdefault("minor", "side")
