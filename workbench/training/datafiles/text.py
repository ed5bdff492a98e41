"""CSV and TSV, as people and spreadsheets write them."""

import csv
import io
import re
from collections import Counter
from itertools import islice
from pathlib import Path

import pandas as pd

from workbench.errors import TableError, first_line
from workbench.rows.sheet import read_text, require_closed_quotes
from workbench.training.datafiles.columns import NUMBER, TOO_LITTLE, Columns, with_text


def read_delimited(file: Path) -> Columns:
    text = read_text(file)
    delimiter = max(";\t|,", key=lambda each: _usual_width(_head(text, each)))
    line, header = _header(head := _head(text, delimiter))
    header += [""] * (max(map(len, head)) - len(header))
    body = "".join(islice(io.StringIO(text, newline=None), line, None))
    require_closed_quotes(body, delimiter, line + 1)
    try:
        cells = pd.read_csv(
            io.StringIO(body),
            sep=delimiter,
            names=range(len(header)),
            skip_blank_lines=False,
            skipinitialspace=True,
            keep_default_na=False,
            na_values=[""],
            low_memory=False,
        )
    except ValueError as error:
        raise TableError(f"Counting from below the header: {first_line(error)}") from None
    if not isinstance(cells.index, pd.RangeIndex):
        raise TableError(f"Line {line + 1} has more cells than the header.")
    cells = with_text(cells.set_axis(cells.index + line + 1).dropna(how="all"))
    texts = list(map(int, cells.select_dtypes(exclude="number").columns))
    if texts:  # A header may stand again further down.
        cells = cells[cells[texts].ne([header[at] for at in texts]).any(axis=1)]
    # The first column without a name is an index.
    for at in (at for at, name in enumerate(header) if at and not name):
        if (is_filled := cells[at].notna() & (cells[at] != "")).any():
            raise TableError(f"Line {is_filled.idxmax()} has a cell in a column that has no name.")
    decimal_commas = delimiter != "," and _uses_decimal_commas(text, delimiter)
    return Columns(cells, header, "Line {}", decimal_commas=decimal_commas)


def _uses_decimal_commas(text: str, delimiter: str) -> bool:
    def find(mark: str) -> re.Match[str] | None:
        edge = f"{re.escape(delimiter)}\r\n"
        cell = rf'(?<![^{edge}])[ "]*(-?\d*[{mark}]\d+)[ "]*(?![^{edge}])'
        return re.search(cell, text) if mark in text else None

    if (comma := find(",")) and (point := find(".")):
        line = text.count("\n", 0, point.start()) + 1
        raise TableError(
            f"Line {line} has {point[1]}, and the file also has {comma[1]}. Use one decimal mark, "
            "and none between thousands."
        )
    return comma is not None


def _head(text: str, delimiter: str) -> list[list[str]]:
    """The first lines' cells. Each line is read alone, since a title may hold a stray quote."""
    lines = islice(io.StringIO(text[: 2**22], newline=None), 50)
    readers = (csv.reader([line], delimiter=delimiter, skipinitialspace=True) for line in lines)
    return [[cell.strip() for cell in next(reader)] for reader in readers]


def _usual_width(head: list[list[str]]) -> tuple[int, int]:
    """How many lines have the commonest number of filled cells above one, and that number."""
    widths = Counter(sum(map(bool, cells)) for cells in head)
    return max(((lines, width) for width, lines in widths.items() if width > 1), default=(0, 0))


def _header(head: list[list[str]]) -> tuple[int, list[str]]:
    """The header's line and cells. A title above it has fewer cells, and an index has no name."""
    width = max(_usual_width(head)[1], 2)
    for line, cells in enumerate(head, 1):
        names = list(filter(None, cells))
        if len(names) + (cells[:1] == [""]) >= width and len(names) > 1:
            # pandas counts the columns that have no names.
            numbers = [n for n in names if NUMBER.fullmatch(n) and not n.isdecimal()]
            counted = [int(n[:20]) for n in names if n.isdecimal()]
            if counted != list(range(len(counted))):
                numbers += map(str, counted)
            if len(numbers) * 2 >= len(names):
                raise TableError(f"Line {line} has numbers where the header should be.")
            return line, list(cells)
    raise TableError(TOO_LITTLE)
