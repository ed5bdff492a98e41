"""Checks a tree and gives it one spelling: kinds by short name, options by name, rows named."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from workbench.catalog.kind import Kind
from workbench.catalog.registry import kind_named
from workbench.rows.errors import TableError, blame, suggest
from workbench.rows.options import same
from workbench.rows.row import SHARED, Row, child_names, join

_RESERVED: dict[str, tuple[type, ...]] = {
    "@training": (bool,),
    "@frozen": (list, tuple),
    "@nonpersistent": (list, tuple),
    "@tied": (dict,),
    "@attributes": (dict,),
    "@hooks": (dict,),
    "@none": (dict,),
    "@children": (bool,),
}


def resolve(row: Row, path: str = "") -> Row:
    with blame(path):
        kind = kind_named(row.module)
        module = kind.name if kind else SHARED if row.module.lower() == SHARED else row.module
        row = replace(row, module=module)
        if row.origin and row.origin.module != module:
            row = _without_old_module(row, kind)
        with blame(column="options"):
            row = _with_bound_options(row, kind)
        names = _names(row, kind)
    children = (
        resolve(replace(child, name=name), join(path, name))
        for child, name in zip(row.children, names, strict=True)
    )
    return replace(row, children=tuple(children))


def carried_options(options: Mapping[str, Any], kind: Kind | None) -> dict[str, Any]:
    """The options that still mean something once a row has become another kind."""
    known = {"@training", *(kind.options if kind else ())}
    return {key: value for key, value in options.items() if key in known}


def _without_old_module(row: Row, kind: Kind | None) -> Row:
    """Only the module cell was edited: what the others still hold of the old module goes."""
    origin = row.origin
    assert origin
    inherited = {k for k, v in row.options.items() if same(v, origin.options.get(k, ...))}
    stale = inherited - carried_options(row.options, kind).keys()
    old_ids = set(origin.tensor_ids.values())
    return replace(
        row,
        options={key: value for key, value in row.options.items() if key not in stale},
        parms={k: t for k, t in (row.parms or {}).items() if id(t) not in old_ids},
        buffers={k: t for k, t in (row.buffers or {}).items() if id(t) not in old_ids},
        origin=None,
    )


def _with_bound_options(row: Row, kind: Kind | None) -> Row:
    plain = row.plain_options
    reserved = {key: value for key, value in row.options.items() if key not in plain}
    for key, value in reserved.items():
        if key not in _RESERVED:
            raise TableError(f"There is no reserved option {key!r}{suggest(key, _RESERVED)}")
        if not isinstance(value, _RESERVED[key]):
            raise TableError(f"{key} must be a {_RESERVED[key][0].__name__}, not {value!r}.")
    if kind:
        options = kind.bind(row.args, plain, row.origin.options if row.origin else {})
        return replace(row, options=options | reserved, args=())
    if row.module == SHARED:
        paths = [*row.args, *plain.values()]
        if len(paths) != 1 or plain.keys() - {"path"} or isinstance(paths[0], list | tuple | dict):
            cause = (
                "A shared row takes one option, such as path='encoder.0'. Edit that row instead."
            )
            raise TableError(cause)
        return replace(row, options={"path": str(paths[0])}, args=())
    return row


def _names(row: Row, kind: Kind | None) -> list[str]:
    if not row.children:
        return []
    if row.module == SHARED or (kind and not (kind.container or row.options.get("@children"))):
        first = row.children[0]
        raise TableError(
            f"{row.module} cannot hold other rows, but {first.name or first.module!r} is one level "
            "below it. To group rows, put them under a sequential.",
            column="depth",
        )
    if issubclass(kind.cls if kind else row.origin.cls if row.origin else object, nn.ModuleList):
        return [str(position) for position in range(len(row.children))]
    for child in row.children:
        if "." in child.name:
            raise TableError(f"A child's name cannot hold a dot: {child.name!r}.", column="name")
    return child_names(row.children)
