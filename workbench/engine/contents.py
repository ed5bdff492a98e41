"""What modules hold at one moment, to tell if it has changed or to put it back."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from operator import is_
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from workbench.engine.read import BASE_ATTRIBUTES
from workbench.rows.options import is_literal

_CONTAINERS = frozenset({dict, OrderedDict, list, set})
_ATOMS = frozenset({bool, int, float, str, tuple, type(None)})
_STORES = [name for name, value in vars(nn.Module()).items() if type(value) in _CONTAINERS]


class Contents:
    """Shallow copies of the modules' dicts, and of the containers and configs in those."""

    def __init__(self, modules: Iterable[nn.Module], *others: Any) -> None:
        self._classes = [(module, type(module)) for module in modules]
        found = list(others)
        for module, _ in self._classes:
            found.append(attributes := vars(module))
            found += map(attributes.get, _STORES)
            for name in attributes.keys() - BASE_ATTRIBUTES:
                if type(value := attributes[name]) not in _ATOMS:
                    found += containers(value, depth=2)
        # Most are hook dicts with nothing in them.
        self._empty = [container for container in found if not container]
        self._saved = [(container, container.copy()) for container in filter(None, found)]

    def is_current(self) -> bool:
        return (
            not any(self._empty)
            and all(type(module) is cls for module, cls in self._classes)
            and all(_holds(container, saved) for container, saved in self._saved)
        )

    def restore(self) -> None:
        # In place, since hook handles and the edit history refer to these very containers.
        for container in filter(None, self._empty):
            container.clear()
        for container, saved in self._saved:
            if not _holds(container, saved):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(saved)
        for module, cls in self._classes:
            if type(module) is not cls:  # A lazy module changes its class on its first call.
                module.__class__ = cls

    def replace_values(self, replacement: Callable[[Any], Any]) -> None:
        for container, saved in self._saved:
            if isinstance(container, list):
                container[:] = map(replacement, saved)
            elif isinstance(container, dict):
                container.update({key: replacement(value) for key, value in saved.items()})


def _holds(container: Any, saved: Any) -> bool:
    if len(container) != len(saved) or not all(map(is_, container, saved)):
        return False
    return not isinstance(saved, dict) or all(map(is_, container.values(), saved.values()))


def containers(value: Any, depth: int) -> Iterator[Any]:
    """The mutable containers in a value, and the attributes of plain records such as a config."""
    if type(value) not in _CONTAINERS:
        value = vars(value) if is_record(value) else None
    if depth and type(value) in _CONTAINERS:
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            if type(item) not in _ATOMS:
                yield from containers(item, depth - 1)


def is_record(value: Any) -> bool:
    """A logger, a lock or a trainer has a life of its own, which must not be wound back."""
    if not hasattr(value, "__dict__") or callable(value) or isinstance(value, Tensor):
        return False
    return all(map(is_literal, vars(value).values()))


class HookState:
    """Where forward hooks put what they see: their object, their closure and their globals."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.containers: list[Any] = []
        self._cells: list[tuple[CellType, Any]] = []
        self._globals: list[tuple[dict[str, Any], str, Any]] = []
        hooks = {
            id(hook): hook
            for module in modules
            if module._forward_hooks or module._forward_pre_hooks
            for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        }
        for hook in hooks.values():
            self._add(hook)

    def _add(self, hook: Any) -> None:
        values: list[Any] = []
        if isinstance(hook, partial):
            self._add(hook.func)
            values = [*hook.args, *hook.keywords.values()]
        elif isinstance(hook, FunctionType):
            cells = [cell for cell in hook.__closure__ or () if cell != CellType()]
            self._cells += [(cell, cell.cell_contents) for cell in cells]
            scope = hook.__globals__
            names = [name for name in hook.__code__.co_names if name in scope]
            self._globals += [(scope, name, scope[name]) for name in names]
            values = [cell.cell_contents for cell in cells] + [scope[name] for name in names]
            values += hook.__defaults__ or ()
        else:
            with suppress(TypeError):  # It has slots.
                values = [vars(hook.__self__ if isinstance(hook, MethodType) else hook)]
        for value in values:
            self.containers += _collections(value, depth=3)

    def restore(self) -> None:
        for cell, value in self._cells:
            cell.cell_contents = value
        for scope, name, value in self._globals:
            scope[name] = value


def _collections(value: Any, depth: int) -> Iterator[Any]:
    """Subclasses count here, since hooks often fill a defaultdict."""
    if depth and isinstance(value, dict | list):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from _collections(item, depth - 1)
