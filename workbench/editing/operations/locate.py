"""Finds the place of an edit, given the lines that were running."""

import ast
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType
from typing import NamedTuple

from torch import nn

from workbench.errors import ErrorCode, TableError
from workbench.execution.operations import Operation
from workbench.execution.source_lines import SourceLine
from workbench.model.dynamic_classes import static_class
from workbench.model.forward.classes import edits_of
from workbench.model.forward.edits import Step
from workbench.model.forward.functions import Function, function_in, method_named, methods_of
from workbench.model.forward.methods import EditedMethod, edited_methods
from workbench.model.forward.source import FunctionSource, Node, changed_source, source_of
from workbench.model.forward_source import forward_uses


class Location(NamedTuple):
    """A node of the source that is running now, which earlier edits may have made."""

    source: FunctionSource
    node: Node
    # The steps that lead to its function, and how the next step names that.
    steps: tuple[Step, ...]
    function: str
    edited: EditedMethod | None = None

    @property
    def code(self) -> str:
        return ast.unparse(self.node)

    @property
    def place(self) -> tuple[Step, ...]:
        """The steps to the node of the class's own source that this one stands for."""
        return *self.steps, self._original_source.step_to(self.original, self.function)

    @property
    def original(self) -> Node:
        if self.edited is None:
            return self.node
        if (origin := self.edited.origins[self.source.nodes.index(self.node)]) is None:
            raise TableError("An earlier edit added it, to keep writes in place as they were.")
        return self._original_source.nodes[origin]

    @property
    def _original_source(self) -> FunctionSource:
        return source_of(self.edited.original.layers[-1]) if self.edited else self.source


class Locator:
    """Locates the `operations` that one module ran in a pass."""

    def __init__(self, module: nn.Module, operations: Iterable[Operation]) -> None:
        self._cls, self._operations = type(module), list(operations)
        self._methods = list(methods_of(self._cls))
        edited = edited_methods(static_class(module), edits_of(module))
        self._edited = {method.name: method for method in edited}

    def locate(self, lines: Sequence[SourceLine]) -> Location:
        """The expression of the last of these lines, which lead there from `forward`."""
        line = lines[-1]
        function = self._function_of(line.code)
        callers = _callers(lines, function) if function else None
        if function is None or callers is None:
            raise TableError(
                f"It is computed at {line.place}, in a function that cannot be found by its name, "
                "such as a stored lambda or one that a decorator has turned into an object.",
                code=ErrorCode.NO_SOURCE,
            )
        source = source_of(function.layers[-1])
        if (node := source.node_at(line.span)) is None:
            raise TableError(f"No expression of its own computes it. {line.as_sentence()}")
        if self._can_override(function):
            ways = (_callers(each.lines, function) for each in self._operations)
            if function.name in self._edited or len({*ways} - {None}) < 2 or not callers:
                return self._in_method(function, source, node)
        if not callers:
            raise TableError(
                f"It is computed by {function.full_name}, which is a hook or was set on this "
                "module, and is no part of its class's forward."
            )
        return Location(source, node, self.locate(callers).place, function.full_name)

    def calls_of(self, child: str) -> Iterator[Location]:
        """Each `self.child(...)` in `forward` and in the methods that it leads to."""
        for function in filter(self._can_override, self._methods):
            code = getattr(function.layers[-1], "__code__", None)
            is_reached = function.name == "forward" or forward_uses(self._cls, function.name)
            if is_reached and code and code.co_argcount and function.names(child):
                source = source_of(function.layers[-1])
                for node in source.nodes:
                    called = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
                    if called == f"{code.co_varnames[0]}.{child}":
                        yield self._in_method(function, source, node)

    def _can_override(self, function: Function) -> bool:
        return method_named(self._cls, function.name) == function

    def _in_method(self, function: Function, source: FunctionSource, node: Node) -> Location:
        if (edited := self._edited.get(function.name)) is None:
            return Location(source, node, (), function.name)
        if ast.unparse(source.tree) != edited.text.rstrip():  # It has come from a pickle.
            raise changed_source(f"{edited.original.full_name} differs")
        return Location(source, node, edited.steps, edited.function, edited)

    def _function_of(self, code: CodeType) -> Function | None:
        for method in self._methods:
            if method.runs(code):
                return method
        # A notebook's cell is no Python module's file, but shares its globals with the class's.
        near = (getattr(method.layers[-1], "__globals__", {}) for method in self._methods)
        loaded = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
        home = (names for names in loaded if names.get("__file__") == code.co_filename)
        for names in (*near, *home, vars(sys.modules["__main__"])):
            if (found := function_in(names, code.co_qualname)) and found.runs(code):
                return found
        return None


def _callers(lines: Sequence[SourceLine], function: Function) -> tuple[SourceLine, ...] | None:
    """The lines up to the one that called the function, or None if it was not running."""
    *wrappers, own = (getattr(layer, "__code__", None) for layer in function.layers)
    at = next((at for at, line in enumerate(lines) if line.code is own), None)
    while at and lines[at - 1].code in wrappers:
        at -= 1
    return None if at is None else tuple(lines[:at])
