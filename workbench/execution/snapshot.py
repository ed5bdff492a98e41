"""What a model holds at one moment, to tell if it has changed or to put it back."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, filterfalse, islice
from operator import attrgetter, is_
from typing import Any, Self

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from workbench._torch import dict_version
from workbench.execution import holders
from workbench.execution.holders import Holder
from workbench.execution.reachable import Reachable
from workbench.rows.options import is_literal

_requires_grad = attrgetter("requires_grad")
_flat = chain.from_iterable


class ModuleSnapshot:
    """A snapshot of all that is reachable from some modules and other objects.

    It refers to the same tensors, and so does not cover the values in them.
    """

    def __init__(self, modules: Iterable[nn.Module], *others: Any) -> None:
        self.reachable = Reachable(modules, others)
        self._take()

    def retaken(self, swapped: Mapping[Tensor, Tensor] | None = None) -> Self:
        """A snapshot of what the same objects hold now, whether or not they are still reachable.

        `swapped` has, by old tensor, those that have taken their places since.
        """
        again = copy.copy(self)
        if swapped:
            reachable = again.reachable = copy.copy(self.reachable)
            new = {id(old): tensor for old, tensor in swapped.items()}
            reachable.tensors, reachable.seen = [new.get(id(t), t) for t in reachable.tensors], {}
            reachable.containers = [*reachable.containers, *map(vars, swapped.values())]
        again._take()
        return again

    def _take(self) -> None:
        containers, hook_stores = self.reachable.containers, self.reachable.hook_stores
        self._empty = [*filterfalse(None, containers)]
        self._no_hooks, self._handles = [*filterfalse(None, hook_stores)], RemovableHandle.next_id
        filled = [*filter(None, containers), *filter(None, hook_stores)]
        self._dicts = [each for each in filled if isinstance(each, dict)]
        self._others = [each for each in filled if not isinstance(each, dict)]
        self._filled, self._views = self._dicts + self._others, [d.values() for d in self._dicts]
        self._outline, self._lengths = self._read_outline(), [*map(len, self._filled)]
        self._versions = [*map(dict_version, self._dicts)]
        # As flat lists, which takes no Python call for each container.
        self._keys, self._items = [*_flat(self._dicts)], [*_flat(self._others)]
        self._values = [*_flat(self._views)]
        # An OrderedDict keeps its version when an item is moved.
        self._ordered = [each for each in self._dicts if type(each) is not dict]
        self._order = [*_flat(self._ordered)]
        self._held = [(holder, holder.read()) for holder in self.reachable.holders]

    def _read_outline(self) -> tuple[list[type], list[bool], list[int]]:
        """The modules' classes, the tensors' `requires_grad`, and the lengths of all but dicts."""
        modules, tensors = self.reachable.modules, self.reachable.tensors
        return [*map(type, modules)], [*map(_requires_grad, tensors)], [*map(len, self._others)]

    def is_current(self) -> bool:
        return (
            not any(self._empty)
            and self._has_no_new_hooks()
            and self._read_outline() == self._outline
            and self._has_same_dicts()
            and all(map(is_, _flat(self._ordered), self._order))
            and all(map(is_, _flat(self._others), self._items))
            and all(holder.are_same(holder.read(), items) for holder, items in self._held)
        )

    def _has_no_new_hooks(self) -> bool:
        """Most of a model's containers are such dicts. Torch numbers each hook that it adds."""
        if (handles := RemovableHandle.next_id) != self._handles and any(self._no_hooks):
            return False
        self._handles = handles
        return True

    def _has_same_dicts(self) -> bool:
        """Their items are compared only if any of them has been written to."""
        if (versions := [*map(dict_version, self._dicts)]) == self._versions:
            return True
        is_same = (
            [*map(len, self._filled)] == self._lengths
            and all(map(is_, _flat(self._views), self._values))
            and all(map(is_, _flat(self._dicts), self._keys))
        )
        if is_same:
            self._versions = versions
        return is_same

    def restore(self) -> None:
        if any(self._no_hooks) or not self.is_current():
            self.replace_values(lambda value: value)

    def replace_values(self, replacement: Callable[[Any], Any]) -> None:
        """Restore the snapshot, with each key and value passed through `replacement`."""
        for holder, items in self._all_held():
            if not holder.are_same(holder.read(), wanted := [*map(replacement, items)]):
                holder.write(wanted)
        for container in filter(None, chain(self._empty, self._no_hooks)):
            container.clear()
        classes, flags, _ = self._outline
        for module, cls in zip(self.reachable.modules, classes, strict=True):
            if type(module) is not cls:  # A lazy module changes its class on its first call.
                module.__class__ = cls
        for tensor, flag in zip(self.reachable.tensors, flags, strict=True):
            if tensor.requires_grad != flag and tensor.is_leaf:
                tensor.requires_grad = flag

    def _all_held(self) -> Iterator[tuple[Holder, Iterable[Any]]]:
        keys, values = chain(self._keys, self._items), iter(self._values)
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
