"""New values for the attributes of modules and their configs, and the writes that assign them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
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
    changes: dict[int, Store] = defaultdict(dict)
    stores = {}
    for _, store, name, value in settings:
        stores[id(store)], changes[id(store)][name] = store, value
    return [
        Swap(store, {k: v for k, v in (store | changes[key]).items() if v is not DELETE})
        for key, store in stores.items()
    ]


@contextmanager
def temporarily(settings: Iterable[Setting]) -> Iterator[None]:
    """Make the assignments for the length of a `with` block."""
    undo = perform(swaps(settings))
    try:
        yield
    finally:
        perform(undo)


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
