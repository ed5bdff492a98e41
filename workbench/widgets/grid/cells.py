"""Turns the text of a module or an options cell into edits, on one row or on several."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from workbench.catalog.kind import Kind
from workbench.catalog.registry import KINDS, kind_named
from workbench.editing.edits.draft import Edit
from workbench.editing.edits.options import SetOptions
from workbench.editing.edits.structure import Replace
from workbench.errors import TableError, blame
from workbench.model.resolve import carried_options
from workbench.rows.options import format_options, parse_options, same
from workbench.rows.row import SHARED, Row, is_within
from workbench.rows.wires import unwired, value_names, wires_in
from workbench.session.labels import typeable_options
from workbench.widgets.protocol.grid import TypedCells

# A kind, perhaps with its options: `linear`, `linear 4, 3`, or `Linear(4, 3)` as torch prints it.
_MODULE_CELL = re.compile(r"([^\s(]*)\s*(?:\((.*)\)|(.+))?", re.DOTALL)


def split_module(text: str) -> tuple[str, str | None]:
    match = _MODULE_CELL.fullmatch(text.strip())
    assert match
    if not match[1]:
        raise TableError("Type a kind, such as linear or conv2d.", column="module")
    return match[1], match[2] or match[3]


def suggested_options(module_text: str, row: Row | None) -> str:
    """The text to start from when a newly typed module turns out to need options."""
    module, inline = split_module(module_text)
    if inline is not None or row is None or kind_named(module) is None:
        return inline or ""
    return format_options(_inherited_options(row, module))


def _inherited_options(row: Row, module: str) -> dict[str, Any]:
    """The row's options that another kind can take over."""
    return carried_options(row.plain_options if row.module in KINDS else {}, kind_named(module))


def module_edits(rows: Mapping[str, Row], cells: TypedCells, follow: bool) -> Iterator[Edit]:
    """The edits for a typed module. Rows of that kind keep their weights, and take its options."""
    module, inline = split_module(cells["module"])
    text, kind = cells.get("options", inline), kind_named(module)
    name = kind.name if kind else module
    others = [path for path, row in rows.items() if row.module != name]
    if "" in others and len(rows) > 1 and not (kind and kind.container):
        cause = f"The selection includes the root, so one {name} would replace the whole model."
        raise TableError(f"{cause} Filter or select the rows to replace.", column="module")
    # Only a container takes over the children of the row that it replaces.
    lost = set() if kind and kind.container else {p for p in rows if _is_below(p, others)}
    for options, paths in groupby(
        (path for path in others if path not in lost),
        lambda path: (_inherited_options(rows[path], module) or None) if text is None else text,
    ):
        yield Replace(list(paths), module, options)
    for path, row in rows.items():
        if text is not None and row.module == name and path not in lost:
            yield options_edit([path], path, row, text, follow, is_whole=True)


def options_edit(
    paths: Sequence[str], path: str, row: Row, text: str, follow: bool, *, is_whole: bool = False
) -> Edit:
    """The edit that sets, on all of `paths`, the options that `text` changes in `row` at `path`.

    Text that was typed together with a module `is_whole`: it describes the row anew.
    """
    with blame(path, "options"):
        args, named = parse_options(text)
        wires = wires_in(row.options)
        typed = {side: value_names(named.pop(side)) for side in wires if side in named}
        kind = KINDS.get(row.module)
        # Text without the row's sizes was typed over the cell, and did not delete the rest of it.
        sizes = typeable_options(row).keys() & kind.required if kind else set()
        if not is_whole and kind and named and not args and sizes - _names(kind, named):
            changes = named
        else:
            changes = _changes(row, args, named)
    changes |= {side: names for side, names in typed.items() if names != wires[side]}
    return SetOptions(paths, changes, follow)


def _changes(row: Row, args: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
    """What the text leaves out is reset on a kind, and stays on a foreign row."""
    kind = KINDS.get(row.module)
    if kind and kind.to_columns and not kind.options:
        return named  # A parmdict's options are tensors, under any names.
    if kind:
        current, shown = row.plain_options, unwired(typeable_options(row))
        staying = {k: v for k, v in current.items() if k not in shown and k in kind.required}
        given = {*list(kind.options)[: len(args)], *_names(kind, named)}
        if kind.reads and (size := kind.reads[0]) in current.keys() - given:
            staying[size] = current[size]
        left_out = {name: kind.defaults.get(name) for name in shown}
        named = left_out | kind.bind(args, staying | named, current)
    elif row.module == SHARED and args:
        return {"path": args[0]}
    elif args:
        raise TableError("A foreign row's options are its attributes, so each needs its name.")
    return {k: v for k, v in named.items() if k not in row.options or not same(v, row.options[k])}


def _names(kind: Kind, named: Mapping[str, Any]) -> set[str]:
    """Torch's names for the options. An unknown one is left for `bind` or `set` to refuse."""
    names = set()
    for key in named:
        with suppress(TableError):
            names.add(kind.option_name(key))
    return names


def _is_below(path: str, others: Sequence[str]) -> bool:
    return any(is_within(path, other) for other in others if other != path)
