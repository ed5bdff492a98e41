"""The registered kinds as plain data, for the grid's completions and its palette."""

import inspect
import re
from weakref import WeakKeyDictionary

from workbench.catalog.kind import Kind
from workbench.catalog.registry import KINDS
from workbench.rows.options import format_options, format_value
from workbench.widgets.protocol.grid import KindInfo

_entries: WeakKeyDictionary[Kind, KindInfo] = WeakKeyDictionary()


def catalogue() -> list[KindInfo]:
    """Describes every kind, in order of name. Each description is computed once."""
    for kind in set(KINDS.values()).difference(_entries):
        _entries[kind] = _entry(kind)
    return [_entries[kind] for _, kind in sorted(KINDS.items())]


def _entry(kind: Kind) -> KindInfo:
    return {
        "name": kind.name,
        "className": kind.cls.__name__,
        "family": kind.family,
        "help": _summary(kind),
        "options": list(kind.options),
        "defaults": {name: format_value(value) for name, value in kind.defaults.items()},
        "example": format_options(kind.example),
        "inferred": kind.reads[0] if kind.reads else None,
        "ranks": _ranks(kind),
    }


def _ranks(kind: Kind) -> list[int]:
    if not re.search(r"\dd$", kind.name):
        return []
    return [2, 3] if kind.name.endswith("batchnorm1d") else [len(kind.inputs[0])]


def _summary(kind: Kind) -> str:
    """The first paragraph of the class's own docstring, without its Sphinx markup."""
    text = inspect.cleandoc(vars(kind.cls).get("__doc__") or "").partition("\n\n")[0]
    text = re.sub(r"(:\w+:)?`+~?([^`<]*?)\s*(<[^`]*>)?`+_*", r"\2", text)
    return " ".join(text.split()) or kind.torch_name
