"""What modules hold at one moment, to tell if it has changed or to put it back."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, filterfalse, islice
from operator import is_, is_not, methodcaller
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from workbench.engine.read import BASE_ATTRIBUTES
from workbench.rows.options import is_literal

_CONTAINERS = frozenset({dict, OrderedDict, list, set})
_ATOMS = frozenset({bool, int, float, str, tuple, type(None)})
_STORES = [name for name, value in vars(nn.Module()).items() if type(value) in _CONTAINERS]
_is_something = partial(is_not, None)


class Contents:
    """What is in the modules' dicts, and in the containers and configs in those."""

    def __init__(self, modules: Iterable[nn.Module], *others: Any) -> None:
        self._modules = list(modules)
        found = list(others)
        for module in self._modules:
            found.append(attributes := vars(module))
            found += filter(_is_something, map(attributes.get, _STORES))
            for name in attributes.keys() - BASE_ATTRIBUTES:
                if type(value := attributes[name]) not in _ATOMS:
                    found += containers(value, depth=2)
        # Most are hook dicts with nothing in them.
        self._empty, self._filled = list(filterfalse(None, found)), list(filter(None, found))
        self._dicts = [container for container in self._filled if isinstance(container, dict)]
        self._classes, self._lengths, self._keys, self._values = self._read()

    def _read(self) -> tuple[list[type], list[int], list[Any], list[Any]]:
        """As flat lists, which takes no Python call for each container."""
        keys, values = self._filled, map(methodcaller("values"), self._dicts)
        flat = chain.from_iterable
        return [*map(type, self._modules)], [*map(len, keys)], [*flat(keys)], [*flat(values)]

    def is_current(self) -> bool:
        classes, lengths, keys, values = self._read()
        if any(self._empty) or (classes, lengths) != (self._classes, self._lengths):
            return False
        return all(map(is_, keys, self._keys)) and all(map(is_, values, self._values))

    def restore(self) -> None:
        if not self.is_current():
            self.replace_values(lambda value: value)
            for container in self._empty:
                container.clear()
            for module, cls in zip(self._modules, self._classes, strict=True):
                if type(module) is not cls:  # A lazy module changes its class on its first call.
                    module.__class__ = cls

    def replace_values(self, replacement: Callable[[Any], Any]) -> None:
        # In place, since hook handles and the edit history refer to these very containers.
        keys, values = iter(self._keys), iter(self._values)
        for container, length in zip(self._filled, self._lengths, strict=True):
            items = list(islice(keys, length))
            container.clear()
            if isinstance(container, dict):
                for key in items:
                    container[key] = replacement(next(values))
            elif isinstance(container, list):
                container += map(replacement, items)
            else:
                container.update(items)


def stored_tensors(modules: Iterable[nn.Module]) -> Iterator[Tensor]:
    """The modules' own parameters and buffers."""
    stores = (store for m in modules for store in (m._parameters, m._buffers) if store)
    return (tensor for store in stores for tensor in store.values() if tensor is not None)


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
