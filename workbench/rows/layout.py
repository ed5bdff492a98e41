"""What a definition file holds besides the model: a title, the user's columns, other sheets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self


@dataclass(frozen=True, eq=False, repr=False)
class Layout:
    """A definition file as it was read, so that it can be written in the same form."""

    suffix: str
    # The cells of all its lines, the title's too. Lines are counted from 1.
    lines: Sequence[Sequence[str]]
    header_line: int
    # Each column's key: one of the table's own names, or the user's heading.
    columns: Sequence[str]
    # The lines that hold the model's rows.
    row_lines: frozenset[int] = frozenset()
    # For a text file: all the text above the header, the separator and the line ending.
    title: str = ""
    delimiter: str = ","
    newline: str = "\n"
    encoding: str = "utf-8"
    # For a workbook: the whole file, and the name of the sheet that holds the table.
    workbook: bytes = b""
    sheet: str = ""


@dataclass(frozen=True)
class Notes:
    """One row's cells in the user's own columns, and the place in a file that the row came from."""

    cells: Mapping[str, Any] = field(default_factory=dict)
    layout: Layout | None = None
    line: int | None = None


class TableNotes(dict[str, Any]):
    """The notes of a DataFrame's rows, by the paths that the rows had when it was made.

    It is an empty dict, because `to_parquet` writes a DataFrame's `attrs` as JSON.
    """

    def __init__(self, by_path: Mapping[str, Notes]) -> None:
        super().__init__()
        self.by_path = by_path

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # pandas copies a DataFrame's `attrs` deeply in each operation.
