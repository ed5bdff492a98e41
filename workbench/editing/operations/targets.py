"""What an edit is aimed at: the expressions of some operations, or the calls of a child."""

import ast
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from torch import nn

from workbench.analysis.dataflow import Node
from workbench.analysis.trace import Trace
from workbench.editing.operations.locate import Location, Locator
from workbench.errors import TableError, blame
from workbench.execution.operations import Operation
from workbench.model.forward.classes import edits_of
from workbench.model.forward.edits import Step, called_children
from workbench.model.forward.syntax import operands
from workbench.rows.row import parent_path


@dataclass(eq=False)
class Target:
    """The places that get one new child, and the `calls` that they made in the pass."""

    path: str
    # The first path of the module whose forward is edited.
    owner: str
    module: nn.Module
    # There are none for a child that an earlier edit added, since that edit has the places.
    locations: list[Location]
    calls: list[Node]
    # The child, if it is not an operation that is meant.
    sibling: str = ""

    @property
    def code(self) -> str:
        return f"`{self.locations[0].code}`"

    @property
    def places(self) -> list[tuple[Step, ...]]:
        return list(dict.fromkeys(location.place for location in self.locations))

    @property
    def operands(self) -> list[ast.expr]:
        return min((operands(location.node) for location in self.locations), key=len)


class Targets:
    """Finds targets in a trace that has operations."""

    def __init__(self, trace: Trace) -> None:
        assert trace.dataflow
        self._operations, self._modules = trace.dataflow.operations, dict(trace.rows)
        self._first_paths = {module: path for path, module in reversed(trace.rows)}
        self._calls: dict[str, list[Node]] = defaultdict(list)
        for site, node in trace.dataflow.nodes.items():
            self._calls[site.path].append(node)
        self._owned: dict[nn.Module, list[Operation]] = defaultdict(list)
        for operation in self._operations.values():
            self._owned[self._modules[operation.owner]].append(operation)
        self._locators: dict[nn.Module, Locator] = {}

    def locator(self, module: nn.Module) -> Locator:
        if module not in self._locators:
            self._locators[module] = Locator(module, self._owned[module])
        return self._locators[module]

    def of_operations(self, paths: Sequence[str]) -> list[Target]:
        """Operations that share an expression are one target, and must all be among `paths`."""
        found, pending = [], dict.fromkeys(paths)
        for operation in (self._operations[path] for path in paths if path in pending):
            module = self._modules[operation.owner]
            with blame(operation.path):
                location = self.locator(module).locate(operation.lines)
                _require_editable(location)
                calls = []
                for twin in self._twins(operation, location):
                    # A shared module has the same operation under each of its paths.
                    is_same = (twin.name, twin.lines) == (operation.name, operation.lines)
                    if not is_same and twin.path not in pending:
                        raise TableError(
                            f"`{location.code}` also computes {twin.path!r}, so an edit of one "
                            "would change both. Give both paths at once."
                        )
                    pending.pop(twin.path, None)
                    calls += self._calls[twin.path]
            owner = self._first_paths[module]
            found.append(Target(operation.path, owner, module, [location], calls))
        return found

    def of_child(self, path: str) -> Target | None:
        """All calls of a child by its name, if its parent's own source makes any in the pass."""
        module, name = self._modules[parent_path(path)], path.rpartition(".")[2]
        is_new = name in called_children(edits_of(module))
        locations: list[Location] = []
        with suppress(TableError):  # Without source, the user is told to wrap the child instead.
            locations += () if is_new else list(self.locator(module).calls_of(name))
        parents = (above for above, other in self._modules.items() if other is module)
        calls = [call for above in parents for call in self._calls[f"{above}.{name}".lstrip(".")]]
        owner = self._first_paths[module]
        target = Target(path, owner, module, locations, calls, name)
        return target if calls and (locations or is_new) else None

    def _twins(self, operation: Operation, location: Location) -> Iterator[Operation]:
        module, place = self._modules[operation.owner], location.place
        for other in self._owned[module]:
            if other.lines[-1] == operation.lines[-1]:
                with suppress(TableError):
                    if self.locator(module).locate(other.lines).place == place:
                        yield other


def _require_editable(location: Location) -> None:
    match location.node:
        case ast.Call(keywords=keywords) if any(each.arg == "out" for each in keywords):
            cause = "writes its result into the tensor `out`"
        case ast.Subscript(ctx=ast.Store()):
            cause = "is assigned to, which has no result that a row could give"
        case ast.Call():
            return
        case node if operands(node):
            return
        case _:
            cause = "is no call of torch and no single operator"
    raise TableError(f"`{location.code}` {cause}, so it cannot be edited.")
