"""Finds the attributes that files and copies omit, such as a module's trainer or its lock."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

from torch import nn

from workbench import conventions
from workbench.model.dynamic_classes import static_class
from workbench.model.read import BASE_ATTRIBUTES


@dataclass(frozen=True)
class Transient:
    """The attributes to omit or to empty, and whether `__setstate__` must restore them."""

    omitted: set[str] = field(default_factory=set)
    emptied: dict[str, Any] = field(default_factory=dict)
    needs_setstate: bool = False

    def removed_from(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        return {k: self.emptied.get(k, v) for k, v in attributes.items() if k not in self.omitted}


def transient(module: nn.Module | None) -> Transient:
    """What the module's class would leave out of a pickle, by its own `__getstate__`."""
    if module is None:
        return Transient()
    cls: Any = static_class(module)
    attributes = vars(module)
    methods = cls.__getstate__, cls.__setstate__
    if all(method.__module__.startswith("torch.") for method in methods):
        return Transient()
    if (cls.__reduce__, cls.__reduce_ex__) != (object.__reduce__, object.__reduce_ex__):
        return Transient()  # Its `__setstate__` takes whatever that gives.
    # A `__getstate__` may delete from the very dict, so it gets a stand-in.
    stand_in: Any = object.__new__(cls)
    vars(stand_in).update(attributes)
    try:
        state = dict(stand_in.__getstate__())
    except Exception:  # It objects to being pickled, but its attributes may well be stored.
        return Transient()
    changed = {
        name: value
        for name, value in state.items()
        if name not in BASE_ATTRIBUTES and (name not in attributes or attributes[name] is not value)
    }
    if not all(name in attributes and is_empty(value) for name, value in changed.items()):
        return Transient()  # Its state has a form of its own, and rows keep to attributes.
    trainers = {name: empty() for name, empty in conventions.TRAINERS.items() if name in attributes}
    generated = {name for name, value in attributes.items() if _is_generated(value, cls)}
    omitted = attributes.keys() - state.keys() | generated
    return Transient(omitted, changed | trainers, cls.__setstate__ is not nn.Module.__setstate__)


def is_empty(value: Any) -> bool:
    return value is None or (type(value) in (tuple, list, dict) and not value)


def _is_generated(value: Any, cls: type) -> bool:
    """Whether it is a method that a library generated from a template, as PyG does."""
    prefix = conventions.GENERATED_MODULE.format(module=cls.__module__, cls=cls.__name__)
    return isinstance(value, MethodType) and value.__module__.startswith(prefix)


def is_installed_on_demand(hook: Any) -> bool:
    """Whether a library adds this hook again when it is next needed."""
    return getattr(hook, "__module__", None) in conventions.OUTPUT_HOOK_MODULES
