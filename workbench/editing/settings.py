"""New values for the attributes of modules and their configs, and the writes that assign them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn

from workbench import conventions
from workbench.execution.snapshot import is_record
from workbench.model.read import BASE_ATTRIBUTES
from workbench.model.writes import Swap, Write, perform

# A setting with this value deletes the attribute.
DELETE = object()

# A dict that holds attributes, such as `vars(module)` or `vars(module.config)`.
Store = dict[str, Any]


class Setting(NamedTuple):
    """The assignment `store[name] = value`, for the module at `path` or for its config."""

    path: str
    store: Store
    name: str
    value: Any

    @property
    def target(self) -> tuple[int, str]:
        """A key that is equal for two settings of the same attribute."""
        return id(self.store), self.name


def swaps(settings: Iterable[Setting]) -> list[Write]:
    """The reversible writes that make these assignments, one for each store."""
    changes: dict[int, tuple[Store, Store]] = {}
    for _, store, name, value in settings:
        changes.setdefault(id(store), (store, {}))[1][name] = value
    return [
        Swap(store, {k: v for k, v in (store | values).items() if v is not DELETE})
        for store, values in changes.values()
    ]


def assign(settings: Iterable[Setting]) -> list[Write]:
    """Make the assignments. Returns the writes that undo them."""
    return perform(swaps(settings))


def configs_of(module: nn.Module) -> dict[str, Any]:
    """The module's attributes that are config objects, of a library or of the user's own."""
    return {k: v for k, v in vars(module).items() if k not in BASE_ATTRIBUTES and _is_config(v)}


def _is_config(value: Any) -> bool:
    if not hasattr(value, "__dict__") or callable(value):
        return False
    cls: type = type(value)
    return conventions.is_config_class(cls) or is_record(value)


def attribute_stores(module: nn.Module) -> list[Store]:
    """Where a module may store sizes: its attributes, configs and Lightning hyperparameters."""
    stores: list[Store] = [vars(holder) for holder in (module, *configs_of(module).values())]
    hyperparameters = vars(module).get(conventions.HYPERPARAMETERS)
    return [*stores, hyperparameters] if isinstance(hyperparameters, dict) else stores
