"""A row's cells as the short text that people read and type."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from workbench.catalog.kind import Kind
from workbench.catalog.registry import KINDS
from workbench.rows.cells import Tensors
from workbench.rows.options import format_options, is_literal
from workbench.rows.row import Row

_LONGEST_VALUE = 200


@dataclass(frozen=True)
class Label:
    module: str
    options: str
    parms: str
    buffers: str


def describe(row: Row) -> Label:
    kind = KINDS.get(row.module)
    return Label(
        module=short_name(row.module),
        options=format_options(typeable_options(row), _unnamed(kind, row) if kind else ()),
        parms=repr(Tensors(row.parms or {})),
        buffers=repr(Tensors(row.buffers or {})),
    )


def _unnamed(kind: Kind, row: Row) -> tuple[str, ...]:
    """The leading options that read well without their names: the required sizes."""
    return tuple(
        takewhile(
            lambda name: (
                name in kind.required
                and kind.options[name].positional
                and not isinstance(row.options[name], dict)
            ),
            kind.options,
        )
    )


def short_name(module: str) -> str:
    """A foreign class without its package."""
    return module.rpartition(".")[2]


def typeable_options(row: Row) -> dict[str, Any]:
    """The options that belong in a text cell. A foreign row's others stay as they are, unseen."""
    if row.module in KINDS:
        return row.plain_options
    return {
        key: value
        for key, value in row.plain_options.items()
        if key.isidentifier()
        and not key.startswith("_")
        and is_literal(value)
        and len(repr(value)) <= _LONGEST_VALUE
    }
