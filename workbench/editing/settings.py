"""New values for the attributes of modules and configs, and the writes that make them."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from workbench.model.writes import Swap, Write

# As a setting's value, it deletes the attribute.
DELETE = object()


class Setting(NamedTuple):
    """A new value for an attribute of a row's module, or of its config."""

    path: str
    store: dict[str, Any]
    name: str
    value: Any

    @property
    def place(self) -> tuple[int, str]:
        return id(self.store), self.name


def swaps(settings: Iterable[Setting]) -> list[Write]:
    changes: dict[int, dict[str, Any]] = defaultdict(dict)
    stores = {}
    for _, store, name, value in settings:
        stores[id(store)], changes[id(store)][name] = store, value
    return [
        Swap(store, {k: v for k, v in (store | changes[key]).items() if v is not DELETE})
        for key, store in stores.items()
    ]
