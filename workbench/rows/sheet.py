"""Rows from a grid of text, as a spreadsheet saves it or puts it on the clipboard."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

from workbench.rows import limits
from workbench.rows.errors import Line, TableError
from workbench.rows.extent import require_rows
from workbench.rows.frame import DEFINITION, column_names, flat_rows, nest
from workbench.rows.row import Row

Lines = Sequence[Sequence[str]]
# Each line's number, and its cells by column.
Records = list[tuple[Line, dict[str, str]]]

_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def escape(cell: str) -> str:
    """A leading apostrophe is how a spreadsheet is told that a cell is no formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def _unescape(column: str, cell: str) -> str:
    # Among options an apostrophe may open a string, and then it has a partner.
    quoted = column == "options" and cell.count("'") % 2 == 0
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) and not quoted else cell


def read_text(path: Path) -> str:
    try:
        text = path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:  # UTF-16 without a byte-order mark passes for UTF-8 full of these.
        raise TableError('It is not UTF-8 text. Save it as UTF-8; in Excel, as "CSV UTF-8".')
    return text


def require_size(lines: int, cells: int = 0) -> None:
    fix = "Keep only the model's table in it."
    if lines > limits.MAX_LINES:
        raise limits.exceeded(f"It has {lines:,} lines or more", limits.MAX_LINES, fix)
    if cells > limits.MAX_CELLS:
        raise limits.exceeded(f"It has {cells:,} cells or more", limits.MAX_CELLS, fix)


def count_lines(text: str) -> int:
    return text.count("\n") + text.count("\r") - text.count("\r\n")


def split(text: str, delimiter: str) -> list[list[str]]:
    require_size(count_lines(text), text.count(delimiter))
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    try:
        return list(reader)
    except csv.Error as error:
        cause = f"A quote is misplaced or never closed, or the text is cut off ({error})."
        raise TableError(cause, row=Line(reader.line_num)) from None


def find_header(lines: Lines, required: set[str]) -> int | None:
    """The first line that names the `required` columns. Whatever stands above it is a title."""
    names = ({cell.strip().lower() for cell in line} for line in lines)
    return next((index for index, found in enumerate(names) if required <= found), None)


def read_below(lines: Lines, header: int, *, split_at_commas: bool = False) -> Records:
    return _rows(lines, header + 1, column_names(lines[header]), split_at_commas)


def _rows(lines: Lines, start: int, columns: list[str], split_at_commas: bool) -> Records:
    columns = columns[: max(at for at, name in enumerate(columns) if name) + 1]
    require_rows(sum(any(map(str.strip, line)) for line in lines[start:]))
    records = []
    for number, line in enumerate(lines[start:], start + 1):
        cells = [cell.strip() for cell in line]
        if "".join(cells) == "```":  # The end of a table that was copied out of Markdown.
            continue
        if any(extra := cells[len(columns) :]):
            # Options that were typed into a text editor without quotes fall apart at their commas.
            if not (split_at_commas and columns[-1] == "options"):
                cause = "It has more cells than the header. Put quotes around the options."
                raise TableError(cause, row=Line(number))
            cells[len(columns) - 1] += "".join(f", {cell}" for cell in extra if cell)
        if [cell.lower() for cell in cells[: len(columns)]] != columns:  # A repeated header.
            record = {c: _unescape(c, cell) for c, cell in zip(columns, cells, strict=False)}
            records.append(
                (
                    Line(number),
                    record if "depth" in columns or not any(cells) else record | {"depth": "1"},
                )
            )
    _mend_positions([record for _, record in records if record.get("name")])
    return records


def _mend_positions(named: list[dict[str, str]]) -> None:
    """Through pandas, a column of positions comes back as floats, as the root has no name."""
    if all(re.fullmatch(r"\d+\.0", record["name"]) for record in named):
        for record in named:
            record["name"] = record["name"].removesuffix(".0")


def parse_clipboard(text: str) -> tuple[int, list[Row]]:
    """The first row's depth, and the trees in pasted text.

    Without a header the columns are depth, module, name and options. Depth may be left out.
    """
    lines = split(text.lstrip("\ufeff"), "\t")
    filled = [line for line in lines if "".join(line).strip()]
    if not filled:
        raise TableError("There are no rows to paste.")
    headers = (find_header(lines, {"module", other}) for other in ("depth", "name", "options"))
    if (header := next((found for found in headers if found is not None), None)) is not None:
        records = _rows(lines, header + 1, [cell.strip().lower() for cell in lines[header]], False)
    else:
        margin = min(next(i for i, cell in enumerate(line) if cell.strip()) for line in filled)
        has_depth = any(line[margin].strip()[:1].isdigit() for line in filled)
        records = _rows(lines, 0, [""] * margin + list(DEFINITION[not has_depth :]), False)
    flat = flat_rows(records)
    return flat[0].depth, nest(flat)
