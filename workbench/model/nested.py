"""Finds and maps the tensors inside the containers that models take and return."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from enum import Enum
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from workbench.conventions import is_graph

# How deep to go into plain objects, such as a cache or a distribution, where their tensors count.
OBJECT_DEPTH = 3
# The commonest leaves, which are told apart first. Asking for a Mapping or a dataclass is slow.
_SCALARS = frozenset({type(None), int, float, bool, str})


def map_tensors(function: Callable[[Tensor], Any], value: Any, objects: int = 0) -> Any:
    """A copy of `value` with `function` applied to each tensor. Other leaves stay as they are.

    Plain objects, such as a key-value cache, are copied too, down to a depth of `objects`.
    """
    if isinstance(value, Tensor):
        return function(value)
    if (cls := type(value)) in _SCALARS:
        return value
    if cls is dict:
        return {key: map_tensors(function, item, objects) for key, item in value.items()}
    if cls is tuple:
        return tuple([map_tensors(function, item, objects) for item in value])
    if isinstance(value, PackedSequence):
        # Its other tensors are bookkeeping, and `_make` skips checks that only a tensor passes.
        return PackedSequence._make((map_tensors(function, value.data), *value[1:]))
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item, objects) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, Mapping):
        mapping = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapping[key] = map_tensors(function, item, objects)
        return mapping
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            item = map_tensors(function, getattr(value, field.name, None), objects)
            object.__setattr__(record, field.name, item)
        return record
    if is_graph(value):
        return copy.copy(value).apply(lambda item: map_tensors(function, item, objects))
    is_plain = objects and not (callable(value) or isinstance(value, Enum | ModuleType))
    if is_plain and hasattr(value, "__dict__"):
        record = copy.copy(value)
        vars(record).update(map_tensors(function, vars(value), objects - 1))
        return record
    return value


def tensors_in(value: Any) -> list[Tensor]:
    """All tensors in the value's tuples, lists, mappings, dataclasses and graphs, in order."""
    if isinstance(value, Tensor):
        return [value]
    items: Iterable[Any] = ()
    if type(value) is dict:
        items = value.values()
    elif isinstance(value, (tuple, list)):
        items = value[:1] if isinstance(value, PackedSequence) else value
    elif isinstance(value, Mapping):
        items = value.values()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = (getattr(value, field.name, None) for field in dataclasses.fields(value))
    elif is_graph(value):
        items = value.to_dict().values()
    found: list[Tensor] = []
    for item in items:
        if type(item) not in _SCALARS:
            found += tensors_in(item)
    return found


def shape_of(value: Any) -> Any:
    """A tensor's shape as a tuple; for several tensors, a tuple of those. None if there is none."""
    if type(value) in (tuple, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, Tensor) and not value.is_nested:  # The usual case, kept fast.
        return tuple(value.shape)
    shapes = tuple(tuple(tensor.shape) for tensor in tensors_in(value) if not tensor.is_nested)
    return shapes[0] if len(shapes) == 1 else shapes or None


def differentiable(tensor: Tensor) -> Tensor:
    """The tensor as an input that gets a gradient, if its dtype allows that."""
    # The clone is not a leaf, so the first layer may change it in place.
    return tensor.requires_grad_().clone() if is_real_or_complex(tensor) else tensor


def is_real_or_complex(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
