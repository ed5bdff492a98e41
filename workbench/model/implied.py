"""Implied rows: the children that a kind makes itself. A table may list them, or omit them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from workbench.catalog.kind import Kind, Unreadable
from workbench.catalog.registry import KINDS
from workbench.errors import TableError
from workbench.model.read import read
from workbench.rows.options import format_options, format_value, same
from workbench.rows.row import Row, plain, walk


def is_settled(row: Row) -> bool:
    """Whether the row was read from a live model, and still has its options and children."""
    listed = {child.name for child in row.children}
    return bool(
        row.cls and row.origin and not row.has_new_options and listed >= {*row.origin.children}
    )


def blueprint(kind: Kind, options: Mapping[str, Any]) -> tuple[Row, ...]:
    """The rows that a kind makes for these options, without tensors."""

    def definition(row: Row) -> Row:
        origin = None if row.module in KINDS else row.origin
        children = tuple(map(definition, row.children))
        if (own := KINDS.get(row.module)) and own.to_options:
            row = replace(row, options={**row.options, **own.to_options(row)})
        return replace(row, parms={}, buffers={}, children=children, origin=origin, is_copy=True)

    return tuple(map(definition, read(kind.blank(options), defaults=True).children))


def complete(kind: Kind, row: Row, made: Sequence[Row]) -> tuple[Row, ...]:
    """The listed children, plus the omitted ones, with edits of the parent's options applied."""
    before = made
    if row.origin and row.has_new_options:
        before = blueprint(kind, plain(row.origin.options))
    return _merge(row.children, before, made, fill=True)


def _merge(
    listed: Sequence[Row], before: Sequence[Row], after: Sequence[Row], *, fill: bool
) -> tuple[Row, ...]:
    """Apply to the `listed` rows the change from the kind's rows `before` an edit to those `after`.

    With `fill`, rows that are not listed are added.
    """
    given, old, new = ({row.name: row for row in rows} for rows in (listed, before, after))
    order = [*new, *given] if fill else [*given, *new]
    merged = []
    for name in dict.fromkeys(order):
        row, was, now = given.get(name), old.get(name), new.get(name)
        if now and ((not row and (fill or not was)) or (was and was.module != now.module)):
            merged.append(now)
        elif row and was and now and row.module == now.module:
            merged.append(_with_changed_options(row, was, now))
        elif row and (now or not was):
            merged.append(row)
    return tuple(merged)


def _with_changed_options(row: Row, was: Row, now: Row) -> Row:
    changes = {k: v for k, v in now.options.items() if not same(v, was.options.get(k, ...))}
    row = replace(row, options={**row.options, **changes})
    if (kind := KINDS.get(row.module)) and kind.implied:
        return row  # Its own children are updated when it is resolved.
    # Layers that were removed from a list stay removed, unless all of them are omitted.
    return replace(
        row, children=_merge(row.children, was.children, now.children, fill=not row.children)
    )


def require_agreement(kind: Kind, row: Row, module: nn.Module) -> None:
    """Refuse a definition in which a row's options contradict all the rows listed below it.

    Unlike a table that was read from a model, text does not show which of the two was edited.
    """
    if row.origin or not row.children or any(child.is_copy for child in row.children):
        return
    try:
        asked = kind.read_options(kind.blank(row.plain_options), defaults=True)
        found = kind.read_options(module, defaults=True)
    except Unreadable:
        return
    for name in (name for name in asked if not same(asked[name], found[name])):
        if _children_match(kind, asked, asked | {name: found[name]}, module):
            says, has = (format_options({name: options[name]}) for options in (asked, found))
            raise TableError(
                f"It has {says}, but the rows below it are those of {has}. "
                "Make them agree, or delete the rows below to have them made anew.",
                column="options",
            )


def _children_match(
    kind: Kind, asked: Mapping[str, Any], other: Mapping[str, Any], module: nn.Module
) -> bool:
    """Whether `module` is as `other` makes it, wherever `asked` makes other rows than that."""
    try:
        one, two, actual = (
            _child_options(kind.blank(asked)),
            _child_options(kind.blank(other)),
            _child_options(module),
        )
    except TableError:
        return True  # The two sets of options are incompatible.
    return all(actual.get(key) == two.get(key) for key in one | two if one.get(key) != two.get(key))


def _child_options(module: nn.Module) -> dict[tuple[str, str], str]:
    """Each option of each row below the module, as text."""
    _, *rows = walk(read(module, defaults=True))
    cells = ((path, {"": row.module, **row.plain_options}) for path, _, row in rows)
    return {(path, name): format_value(v) for path, options in cells for name, v in options.items()}
