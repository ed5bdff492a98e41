"""Rows as tab-separated text, which is how spreadsheets copy and paste."""

import csv
import io

from workbench.rows.errors import TableError
from workbench.rows.frame import DEFINITION, flat_rows, nest
from workbench.rows.row import Row


def parse_rows(text: str) -> tuple[int, list[Row]]:
    """The first row's depth, and the trees in pasted text.

    Without a header the columns are depth, module, name and options, of which depth may be left
    out. With one they may come in any order, and whatever stands above it is passed over.
    """
    try:
        lines = list(csv.reader(io.StringIO(text.lstrip("\ufeff"), newline=""), delimiter="\t"))
    except csv.Error as error:
        raise TableError(f"Cannot read the pasted text: {error}.") from None
    # A leading apostrophe is how a spreadsheet is told that a cell is no formula.
    lines = [[_unescape(cell.strip()) for cell in line] for line in lines if "".join(line).strip()]
    if not lines:
        raise TableError("There are no rows to paste.")
    header, lines = _split_header(lines)
    table = [{"depth": 1, **dict(zip(header, line, strict=False))} for line in lines]
    flat = flat_rows(table)
    return flat[0][0], nest(flat)


def _unescape(cell: str) -> str:
    return cell[1:] if cell[:2] in ("'=", "'+", "'-", "'@") and cell.count("'") % 2 else cell


def _split_header(lines: list[list[str]]) -> tuple[list[str], list[list[str]]]:
    for position, line in enumerate(lines):
        header = [cell.lower() for cell in line]
        if "module" in header and (len(header) == 1 or len({*header} & {*DEFINITION}) > 1):
            return header, lines[position + 1 :]
    margin = min(next(i for i, cell in enumerate(line) if cell) for line in lines)
    has_depth = any(line[margin][:1].isdigit() for line in lines)
    return [""] * margin + list(DEFINITION if has_depth else DEFINITION[1:]), lines
