"""Walks a pass's autograd graph, which shows what a hand-written `forward` computed."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from workbench import _torch
from workbench.execution.observers import Observer, RowCall
from workbench.execution.operations import Operation

Node = Any
NodeTest = Callable[[Node], bool]

# These move values about and leave them as they are. A last B is the start of "Backward".
_DATA_MOVEMENTS = re.compile(
    "(Unsafe)?View|Reshape|(Uns|S)queeze|Transpose|Permute|TB|Clone|Alias|ToCopy|Select|Slice"
    "|Expand|AsStrided|IndexB|Unbind|Split|Stack|Cat"
)


class NodeOwners(Observer):
    """Tells which row and operation made each autograd node, from the numbers of the nodes."""

    def __init__(self) -> None:
        self._numbers: list[int] = [0]
        self._calls: list[RowCall | None] = [None]

    def enter(self, call: RowCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._note(call)

    def leave(self, call: RowCall, output: Any) -> None:
        self._note(call.caller)

    def _note(self, call: RowCall | None) -> None:
        self._numbers.append(_torch.next_node_number())
        self._calls.append(call)

    def row_of(self, node: Node) -> str | None:
        """None for code outside the model. Without a node, it is the row that is running."""
        return call.row if (call := self._call_of(node)) else None

    def operation_of(self, node: Node) -> Operation | None:
        return call.operation if (call := self._call_of(node)) else None

    def _call_of(self, node: Node) -> RowCall | None:
        if node is None:
            return self._calls[-1]
        return self._calls[bisect_right(self._numbers, _torch.node_number(node)) - 1]


def name_of(node: Node) -> str:
    """`log_softmax`, for `LogSoftmaxBackward0`."""
    name = re.sub(r"Backward\d*$", "", node.name().rpartition("::")[2])
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def sources(node: Node) -> list[Node]:
    return [source for source, _ in node.next_functions if source is not None]


def named(*starts: str) -> NodeTest:
    """A test for the nodes whose names start in one of these ways."""
    return lambda node: node is not None and node.name().startswith(starts)


def is_data_movement(node: Node) -> bool:
    """Whether the node only reshapes, copies or selects values."""
    return bool(_DATA_MOVEMENTS.match(node.name()))


def producer_of(node: Node, is_transparent: NodeTest = is_data_movement) -> Node:
    """The node that computed the values which this one passes on."""
    while node is not None and is_transparent(node) and sources(node):
        node = sources(node)[0]
    return node


def walk(start: Node, should_descend: NodeTest = bool) -> Iterator[Node]:
    """The nodes from `start` towards the inputs, the nearest first."""
    pending, seen = [start] if start else [], {start}
    for node in pending:
        yield node
        for source in sources(node) if should_descend(node) else ():
            if source not in seen:
                seen.add(source)
                pending.append(source)


def weights_of(node: Node) -> list[Tensor]:
    """The trainable parameters that are operands of the node."""
    leaves = (getattr(producer_of(source), "variable", None) for source in sources(node))
    return [leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)]


def nodes_after_last_weights(start: Node) -> Iterator[Node]:
    """The nodes from `start` back to the last ones that take parameters."""
    return walk(start, lambda node: not weights_of(node))


class Consumers:
    """The edges of an autograd graph in the direction of the forward pass."""

    def __init__(self, loss: Node) -> None:
        self._direct: dict[Node, list[Node]] = defaultdict(list)
        for node in walk(loss):
            for source in sources(node):
                self._direct[source].append(node)

    def of(self, node: Node, is_transparent: NodeTest = is_data_movement) -> set[Node]:
        """The nodes that compute something from this node's values."""
        found, pending = set(), list(self._direct.get(node, ()))
        for user in pending:
            if is_transparent(user):
                pending += [next_one for next_one in self._direct[user] if next_one not in pending]
            else:
                found.add(user)
        return found
