"""Rows from a grid of text, as a spreadsheet saves it or puts it on the clipboard."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

from workbench.errors import Line, TableError
from workbench.rows import limits
from workbench.rows.columns import (
    DEFINITION,
    OPTIONS_HEADINGS,
    column_keys,
    require_names,
    user_columns,
)
from workbench.rows.extent import require_rows
from workbench.rows.frame import flat_rows, is_row, nest
from workbench.rows.row import Row

Lines = Sequence[Sequence[str]]
# Each line's number, and its cells by column.
Records = list[tuple[Line, dict[str, str]]]

_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def escape(cell: str) -> str:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unescape(column: str, cell: str) -> str:
    """Remove the apostrophe that `escape` added."""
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
    """Refuse a sheet with too many lines or cells."""
    fix = "Keep only the model's table in it."
    if lines > limits.MAX_LINES:
        raise limits.exceeded(f"It has {lines:,} lines or more", limits.MAX_LINES, fix)
    if cells > limits.MAX_CELLS:
        raise limits.exceeded(f"It has {cells:,} cells or more", limits.MAX_CELLS, fix)


def count_lines(text: str) -> int:
    return text.count("\n") + text.count("\r") - text.count("\r\n")


def require_closed_quotes(text: str, delimiter: str, first_line: int = 1) -> None:
    """Refuse a quote that is never closed, at its own line.

    A CSV reader takes all up to the next quote for one cell, and fails only there, if at all.
    """
    edge = f"{re.escape(delimiter)}\r\n"
    # The groups are a quoted cell's text, its closing quote, and whatever wrongly follows that.
    quoted = rf'(?<![^{edge}]) *+"([^"]*+(?:""[^"]*+)*+)("?)([^{edge}]*)'
    for cell in re.finditer(quoted, text) if '"' in text else ():
        if not cell[2] or (cell[3].strip() and count_lines(cell[1])):
            line = Line(first_line + count_lines(text[: cell.start()]))
            raise TableError("A quote is never closed, or the text is cut off.", row=line)


def split(text: str, delimiter: str) -> list[list[str]]:
    """The cells of each line of CSV text."""
    require_size(count_lines(text), text.count(delimiter))
    require_closed_quotes(text, delimiter)
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    try:
        return list(reader)
    except csv.Error as error:
        cause = f"A quote is misplaced, or one of a pair is missing ({error})."
        raise TableError(cause, row=Line(reader.line_num)) from None


def find_header(lines: Lines, required: set[str]) -> int | None:
    """The first line that names the `required` columns. Whatever stands above it is a title."""
    names = ({cell.strip().lower() for cell in line} for line in lines)
    return next((index for index, found in enumerate(names) if required <= found), None)


def header_keys(header: Sequence[str], required: Sequence[str] = ("depth", "module")) -> list[str]:
    """The columns' keys, as far as the last one that has a heading."""
    last = max(at for at, heading in enumerate(header) if heading.strip())
    return column_keys(header[: last + 1], required)


def read_rows(lines: Lines, start: int, keys: Sequence[str]) -> tuple[Records, list[str]]:
    """The lines from `start` on that are rows, and the keys of the user's own columns."""
    require_rows(sum(any(map(str.strip, line)) for line in lines[start:]))
    header = [cell.strip().lower() for cell in lines[start - 1][: len(keys)]] if start else None
    typed = []
    for number, line in enumerate(lines[start:], start + 1):
        cells = [cell.strip() for cell in line]
        is_fence = "".join(cells) == "```"  # The end of a table that was copied out of Markdown.
        if is_fence or [cell.lower() for cell in cells[: len(keys)]] == header:
            continue
        if any(cells[len(keys) :]):
            cause = "It has more cells than the header. Put quotes around the options."
            raise TableError(cause, row=Line(number))
        if is_row(record := dict(zip(keys, line, strict=False))):
            typed.append((Line(number), record if "depth" in keys else record | {"depth": "1"}))
    own = user_columns(keys, typed)
    records = [(n, {k: unescape(k, c.strip()) for k, c in cells.items()}) for n, cells in typed]
    require_names(records)
    _restore_positions([record for _, record in records if record.get("name")])
    return records, own


def _restore_positions(named: list[dict[str, str]]) -> None:
    """Turn names such as `1.0` back into `1`. pandas reads a column of positions as floats."""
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
    others = ("depth", "name", *OPTIONS_HEADINGS)
    headers = (find_header(lines, {"module", other}) for other in others)
    if (header := next((found for found in headers if found is not None), None)) is not None:
        records, _ = read_rows(lines, header + 1, header_keys(lines[header], ["module"]))
    else:
        margin = min(next(i for i, cell in enumerate(line) if cell.strip()) for line in filled)
        has_depth = any(line[margin].strip()[:1].isdigit() for line in filled)
        keys = header_keys([*[""] * margin, *DEFINITION[not has_depth :]], ["module"])
        records, _ = read_rows(lines, 0, keys)
    flat = flat_rows(records)
    return flat[0].depth, nest(flat)
