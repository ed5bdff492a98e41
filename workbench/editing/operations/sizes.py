"""Finds and changes the sizes that a `forward` writes out, as in `x.view(-1, 400)`."""

import ast
import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from workbench.analysis.trace import Trace, trace_pass
from workbench.editing.operations.locate import Location
from workbench.editing.operations.targets import Targets
from workbench.errors import TableError, describe_row
from workbench.execution.operations import Operation, OperationNames
from workbench.execution.ops import Op
from workbench.model.forward.classes import SetEditedClass, class_with, edits_of
from workbench.model.forward.edits import SIZE, ForwardEdit
from workbench.model.forward.source import FunctionSource
from workbench.model.writes import perform

_ARITHMETIC: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
}
# These come and go between two passes of the same code.
_INCIDENTAL = ("alias", "contiguous")


class WrittenSize(NamedTuple):
    """An argument of an operation, an item of a list that is one, or a bound of a slice."""

    # The row whose forward it is in.
    path: str
    module: nn.Module
    location: Location
    # The operation's own code.
    expression: str
    # None unless it is the same number in every pass.
    value: int | None

    def factors(self) -> Iterator["WrittenSize"]:
        """The constant factors in a product such as `16 * height * width`."""
        node = self.location.node
        if self.value is None and isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
            for side in (node.left, node.right):
                part = self.at(side)
                yield from part.factors() if part.value is None else [part]

    def occurrences(self) -> list["WrittenSize"]:
        """Each place in the function that computes the same, as `width // heads` may be in many."""
        node, source = self.location.node, self.location.source
        if (value := _assigned(node, source) if isinstance(node, ast.Name) else node) is None:
            return [self]
        alike = (each for each in source.nodes if ast.unparse(each) == ast.unparse(value))
        return [self.at(each) for each in alike if isinstance(each, ast.expr)]

    def describe(self, new: int) -> str:
        return f"{self.location.code} to {new} in `{self.expression}` of {describe_row(self.path)}"

    def at(self, node: ast.expr) -> "WrittenSize":
        value = _constant(node, self.location.source)
        return self._replace(location=self.location._replace(node=node), value=value)


def written_sizes(trace: Trace, op: Op | None) -> list[WrittenSize]:
    """The sizes in the expression that ran one of a trace's operations, in the source's order.

    Without `op`, it is the expression at which the pass failed. The model must be as it was
    traced, since this traces it again. There are none if the expression cannot be edited.
    """
    again = trace_pass(
        trace.rows, trace.example, trace.kind, training=trace.training, operations=OperationNames()
    )
    failed = again.failure.call.operation if again.failure else None
    if (operation := _same_operation(trace, op, again) if op else failed) is None:
        return []
    module = dict(trace.rows)[operation.owner]
    try:
        location = Targets(again).locator(module).locate(operation.lines)
    except TableError:
        return []
    whole = WrittenSize(operation.owner, module, location, location.code, None)
    match location.node:
        case ast.Call(args=args, keywords=keywords):
            given = [*args, *(each.value for each in keywords if each.arg not in ("dim", "axis"))]
        case ast.Subscript(slice=index):
            given = [index]
        case _:
            given = []
    return [whole.at(node) for each in given for node in _items(each, location.source)]


def _same_operation(trace: Trace, op: Op, again: Trace) -> Operation | None:
    """The operation of a second trace that runs one of the first's aten operations."""
    old = (each for each in trace.ops if each.name not in _INCIDENTAL)
    new = (at for at, each in enumerate(again.ops) if each.name not in _INCIDENTAL)
    at = next((at for each, at in zip(old, new, strict=False) if each is op), -2)
    for span in again.spans:
        # A call without tensors, such as `torch.zeros`, is known to be one only once it has run.
        first = span.first_op - (span.call.input is None)
        if span.call.operation and first <= at < (span.ends or [at + 1])[0]:
            return span.call.operation
    return None


def write_sizes(sizes: Mapping[WrittenSize, int]) -> None:
    """Put numbers in the place of sizes, by writes that the caller's journal collects.

    Raises:
        TableError: The module cannot have that edit.
    """
    for size, number in sizes.items():
        place = size.location.place
        edits = [edit for edit in edits_of(size.module) if edit.place != place]
        if number != _constant(size.location.original, size.location.source):
            edits.append(ForwardEdit(place, SIZE, size=number))
        perform([SetEditedClass(size.module, class_with(size.module, tuple(edits)))])


def _items(node: ast.expr, source: FunctionSource) -> Iterator[ast.expr]:
    """The parts of `(n, 32)`, `*shape`, `[8] * 3`, `x.shape[:1] + (32,)` or `8:16`."""
    parts: list[ast.expr | None]
    match _assigned(node, source) if isinstance(node, ast.Name) else node:
        case ast.Tuple(elts=items) | ast.List(elts=items):
            parts = [*items]
        case ast.Slice(lower=lower, upper=upper):
            parts = [lower, upper]
        case ast.Starred(value=value):
            parts = [value]
        case ast.BinOp(left=left, right=right) if {type(left), type(right)} & {ast.Tuple, ast.List}:
            parts = [side for side in (left, right) if isinstance(side, ast.Tuple | ast.List)]
        case _:
            yield node
            return
    for part in filter(None, parts):
        yield from _items(part, source)


def _assigned(name: ast.Name, source: FunctionSource) -> ast.expr | None:
    """The value of a local variable that is only ever given that one."""
    nodes = list(ast.walk(source.tree))
    uses = (node for node in nodes if getattr(node, "id", getattr(node, "arg", None)) == name.id)
    stores = [n for n in uses if isinstance(n, ast.arg) or type(getattr(n, "ctx", 0)) is ast.Store]
    for node in nodes if len(stores) == 1 else ():
        match node:
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
                if stores[0] in targets and len(targets) == len(values):
                    return values[targets.index(stores[0])]
            case ast.Assign(targets=targets, value=value) if stores[0] in targets:
                return value
    return None


def _constant(node: ast.AST | None, source: FunctionSource) -> int | None:
    """The integer that an expression of literals and of named constants stands for."""
    value: Any = None
    match node:
        case ast.Constant(value=value):
            pass
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            value = (inner := _constant(operand, source)) and -inner
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _ARITHMETIC:
            sides = _constant(left, source), _constant(right, source)
            value = _ARITHMETIC[type(sign)](*sides) if all(sides) else None
        case ast.Name(id=name):
            function, code = source.function, source.function.__code__
            if name in code.co_freevars and function.__closure__:
                value = function.__closure__[code.co_freevars.index(name)].cell_contents
            elif name in (*code.co_varnames, *code.co_cellvars):
                value = _constant(_assigned(node, source), source)
            else:
                value = function.__globals__.get(name)
    return value if type(value) is int else None
