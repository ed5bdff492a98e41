"""What a model holds at one moment, to tell if it has changed or to put it back."""

import copy
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, filterfalse, islice
from operator import attrgetter, methodcaller
from typing import Any, Self

from torch import Tensor, nn

from workbench.execution import holders
from workbench.execution.holders import Holder, are_identical
from workbench.execution.reachable import Reachable
from workbench.rows.options import is_literal

_requires_grad = attrgetter("requires_grad")


class ModuleSnapshot:
    """A snapshot of all that is reachable from some modules and other objects.

    It refers to the same tensors, and so does not cover the values in them.
    """

    def __init__(self, modules: Iterable[nn.Module], *others: Any) -> None:
        self.reachable = Reachable(modules, others)
        self._take()

    def retaken(self) -> Self:
        """A snapshot of what the same objects hold now, whether or not they are still reachable."""
        again = copy.copy(self)
        again._take()
        return again

    def _take(self) -> None:
        containers = self.reachable.containers
        # Most are hook dicts with nothing in them.
        self._empty, self._filled = [*filterfalse(None, containers)], [*filter(None, containers)]
        self._dicts = [container for container in self._filled if isinstance(container, dict)]
        self._classes, self._flags, self._lengths, self._keys, self._values = self._read()
        self._held = [(holder, holder.read()) for holder in self.reachable.holders]

    def _read(self) -> tuple[list[type], list[bool], list[int], list[Any], list[Any]]:
        """As flat lists, which takes no Python call for each container."""
        return (
            [*map(type, self.reachable.modules)],
            [*map(_requires_grad, self.reachable.tensors)],
            [*map(len, self._filled)],
            [*chain.from_iterable(self._filled)],
            [*chain.from_iterable(map(methodcaller("values"), self._dicts))],
        )

    def is_current(self) -> bool:
        classes, flags, lengths, keys, values = self._read()
        return (
            not any(self._empty)
            and (classes, flags, lengths) == (self._classes, self._flags, self._lengths)
            and are_identical(keys, self._keys)
            and are_identical(values, self._values)
            and all(holder.are_same(holder.read(), items) for holder, items in self._held)
        )

    def restore(self) -> None:
        if not self.is_current():
            self.replace_values(lambda value: value)

    def replace_values(self, replacement: Callable[[Any], Any]) -> None:
        """Restore the snapshot, with each key and value passed through `replacement`."""
        for holder, items in self._all_held():
            if not holder.are_same(holder.read(), wanted := [*map(replacement, items)]):
                holder.write(wanted)
        for container in filter(None, self._empty):
            container.clear()
        for module, cls in zip(self.reachable.modules, self._classes, strict=True):
            if type(module) is not cls:  # A lazy module changes its class on its first call.
                module.__class__ = cls
        for tensor, flag in zip(self.reachable.tensors, self._flags, strict=True):
            if tensor.requires_grad != flag and tensor.is_leaf:
                tensor.requires_grad = flag

    def _all_held(self) -> Iterator[tuple[Holder, Iterable[Any]]]:
        keys, values = iter(self._keys), iter(self._values)
        for container, length in zip(self._filled, self._lengths, strict=True):
            items: Iterable[Any] = islice(keys, length)
            if isinstance(container, dict):
                items = chain.from_iterable(zip(items, islice(values, length), strict=True))
            yield holders.container(container), items
        yield from self._held


def stored_tensors(modules: Iterable[nn.Module]) -> Iterator[Tensor]:
    """The modules' own parameters and buffers."""
    stores = (store for m in modules for store in (m._parameters, m._buffers) if store)
    return (tensor for store in stores for tensor in store.values() if tensor is not None)


def is_record(value: Any) -> bool:
    """Whether it is an object of plain data, such as a config."""
    if not hasattr(value, "__dict__") or callable(value) or isinstance(value, Tensor):
        return False
    return all(map(is_literal, vars(value).values()))
