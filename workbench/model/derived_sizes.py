"""Attributes that a constructor worked out from its layers' sizes, and that an edit outdates.

A pass shows only the ones that the example's branch reads. An unpadded batch, for one, never reads
Llama's `num_key_value_groups`. So these are known by their names, and are worked out again.
"""

from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

from torch import nn

from workbench import conventions
from workbench.model.settings import Setting
from workbench.rows.row import is_within

_ATTENTION_SIZES = frozenset(
    conventions.HEAD_COUNTS
    + conventions.KEY_HEAD_COUNTS
    + conventions.QUERIES_PER_KEY
    + conventions.ALL_HEADS_SIZES
)
_END_SIZES = (conventions.INPUT_WIDTH, conventions.OUTPUT_WIDTH, conventions.CLASS_COUNT)


class Layer(NamedTuple):
    """A layer that states its sizes, with its path below the module that holds it."""

    path: str
    module: nn.Module
    inputs: int
    outputs: int


class DerivedSize:
    """One such attribute of a module, as it was before an edit."""

    def __init__(self, module: nn.Module, store: dict[str, Any], name: str) -> None:
        self.module, self._store, self._name, self._value = module, store, name, store[name]
        self._measured = measure(module, name)
        self._head = _layers(module)[-1:] if conventions.CLASS_COUNT.fullmatch(name) else []

    def updated(self, path: str) -> Setting | None:
        """The attribute's new value, if the layers have changed and it has not."""
        store, old, new = self._store, self._measured, measure(self.module, self._name)
        if not old or not new or old == new or store.get(self._name) != self._value:
            return None
        if self._name in _ATTENTION_SIZES:
            # A gated query layer is twice as wide as its heads. Halfway through a resize by hand,
            # the layers may not divide at all.
            new = self._value * new / old if old.denominator == 1 else new
        elif old != self._value or not self._has_head():
            return None
        return Setting(path, store, self._name, int(new)) if new.denominator == 1 else None

    def _has_head(self) -> bool:
        """Once a classifier is taken out, the last layer's outputs are no classes."""
        layers = _layers(self.module)
        return all(
            is_within(layers[-1].path, head.path) or any(x.module is head.module for x in layers)
            for head in self._head
        )


def derived_sizes(module: nn.Module) -> Iterator[DerivedSize]:
    for store in (vars(module), vars(module).get(conventions.HYPERPARAMETERS)):
        if isinstance(store, dict):
            names = (name for name in _derived_names(tuple(store)) if type(store[name]) is int)
            yield from (DerivedSize(module, store, name) for name in names)


@lru_cache(maxsize=1024)
def _derived_names(names: tuple[str, ...]) -> list[str]:
    return [n for n in map(str, names) if n in _ATTENTION_SIZES or _is_end_size(n)]


def _is_end_size(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in _END_SIZES)


def measure(module: nn.Module, name: str) -> Fraction | None:
    """What the module's layers say that an attribute of this name should be, if anything."""
    if name in _ATTENTION_SIZES:
        return _attention_size(module, name)
    if not (_is_end_size(name) and (layers := _layers(module))):
        return None
    is_input = conventions.INPUT_WIDTH.fullmatch(name)
    return Fraction(layers[0].inputs if is_input else layers[-1].outputs)


def _attention_size(module: nn.Module, name: str) -> Fraction | None:
    queries = _width_of(module, conventions.QUERY_LAYERS)
    keys = _width_of(module, conventions.KEY_LAYERS)
    sizes = map(vars(module).get, conventions.HEAD_SIZES)
    head_size = next((size for size in sizes if type(size) is int), 0)
    if name in conventions.QUERIES_PER_KEY:
        whole, part = queries, keys
    elif name in conventions.ALL_HEADS_SIZES:
        whole, part = queries, 1
    else:
        whole, part = queries if name in conventions.HEAD_COUNTS else keys, head_size
    return Fraction(whole, part) if whole and part else None


def _width_of(module: nn.Module, names: tuple[str, ...]) -> int:
    """The output size of the child that has one of these names, or 0."""
    children = (module._modules.get(name) for name in names)
    child = next((child for child in children if child is not None), None)
    layers = [] if child is None else _layers(child) or _as_layer("", child)
    return layers[-1].outputs if layers else 0


def _layers(module: nn.Module) -> list[Layer]:
    """Those below the module, in order. An adapter counts as the layer that it adapts."""
    found: list[Layer] = []
    for path, part in module.named_modules():
        adapted = any(name in part._modules for name in conventions.ADAPTED_LAYERS)
        if adapted and not path:
            return _as_layer(path, _adapted(part))
        if path and not (found and is_within(path, found[-1].path)):
            found += _as_layer(path, _adapted(part)) if adapted or part._parameters else []
    return found


def _adapted(module: nn.Module) -> nn.Module:
    inner = (module._modules.get(name) for name in conventions.ADAPTED_LAYERS)
    return next((part for part in inner if part is not None), module)


def _as_layer(path: str, module: nn.Module) -> list[Layer]:
    if module._modules and "weight" not in module._parameters and _layers(module):
        return []  # Its own sizes are records too.
    for names in conventions.LAYER_SIZES:
        inputs, outputs = map(vars(module).get, names)
        if type(inputs) is int and type(outputs) is int:
            return [Layer(path, module, inputs, outputs)]
    return []
