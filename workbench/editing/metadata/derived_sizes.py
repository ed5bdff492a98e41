"""Updates attributes that a constructor computed from its layers' sizes, such as `num_heads`.

A trace shows only the attributes that the example's branch reads. For example, an unpadded batch
never reads Llama's `num_key_value_groups`. So these are recognised by name, and computed again.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from torch import nn

from workbench import conventions
from workbench.editing.settings import Setting
from workbench.model.layer_sizes import ATTENTION_SIZES, is_end_size, size_from_layers, sized_layers
from workbench.rows.row import is_within


class DerivedSize:
    """One such attribute, with what the module's layers implied for it before an edit."""

    def __init__(self, module: nn.Module, store: dict[str, Any], name: str) -> None:
        self.module, self._store, self._name, self._value = module, store, name, store[name]
        self._measured = size_from_layers(module, name)
        self._head = sized_layers(module)[-1:] if conventions.CLASS_COUNT.fullmatch(name) else []

    def updated(self, path: str) -> Setting | None:
        """The attribute's new value, if the layers have changed and the attribute has not."""
        store, old, new = self._store, self._measured, size_from_layers(self.module, self._name)
        if not old or not new or old == new or store.get(self._name) != self._value:
            return None
        if self._name in ATTENTION_SIZES:
            # A gated query layer is twice as wide as its heads. Halfway through a resize by hand,
            # the layers may not divide at all.
            new = self._value * new / old if old.denominator == 1 else new
        elif old != self._value or not self._has_head():
            return None
        return Setting(path, store, self._name, int(new)) if new.denominator == 1 else None

    def _has_head(self) -> bool:
        """Whether the classifier is still there. Without it, the last outputs are not classes."""
        layers = sized_layers(self.module)
        return all(
            is_within(layers[-1].path, head.path) or any(x.module is head.module for x in layers)
            for head in self._head
        )


def derived_sizes(module: nn.Module) -> Iterator[DerivedSize]:
    """Those among a module's attributes and its Lightning hyperparameters."""
    for store in (vars(module), vars(module).get(conventions.HYPERPARAMETERS)):
        if isinstance(store, dict):
            names = (name for name in _derived_names(tuple(store)) if type(store[name]) is int)
            yield from (DerivedSize(module, store, name) for name in names)


@lru_cache(maxsize=1024)
def _derived_names(names: tuple[str, ...]) -> list[str]:
    return [n for n in map(str, names) if n in ATTENTION_SIZES or is_end_size(n)]
