"""A definition's cells in an XLSX workbook. openpyxl is imported on use."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

from workbench.rows import sheet
from workbench.rows.errors import TableError, first_line
from workbench.rows.frame import DEFINITION

_MAX_CELL = 32_767


def write(lines: dict[str, list[Any]], path: Path) -> None:
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    workbook = Workbook()
    page = workbook.worksheets[0]
    page.title, page.freeze_panes = "model", "A2"
    page.append(DEFINITION)
    for number, (row_path, (depth, *texts)) in enumerate(lines.items(), 2):
        page.cell(number, 1, depth)
        for column, text in enumerate(texts, 2):
            if len(text) > _MAX_CELL or ILLEGAL_CHARACTERS_RE.search(text):
                raise TableError("It has text that no XLSX cell can hold. Use .csv.", row=row_path)
            # The text format keeps a name such as 01 as it is when someone types it.
            page.cell(number, column, sheet.escape(text) or None).number_format = "@"
    for letter, width in zip("ABCD", (7, 24, 18, 90), strict=True):
        page.column_dimensions[letter].width = width
    workbook.save(path)


def unpacked_size(path: Path) -> int:
    """As the archive declares it. `sheets` refuses one that holds more."""
    with _blame_damage(), ZipFile(path) as archive:
        return sum(part.file_size for part in archive.infolist())


def sheets(path: Path) -> Iterator[sheet.Lines]:
    """Read as a stream: otherwise openpyxl makes every cell up to the farthest, and of a merge."""
    from openpyxl import load_workbook

    with path.open("rb") as file:
        with _blame_damage():
            with ZipFile(file) as archive:
                # Only these are unpacked piece by piece, which stops at the declared size.
                methods = {part.compress_type for part in archive.infolist()}
                if methods - {ZIP_STORED, ZIP_DEFLATED} or archive.testzip():
                    raise BadZipFile("A part of it is not what the archive declares.")
            books = [load_workbook(file, read_only=True, data_only=only) for only in (True, False)]
        count = cells = 0
        for computed, typed in zip(*(book.worksheets for book in books), strict=True):
            lines = []
            for line in _lines(computed, typed):
                count, cells = count + 1, cells + len(line)
                sheet.require_size(count, cells)
                lines.append(line)
            yield lines


def _lines(computed: Any, typed: Any) -> Iterator[list[str]]:
    with _blame_damage():
        # A sheet may declare any size, even one that leaves some of its cells out.
        computed.reset_dimensions()
        typed.reset_dimensions()
        for results, formulas in zip(computed.values, typed.values, strict=True):
            # A formula that no spreadsheet has computed stands as its text, and is refused as that.
            yield [
                str(result) if result is not None else "" if formula is None else str(formula)
                for result, formula in zip(results, formulas, strict=True)
            ]


@contextmanager
def _blame_damage() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A damaged archive fails in zlib, zipfile, XML or openpyxl.
        raise TableError(f"It is no XLSX workbook, or is cut off: {first_line(error)}") from error
