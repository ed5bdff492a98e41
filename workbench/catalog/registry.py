"""Looks kinds up by name or by class."""

import inspect
from typing import Any

from torch import nn

from workbench.catalog.kind import Kind
from workbench.errors import TableError, suggest

KINDS: dict[str, Kind] = {}
_BY_CLASS: dict[type, Kind] = {}
_BY_SPELLING: dict[str, Kind] = {}
# The signature of a container whose constructor takes its children, which are rows.
NO_OPTIONS = inspect.Signature()


def register(name: str, cls: type[nn.Module], family: str, **fields: Any) -> None:
    """Add a kind, or replace the one of that name. `fields` are the other fields of `Kind`."""
    if old := KINDS.get(name):
        for index in (_BY_CLASS, _BY_SPELLING):
            for key in [key for key, kind in index.items() if kind is old]:
                del index[key]  # type: ignore[arg-type]
    kind = KINDS[name] = _BY_SPELLING[name.lower()] = Kind(name, cls, family, **fields)
    _BY_CLASS.update(dict.fromkeys((cls, *kind.variants), kind))
    for prefix in ("", "nn.", "torch.nn."):
        _BY_SPELLING.setdefault(f"{prefix}{cls.__name__}".lower(), kind)


def kind_of(cls: type) -> Kind | None:
    """The kind of exactly this class. A subclass has none, since it may compute anything."""
    return _BY_CLASS.get(cls)


def kind_named(name: str) -> Kind | None:
    """The kind with this short name or torch class name, in any letter case."""
    return _BY_SPELLING.get(name.lower())


def unknown_kind(name: str) -> TableError:
    """The error for a name that is not a kind, with the nearest one that is."""
    classes = (kind.cls.__name__ for kind in KINDS.values())
    otherwise = "wb.kinds() lists them, and wb.register adds your own."
    return TableError(
        f"There is no kind {name!r}{suggest(name, [*classes, *KINDS], otherwise)}", column="module"
    )


def has_bias(module: nn.Module) -> bool:
    return getattr(module, "bias", None) is not None


def signature_of(cls: type[nn.Module], **defaults: Any) -> inspect.Signature:
    """The constructor's signature, with defaults as a table spells them."""
    parameters = inspect.signature(cls).parameters.values()
    spelled = [p.replace(default=defaults.get(p.name, p.default)) for p in parameters]
    return inspect.Signature(spelled)
