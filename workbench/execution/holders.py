"""Reads and writes each kind of mutable object as a flat list, so that it can be put back."""

import array
import random
from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain
from operator import is_
from typing import Any

import numpy as np
import torch

# The value of a variable that is not set.
UNSET = object()


class Holder(ABC):
    """One place that holds state."""

    def __init__(self, target: Any) -> None:
        self.target = target

    @abstractmethod
    def read(self) -> list[Any]: ...

    @abstractmethod
    def write(self, items: list[Any]) -> None:
        """Hold what `read` gave. It happens in place, since others refer to the same object."""

    def holds(self, items: list[Any]) -> bool:
        return are_identical(self.read(), items)


def are_identical(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(is_, these, those))


class Dict(Holder):
    """A dict's keys and values, in turn. A subclass's own methods may refuse or compute."""

    def read(self) -> list[Any]:
        return [*chain.from_iterable(self._base().items(self.target))]

    def write(self, items: list[Any]) -> None:
        base = self._base()
        base.clear(self.target)
        for key, value in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(self.target, key, value)

    def _base(self) -> Any:
        return OrderedDict if isinstance(self.target, OrderedDict) else dict


class Collection(Holder):
    """A list's, a deque's or a set's items."""

    def read(self) -> list[Any]:
        return [*self._base().__iter__(self.target)]

    def write(self, items: list[Any]) -> None:
        base = self._base()
        base.clear(self.target)
        (set.update if base is set else base.extend)(self.target, items)

    def _base(self) -> Any:
        return next(base for base in (list, deque, set) if isinstance(self.target, base))


class Global(Holder):
    """One name in a Python module."""

    def __init__(self, namespace: dict[str, Any], name: str) -> None:
        self.target, self._name = namespace, name

    def read(self) -> list[Any]:
        return [self.target.get(self._name, UNSET)]

    def write(self, items: list[Any]) -> None:
        self.target[self._name] = items[0]
        if items[0] is UNSET:
            del self.target[self._name]


class Attributes(Holder):
    """Attributes that are in no dict, such as slots, or the variable in a closure's cell."""

    def __init__(self, target: Any, names: Iterable[str], setter: Callable[..., None]) -> None:
        self.target, self._names, self._set = target, list(names), setter

    def read(self) -> list[Any]:
        return list(map(self._get, self._names))

    def write(self, items: list[Any]) -> None:
        for name, value in zip(self._names, items, strict=True):
            if value is self._get(name):
                continue
            if value is UNSET:
                object.__delattr__(self.target, name)
            else:
                self._set(self.target, name, value)

    def _get(self, name: str) -> Any:
        with suppress(AttributeError, ValueError):  # An empty slot, or an empty cell.
            return getattr(self.target, name)
        return UNSET


class ClassAttributes(Holder):
    """A class's own attributes: names and values, in turn."""

    def read(self) -> list[Any]:
        return [*chain.from_iterable(vars(self.target).items())]

    def write(self, items: list[Any]) -> None:
        wanted = dict(zip(items[::2], items[1::2], strict=True))
        for name in vars(self.target).keys() - wanted:
            type.__delattr__(self.target, name)
        for name, value in wanted.items():
            if vars(self.target).get(name, UNSET) is not value:
                type.__setattr__(self.target, name, value)


class ObjectArray(Holder):
    """The elements of a NumPy array of Python objects."""

    def read(self) -> list[Any]:
        return [*self.target.flat]

    def write(self, items: list[Any]) -> None:
        for index, item in zip(np.ndindex(self.target.shape), items, strict=True):
            self.target[index] = item


class Values(Holder):
    """State that refers to no other object, and so is copied and compared by value."""

    def holds(self, items: list[Any]) -> bool:
        return self.read() == items


class Array(Values):
    """The numbers in a NumPy array."""

    def read(self) -> list[Any]:
        return [np.asarray(self.target).tobytes()]

    def write(self, items: list[Any]) -> None:
        target = np.asarray(self.target)
        target[...] = np.frombuffer(items[0], target.dtype).reshape(target.shape)


class Bytes(Values):
    """The contents of a `bytearray` or an `array.array`."""

    def read(self) -> list[Any]:
        return [self.target[:]]

    def write(self, items: list[Any]) -> None:
        self.target[:] = items[0]


class Frame(Holder):
    """The labels and values of a DataFrame or a Series, which pandas keeps in compiled objects."""

    def read(self) -> list[Any]:
        return [self.target.copy()]

    def write(self, items: list[Any]) -> None:
        vars(self.target).update(vars(items[0].copy()))

    def holds(self, items: list[Any]) -> bool:
        return bool(self.target.equals(items[0]))


class RandomState(Holder):
    """The state of a random generator of torch's, NumPy's or Python's."""

    def read(self) -> list[Any]:
        generator = self.target
        if isinstance(generator, np.random.Generator):
            return [generator.bit_generator.state]
        if isinstance(generator, torch.Generator):
            return [generator.get_state().numpy()]
        is_python = isinstance(generator, random.Random)
        return [generator.getstate() if is_python else generator.get_state()]

    def write(self, items: list[Any]) -> None:
        generator, state = self.target, items[0]
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif isinstance(generator, torch.Generator):
            generator.set_state(torch.from_numpy(state))
        else:
            (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(
                state
            )

    def holds(self, items: list[Any]) -> bool:
        return _are_equal(self.read(), items)


def _are_equal(this: Any, that: Any) -> bool:
    if isinstance(this, dict):
        return _are_equal([*this.values()], [*that.values()])
    if isinstance(this, list | tuple):
        return all(map(_are_equal, this, that))
    return bool(np.array_equal(this, that) if isinstance(this, np.ndarray) else this == that)


def value_holder(value: Any) -> Holder | None:
    """The holder for an array or a random generator, which refers to nothing that can change."""
    if isinstance(value, np.ndarray):
        # A mapped file may be larger than memory, and is no part of the model.
        is_own = value.flags.writeable and not isinstance(value, np.memmap)
        return Array(value) if is_own and not value.dtype.hasobject else None
    if isinstance(value, bytearray | array.array):
        return Bytes(value)
    generators = random.Random | np.random.Generator | np.random.RandomState
    is_generator = isinstance(value, generators) or type(value) is torch.Generator
    return RandomState(value) if is_generator and type(value) is not random.SystemRandom else None
