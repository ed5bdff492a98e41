"""Between the row tree and the flat forms that users hold: DataFrames and lists of rows."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch

from workbench.rows.cells import Cell, Options, Tensors
from workbench.rows.errors import TableError, blame, suggest
from workbench.rows.options import Parsed, is_literal, named_options, parse_options
from workbench.rows.row import Row, walk

DEFINITION = ("depth", "module", "name", "options")
COLUMNS = (*DEFINITION, "parms", "buffers")

Spec = pd.DataFrame | Sequence[Sequence[Any]]


def to_frame(root: Row, *, state: bool = True) -> pd.DataFrame:
    paths, depths, rows = zip(*walk(root), strict=True)
    memo: dict[int, Any] = {}

    def own_options(row: Row) -> Options:
        # A list that is changed in the table must not change in the model.
        items = {k: copy.deepcopy(v, memo) if is_literal(v) else v for k, v in row.options.items()}
        return Options(items, row.origin)

    columns: dict[str, Any] = {
        "depth": depths,
        "module": [row.module for row in rows],
        "name": [row.name for row in rows],
        "options": [own_options(row) for row in rows],
    }
    if state:
        columns["parms"] = [Tensors(row.parms or {}, row.origin) for row in rows]
        columns["buffers"] = [Tensors(row.buffers or {}, row.origin) for row in rows]
    return pd.DataFrame(columns, index=pd.Index(paths, name="path"))


def from_spec(spec: Spec) -> Row:
    """The tree of a whole table, which has one root at depth 0."""
    flat = flat_rows(records(spec))
    for position, (depth, _) in enumerate(flat):
        if (depth == 0) != (position == 0):
            cause = (
                "Only the first row may have depth 0. To chain models, put them under a sequential."
                if position
                else f"The first row is the root, so its depth must be 0, not {depth}."
            )
            raise TableError(cause, row=position, column="depth")
    return nest(flat)[0]


def nest(flat: Sequence[tuple[int, Row]]) -> list[Row]:
    """Trees from rows with depths. The first row's depth is the top level."""
    top = flat[0][0]
    levels: list[list[Row]] = [[]]

    def close_below(level: int) -> None:
        while len(levels) > level + 1:
            children = tuple(levels.pop())
            levels[-1][-1] = replace(levels[-1][-1], children=children)

    previous = top
    for position, (depth, row) in enumerate(flat):
        if not top <= depth <= previous + 1:
            cause = f"Its depth is {depth}, but here it can only be {top} to {previous + 1}."
            raise TableError(cause, row=position, column="depth")
        if depth > previous:
            levels.append([])
        close_below(depth - top)
        levels[-1].append(row)
        previous = depth
    close_below(0)
    return levels[0]


def records(spec: Spec) -> list[dict[str, Any]]:
    if isinstance(spec, pd.DataFrame):
        return _frame_records(spec)
    if not isinstance(spec, list | tuple):
        raise TableError(
            "A table is a DataFrame or a list of rows (depth, module[, name[, options]]), "
            f"not a {type(spec).__name__}."
        )
    for position, cells in enumerate(spec):
        if not (isinstance(cells, list | tuple) and 2 <= len(cells) <= len(COLUMNS)):
            raise TableError("A row is (depth, module[, name[, options]]).", row=position)
    return [dict(zip(COLUMNS, cells, strict=False)) for cells in spec]


def _frame_records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    headers = [str(header).strip().lower() for header in frame.columns]
    for column in COLUMNS:
        if headers.count(column) > 1:
            raise TableError(f"The table has {headers.count(column)} columns named {column!r}.")
    for column in ("depth", "module"):
        if column not in headers:
            raise TableError(f"The table has no column {column!r}; it has {list(frame.columns)}.")
    # Other columns are the user's own business, unless one is a slip for a column that is missing.
    missing = [column for column in COLUMNS if column not in headers]
    for header in headers:
        if header not in COLUMNS and (hint := suggest(header, missing, cutoff=0.85)) != ".":
            raise TableError(f"The table has an unknown column {header!r}{hint}")
    rows = frame.itertuples(index=False, name=None)
    return [dict(zip(headers, cells, strict=True)) for cells in rows]


def flat_rows(table: Iterable[Mapping[str, Any]]) -> list[tuple[int, Row]]:
    """Each record as a depth and a childless row. Empty records are passed over."""
    flat = []
    for position, cells in enumerate(table):
        if not all(_is_empty(cells.get(column)) for column in DEFINITION):
            with blame(position):
                flat.append((parse_depth(cells.get("depth")), _row(cells)))
    if not flat:
        raise TableError("The table has no rows.")
    return flat


def _row(cells: Mapping[str, Any]) -> Row:
    module = cells.get("module")
    if not isinstance(module, str) or _is_empty(module):
        cause = f"The module must be text such as 'conv2d', not {module!r}."
        raise TableError(cause, column="module")
    with blame(column="options"):
        args, options = read_options(cells.get("options"))
    origins = (cell.origin for cell in cells.values() if isinstance(cell, Cell))
    return Row(
        module=module.strip(),
        name=_name(cells.get("name")),
        options=options,
        args=args,
        parms=_tensors(cells, "parms"),
        buffers=_tensors(cells, "buffers"),
        origin=next(origins, None),
    )


def _is_empty(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return bool(pd.api.types.is_scalar(cell) and pd.isna(cell))


def parse_depth(cell: Any) -> int:
    try:
        depth = float(cell)
    except (TypeError, ValueError):
        depth = -1.0
    if depth < 0 or not depth.is_integer():
        raise TableError(f"A depth is a whole number from 0 up, not {cell!r}.", column="depth")
    return int(depth)


def _name(cell: Any) -> str:
    if isinstance(cell, str):
        return cell.strip()
    if _is_empty(cell):
        return ""
    # pandas reads a column of positions as floats, because the root's name is missing.
    if isinstance(cell, Real) and float(cell).is_integer():
        return str(int(float(cell)))
    raise TableError(f"A name is text, not {cell!r}. Options go in the next cell.", column="name")


def read_options(cell: Any) -> Parsed:
    """Positional and named options from whatever an options cell may hold."""
    if _is_empty(cell):
        return (), {}
    if isinstance(cell, str):
        return parse_options(cell)
    if isinstance(cell, Mapping):
        return (), named_options(cell)
    if isinstance(cell, list | tuple):
        return tuple(cell), {}
    if isinstance(cell, Real):
        return (cell,), {}
    raise TableError(f"Options are a dict, a list or text, not a {type(cell).__name__}.")


def _tensors(cells: Mapping[str, Any], column: str) -> dict[str, torch.Tensor] | None:
    if column not in cells:
        return None
    cell = cells[column]
    # Text is what is left of this column after `to_csv`: shapes, but no values.
    if _is_empty(cell) or isinstance(cell, str):
        return {}
    if isinstance(cell, Mapping) and all(
        isinstance(name, str) and isinstance(value, torch.Tensor | np.ndarray)
        for name, value in cell.items()
    ):
        return {k: v if isinstance(v, torch.Tensor) else torch.tensor(v) for k, v in cell.items()}
    raise TableError(f"The {column} cell must be a dict of tensors by name.", column=column)
