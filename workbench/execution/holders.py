"""Reads and writes each kind of mutable object as a flat list, so that it can be put back.

A write happens in place, since others refer to the same object.
"""

import array
import random
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import chain
from operator import is_, setitem
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

# The value of a variable that is not set.
_UNSET = object()


def are_identical(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(is_, these, those))


class Holder(NamedTuple):
    """One place that holds state. `write` and `are_same` take what `read` gives."""

    read: Callable[[], list[Any]]
    write: Callable[[list[Any]], None]
    are_same: Callable[[list[Any], list[Any]], bool] = are_identical


def container(target: Any) -> Holder:
    """A dict's keys and values in turn, or the items of a list, a deque or a set."""
    # A subclass's own methods may refuse or compute.
    base: Any = next(b for b in (OrderedDict, dict, list, deque, set) if isinstance(target, b))
    is_mapping = issubclass(base, dict)

    def read() -> list[Any]:
        return [*(chain.from_iterable(base.items(target)) if is_mapping else base.__iter__(target))]

    def write(items: list[Any]) -> None:
        base.clear(target)
        if is_mapping:
            for key, value in zip(items[::2], items[1::2], strict=True):
                base.__setitem__(target, key, value)
        else:
            (set.update if base is set else base.extend)(target, items)

    return Holder(read, write)


def attribute(target: Any, name: str, setter: Callable[..., None] = setattr) -> Holder:
    """An attribute that is in no dict, such as a slot, or the variable in a closure's cell."""

    def read() -> list[Any]:
        with suppress(AttributeError, ValueError):  # An empty slot, or an empty cell.
            return [getattr(target, name)]
        return [_UNSET]

    def write(items: list[Any]) -> None:
        if items[0] is _UNSET:
            object.__delattr__(target, name)
        else:
            setter(target, name, items[0])

    return Holder(read, write)


def global_variable(namespace: dict[str, Any], name: str) -> Holder:
    """One name in a Python module."""

    def write(items: list[Any]) -> None:
        namespace[name] = items[0]
        if items[0] is _UNSET:
            del namespace[name]

    return Holder(lambda: [namespace.get(name, _UNSET)], write)


def class_attributes(cls: type) -> Holder:
    """A class's own attributes: names and values, in turn."""

    def write(items: list[Any]) -> None:
        wanted = dict(zip(items[::2], items[1::2], strict=True))
        for name in vars(cls).keys() - wanted:
            type.__delattr__(cls, name)
        for name, value in wanted.items():
            if vars(cls).get(name, _UNSET) is not value:
                type.__setattr__(cls, name, value)

    return Holder(lambda: [*chain.from_iterable(vars(cls).items())], write)


def object_array(target: Any) -> Holder:
    """The elements of a NumPy array of Python objects."""

    def write(items: list[Any]) -> None:
        for index, item in zip(np.ndindex(target.shape), items, strict=True):
            target[index] = item

    return Holder(lambda: [*target.flat], write)


def by_value(target: Any) -> Holder | None:
    """The holder for an array, a table or a random generator, whose state is copied whole."""
    cls = type(target)
    if issubclass(cls, np.ndarray):
        # A mapped file may be larger than memory, and is no part of the model.
        if not target.flags.writeable or target.dtype.hasobject or issubclass(cls, np.memmap):
            return None
        values = np.asarray(target)
        like = values.shape, values.dtype
        return _copied(values.tobytes, lambda data: np.copyto(values, np.ndarray(*like, data)))
    if issubclass(cls, bytearray | array.array):
        return _copied(lambda: target[:], partial(setitem, target, slice(None)))
    if issubclass(cls, pd.DataFrame | pd.Series):  # pandas keeps its values in compiled objects.
        return _copied(target.copy, lambda frame: vars(target).update(vars(frame.copy())))
    if issubclass(cls, np.random.Generator):
        bits = target.bit_generator
        return _copied(lambda: bits.state, partial(setattr, bits, "state"))
    if issubclass(cls, np.random.RandomState) or cls is torch.Generator:
        return _copied(target.get_state, target.set_state)
    if issubclass(cls, random.Random) and cls is not random.SystemRandom:
        return _copied(target.getstate, target.setstate)
    return None


def _copied(get: Callable[[], Any], put: Callable[[Any], Any]) -> Holder:
    return Holder(lambda: [get()], lambda items: put(items[0]), _are_equal)


def _are_equal(this: Any, that: Any) -> bool:
    if isinstance(this, dict):
        return _are_equal([*this.values()], [*that.values()])
    if isinstance(this, list | tuple):
        return all(map(_are_equal, this, that))
    if isinstance(this, pd.DataFrame | pd.Series):
        return bool(this.equals(that))
    if isinstance(this, torch.Tensor):
        return _are_equal(this.numpy(), that.numpy())
    return bool(np.array_equal(this, that) if isinstance(this, np.ndarray) else this == that)
