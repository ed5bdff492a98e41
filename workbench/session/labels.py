"""A row's cells as the short text that people read and type."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from workbench.catalog.kind import Kind
from workbench.catalog.registry import KINDS
from workbench.rows.cells import Tensors
from workbench.rows.options import format_options, is_literal
from workbench.rows.row import Row
from workbench.rows.wires import wires_in

_LONGEST_VALUE = 200


@dataclass(frozen=True)
class Label:
    """A row's cells as text."""

    module: str
    options: str
    parms: str
    buffers: str


def describe(row: Row) -> Label:
    kind, options = KINDS.get(row.module), typeable_options(row)
    return Label(
        module=short_name(row.module),
        options=format_options(options, _unnamed(kind, options) if kind else ()),
        parms=repr(Tensors(row.parms or {})),
        buffers=repr(Tensors(row.buffers or {})),
    )


def _unnamed(kind: Kind, options: dict[str, Any]) -> tuple[str, ...]:
    """The leading options that read well without their names: the required sizes."""

    def is_size(name: str) -> bool:
        is_plain = name in options and not isinstance(options[name], dict)
        return is_plain and name in kind.required and kind.options[name].positional

    return tuple(takewhile(is_size, kind.options))


def short_name(module: str) -> str:
    """A foreign class without its package."""
    return module if module in KINDS else module.rpartition(".")[2]


def typeable_options(row: Row) -> dict[str, Any]:
    """The options that can be shown and typed as text. An edit leaves the others as they are."""
    if row.module in KINDS:
        shown = {key: value for key, value in row.plain_options.items() if is_literal(value)}
        return shown | wires_in(row.options)
    return wires_in(row.options) | {
        key: value
        for key, value in row.plain_options.items()
        if key.isidentifier()
        and not key.startswith("_")
        and is_literal(value)
        and len(repr(value)) <= _LONGEST_VALUE
    }
