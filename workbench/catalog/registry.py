"""Looks kinds up by name or by class."""

from typing import Any

from torch import nn

from workbench.catalog.kind import Kind
from workbench.rows.errors import TableError, suggest

KINDS: dict[str, Kind] = {}
_BY_CLASS: dict[type, Kind] = {}
_BY_SPELLING: dict[str, Kind] = {}


def register(name: str, cls: type[nn.Module], family: str, **facts: Any) -> None:
    """Add a kind. `facts` are the other fields of `Kind`."""
    kind = KINDS[name] = _BY_CLASS[cls] = Kind(name, cls, family, **facts)
    for prefix in ("", "nn.", "torch.nn.", f"{cls.__module__}."):
        _BY_SPELLING.setdefault(f"{prefix}{cls.__name__}".lower(), kind)
    _BY_SPELLING[name] = kind


def kind_of(cls: type) -> Kind | None:
    """A subclass is no kind: it may compute anything."""
    return _BY_CLASS.get(cls)


def kind_named(name: str) -> Kind | None:
    """The kind with this short name or torch class name, in any letter case."""
    return _BY_SPELLING.get(name.lower())


def unknown_kind(name: str) -> TableError:
    spellings = [
        *KINDS,
        *(kind.cls.__name__ for kind in KINDS.values() if kind.name != kind.cls.__name__.lower()),
    ]
    hint = suggest(name, spellings, "wb.kinds() lists them.")
    return TableError(f"There is no kind {name!r}{hint}", column="module")


def has_bias(module: nn.Module) -> bool:
    return getattr(module, "bias", None) is not None
