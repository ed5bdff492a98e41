"""Between the row tree and the flat forms that users hold: DataFrames and lists of rows."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from workbench.rows.cells import Cell, Options, Tensors
from workbench.rows.errors import TableError, blame, suggest
from workbench.rows.extent import require_depth, require_path, require_rows
from workbench.rows.options import Parsed, brief_repr, is_literal, named_options, parse_options
from workbench.rows.row import Row, walk
from workbench.rows.values import require_plain

DEFINITION = ("depth", "module", "name", "options")
COLUMNS = (*DEFINITION, "parms", "buffers")


class Placed(NamedTuple):
    """A row without its children, its depth, and the position or line to name in an error."""

    place: int
    depth: int
    row: Row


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


def tree(flat: Sequence[Placed]) -> Row:
    """The tree of a whole table, which has one root at depth 0."""
    for index, (place, depth, _) in enumerate(flat):
        if (depth == 0) != (index == 0):
            cause = (
                "Only the first row may have depth 0. To chain models, put them under a sequential."
                if index
                else f"The first row is the root, so its depth must be 0, not {depth}."
            )
            raise TableError(cause, row=place, column="depth")
    return nest(flat)[0]


def nest(flat: Sequence[Placed]) -> list[Row]:
    """Trees from rows with depths. The first row's depth is the top level."""
    top = flat[0].depth
    levels: list[list[Row]] = [[]]

    def close_below(level: int) -> None:
        while len(levels) > level + 1:
            children, parent = levels.pop(), levels[-1][-1]
            levels[-1][-1] = replace(parent, children=(*parent.children, *children))

    previous = top
    for place, depth, row in flat:
        if not top <= depth <= previous + 1:
            cause = f"Its depth is {depth}, but here it can only be {top} to {previous + 1}."
            raise TableError(cause, row=place, column="depth")
        require_depth(depth, place)
        if depth > previous:
            levels.append([])
        close_below(depth - top)
        levels[-1].append(row)
        previous = depth
    close_below(0)
    return levels[0]


def from_frame(frame: pd.DataFrame) -> list[Placed]:
    headers = column_names(frame.columns)
    require_rows(int(frame.iloc[:, headers.index("module")].count()))
    rows = frame.itertuples(index=False, name=None)
    return flat_rows(enumerate(dict(zip(headers, cells, strict=True)) for cells in rows))


def column_names(header: Iterable[Any]) -> list[str]:
    headers = [str(name).strip().lower() for name in header]
    for column in COLUMNS:
        if headers.count(column) > 1:
            raise TableError(f"The table has {headers.count(column)} columns named {column!r}.")
    for column in ("depth", "module"):
        if column not in headers:
            raise TableError(f"The table has no column {column!r}; it has {headers}.")
    # Other columns are the user's own business, unless one is a slip for a column that is missing.
    missing = [column for column in COLUMNS if column not in headers]
    for name in dict.fromkeys(headers):
        if name not in COLUMNS and (hint := suggest(name, missing, cutoff=0.85)) != ".":
            raise TableError(f"The table has an unknown column {name!r}{hint}")
    return headers


def flat_rows(table: Iterable[tuple[int, Mapping[str, Any]]]) -> list[Placed]:
    """Rows from numbered records of cells. Empty records are passed over."""
    flat = []
    for place, cells in table:
        if not all(_is_empty(cells.get(column)) for column in DEFINITION):
            with blame(place):
                flat.append(Placed(place, parse_depth(cells.get("depth")), _row(cells)))
            require_rows(len(flat))
    if not flat:
        raise TableError("The table has no rows.")
    return flat


def _row(cells: Mapping[str, Any]) -> Row:
    module = cells.get("module")
    if not isinstance(module, str) or _is_empty(module):
        cause = f"The module must be text such as 'conv2d', not {brief_repr(module)}."
        raise TableError(cause, column="module")
    origins = (cell.origin for cell in cells.values() if isinstance(cell, Cell))
    origin = next(origins, None)
    with blame(column="options"):
        args, options = read_options(cells.get("options"), origin.options if origin else {})
    if isinstance(name := cells.get("name"), str):
        require_path(name)
    return Row(
        module=module.strip(),
        name=name if origin and isinstance(name, str) else _name(name),
        options=options,
        args=args,
        parms=_tensors(cells, "parms"),
        buffers=_tensors(cells, "buffers"),
        origin=origin,
    )


def _is_empty(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return bool(pd.api.types.is_scalar(cell) and pd.isna(cell))


def parse_depth(cell: Any) -> int:
    try:
        depth = float(cell.replace(",", ".") if isinstance(cell, str) else cell)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        depth = -1.0
    if depth < 0 or not depth.is_integer():
        cause = f"A depth is a whole number from 0 up, not {brief_repr(cell)}."
        raise TableError(cause, column="depth")
    return int(depth)


def _name(cell: Any) -> str:
    if isinstance(cell, str):
        return cell.strip()
    if _is_empty(cell):
        return ""
    # pandas reads a column of positions as floats, because the root's name is missing.
    with suppress(OverflowError):
        if isinstance(cell, Real) and float(cell).is_integer():
            return str(int(float(cell)))
    cause = f"A name is text, not {brief_repr(cell)}. Options go in the next cell."
    raise TableError(cause, column="name")


def read_options(cell: Any, as_read: Mapping[str, Any] | None = None) -> Parsed:
    """Positional and named options from whatever an options cell may hold.

    The values `as_read` are a model's own attributes, which may be of any size.
    """
    if _is_empty(cell):
        return (), {}
    if isinstance(cell, str):
        return parse_options(cell)
    if isinstance(cell, Mapping):
        for key, value in (named := named_options(cell)).items():
            if not (as_read and as_read.get(key) is value):
                require_plain([value])
        return (), named
    if isinstance(cell, list | tuple | Real):
        require_plain(args := tuple(cell) if isinstance(cell, list | tuple) else (cell,))
        return args, {}
    raise TableError(f"Options are a dict, a list or text, not a {type(cell).__name__}.")


def split_spec(spec: Sequence[Any]) -> tuple[str, str, tuple[Any, ...], dict[str, Any]]:
    """The parts of ktorch's `(kind, optional name, positional values…, optional dict)`."""
    module, *rest = spec
    name = rest.pop(0) if rest and isinstance(rest[0], str) else ""
    named = named_options(rest.pop()) if rest and isinstance(rest[-1], Mapping) else {}
    require_plain([*rest, *named.values()])
    return module.strip(), name, tuple(rest), named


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
