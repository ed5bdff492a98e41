"""Turns each form in which a model can be given into rows: tables, and ktorch's specs and trees."""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import pandas as pd
from torch import nn

from workbench.catalog.registry import kind_named
from workbench.errors import TableError, blame
from workbench.model.read import read
from workbench.rows.columns import COLUMNS
from workbench.rows.extent import require_extent, require_rows
from workbench.rows.frame import FlatRow, flat_rows, from_frame, parse_depth, split_spec, tree
from workbench.rows.row import SHARED, Origin, Row

Spec = pd.DataFrame | Sequence[Any] | str


def from_spec(spec: Spec) -> Row:
    """The tree of rows for a DataFrame, a list of rows or a nested spec."""
    if isinstance(spec, nn.Module):
        raise TableError("That is a module already. For a copy, use wb.build(wb.table(model)).")
    return tree(placed_rows(spec))


def placed_rows(spec: Spec | nn.Module, modules: list[nn.Module] | None = None) -> list[FlatRow]:
    """The rows with their depths. A spec, a tree or a module is one row, at depth 0.

    The built modules that the spec holds are added to `modules`.
    """
    modules = [] if modules is None else modules
    if isinstance(spec, pd.DataFrame):
        return from_frame(spec)
    if _has_depth(spec):
        spec = [spec]
    if not (isinstance(spec, list | tuple) and (not spec or _has_depth(spec[0]))):
        require_extent(spec, _branches)
        return [FlatRow(0, 0, _tree(spec, modules))]
    require_rows(count := len(spec))
    flat = []
    for position, cells in enumerate(spec):
        with blame(position):
            if not (isinstance(cells, list | tuple) and 2 <= len(cells) <= len(COLUMNS)):
                raise TableError("A row is (depth, module[, name[, options]]), or (depth, spec).")
            if len(cells) == 2 and isinstance(cells[1], list | tuple | nn.Module):
                require_rows(count := count + require_extent(cells[1], _branches) - 1)
                depth = parse_depth(cells[0])
                flat.append(FlatRow(position, depth, _tree(cells[1], modules, is_head=True)))
            else:
                flat += flat_rows([(position, dict(zip(COLUMNS, cells, strict=False)))])
    return flat or flat_rows([])


def _has_depth(cells: Any) -> bool:
    first = cells[0] if isinstance(cells, list | tuple) and cells else None
    return isinstance(first, Real) or (isinstance(first, str) and first.strip().isdecimal())


def _branches(value: Any) -> list[tuple[str, Any]]:
    """The parts that `_tree` would recurse into, for checking the size of a spec beforehand."""
    if not _has_branches(value, is_head=False):
        return []
    parts = value if _has_branches(value[0], is_head=True) else value[1:]
    return [(str(position), part) for position, part in enumerate(parts)]


def _has_branches(value: Any, *, is_head: bool) -> bool:
    is_list = isinstance(value, list | tuple) and len(value) > 0
    return is_list and (not isinstance(value[0], str) or _is_tree(value, is_head))


def _tree(value: Any, modules: list[nn.Module], *, is_head: bool = False) -> Row:
    """The rows of a nested spec. `is_head` says that `value` is the first item of a list."""
    if isinstance(value, nn.Module):
        if any(value is earlier for earlier in modules):
            origin = Origin(SHARED, type(value), {"path": ""}, (), {}, weakref.ref(value))
            return Row(SHARED, options=origin.options, origin=origin)
        modules.append(value)
        row = read(value)  # It takes its new parent's mode.
        return replace(row, options={k: v for k, v in row.options.items() if k != "@training"})
    if isinstance(value, str):
        value = (value,)
    if not (isinstance(value, list | tuple) and value):
        raise TableError(
            "A model is a DataFrame, a list of rows (depth, module[, name[, options]]), or a tree "
            f"[spec, child, …]; not {type(value).__name__}."
        )
    if not _has_branches(value, is_head=is_head):
        module, name, args, options = split_spec(value)
        return Row(module, name, options, args)
    parent = _tree(value[0], modules, is_head=True)
    children = (_tree(child, modules) for child in value[1:])
    return replace(parent, children=(*parent.children, *children))


def _is_tree(value: Sequence[Any], is_head: bool) -> bool:
    """Whether the items after a kind's name are its children, and not its name and options."""
    kind, rest = kind_named(value[0]), value[1:]
    if not (kind and kind.container):
        return False
    if any(isinstance(item, list | tuple | nn.Module) for item in rest):
        return not kind.required
    are_kinds = isinstance(value, list) and all(isinstance(item, str) for item in rest)
    return are_kinds and not (is_head or kind.required)
