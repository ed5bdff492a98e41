"""A definition as a file that a person can edit and git can diff: CSV, TSV or XLSX."""

import csv
import io
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from workbench.catalog.registry import KINDS
from workbench.engine.encode import encode
from workbench.engine.forwards import names_its_children
from workbench.engine.read import as_definition
from workbench.engine.resolve import FORMAT
from workbench.engine.weights import own_tensors
from workbench.files import workbook
from workbench.rows import limits, sheet
from workbench.rows.errors import Line, TableError, blame
from workbench.rows.frame import DEFINITION, flat_rows, tree
from workbench.rows.options import format_dict, format_options, require_readable
from workbench.rows.row import Row, plain, walk

DELIMITERS = {".csv": ",", ".tsv": "\t"}
SUFFIXES = (*DELIMITERS, ".xlsx")

_MAX_INLINE_VALUES = 10_000
_REQUIRED = {"depth", "module"}

# The default refuses a cell of over 128 kB, which a config with its class labels can be.
csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_DEFINITION_BYTES))


def write(root: Row, path: Path, suffix: str) -> None:
    write_cells(cells(root), path, suffix)


def cells(root: Row) -> dict[str, list[Any]]:
    """By path, each row's depth and its three cells of text."""
    lines: dict[str, list[Any]] = {}
    for row_path, depth, row in walk(encode(as_definition(root), _inline)):
        options = {
            **row.options,
            **_added_tensors(row),
            **_named_children(row),
            **({} if depth else {"@format": FORMAT}),
        }
        lines[row_path] = [depth, row.module, row.name, option_text(replace(row, options=options))]
    return lines


def write_cells(lines: dict[str, list[Any]], path: Path, suffix: str) -> None:
    """What could not be read again is refused."""
    for row_path, (*_, options) in lines.items():
        with blame(row_path):
            require_readable(options)
    if suffix == ".xlsx":
        workbook.write(lines, path)
    else:
        _write_text(lines, path, DELIMITERS[suffix])
    _require_size(path, suffix)


def _require_size(path: Path, suffix: str) -> None:
    size, verb = path.stat().st_size, "has"
    if suffix == ".xlsx" and size <= limits.MAX_DEFINITION_BYTES:
        size, verb = workbook.unpacked_size(path), "unpacks to"
    if size > limits.MAX_DEFINITION_BYTES:
        what, fix = f"The file {verb} {size:,} bytes", "Weights and data belong in other files."
        raise limits.exceeded(what, limits.MAX_DEFINITION_BYTES, fix)


def _write_text(lines: dict[str, list[Any]], path: Path, delimiter: str) -> None:
    # Options always stand in quotes, so that a file which is cut off inside them shows it.
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write(delimiter.join(DEFINITION) + "\n")
        for depth, module, name, options in lines.values():
            cells = [str(depth), *(_quoted(sheet.escape(c), delimiter) for c in (module, name))]
            file.write(delimiter.join([*cells, _quoted(options, delimiter, always=True)]) + "\n")


def _quoted(cell: str, delimiter: str, *, always: bool = False) -> str:
    needed = cell and (always or any(mark in cell for mark in f'{delimiter}"\r\n'))
    return '"' + cell.replace('"', '""') + '"' if needed else cell


def read(path: Path, suffix: str) -> Row:
    return tree(flat_rows(records(path, suffix)))


def records(path: Path, suffix: str) -> sheet.Records:
    _require_size(path, suffix)
    candidates: Iterable[tuple[sheet.Lines, bool]]
    if suffix == ".xlsx":
        candidates = ((lines, False) for lines in workbook.sheets(path))
    else:
        candidates = _read_text(path)
    for lines, split_at_commas in candidates:
        if (header := sheet.find_header(lines, _REQUIRED)) is not None:
            return sheet.read_below(lines, header, split_at_commas=split_at_commas)
    raise TableError("It has no header line that names the columns depth and module.")


def _inline(tensor: Tensor) -> dict[str, Any]:
    if tensor.numel() > _MAX_INLINE_VALUES or tensor.is_meta or tensor.is_complex():
        raise TableError("One of its attributes is a tensor that needs a .safetensors file.")
    values = tensor.detach().to_dense().flatten().tolist()
    return {"@tensor": values, "dtype": tensor.dtype, "shape": tuple(tensor.shape)}


def _added_tensors(row: Row) -> dict[str, list[str]]:
    """Names the tensors that someone added to a kind, so that none goes missing unnoticed."""
    kind = KINDS.get(row.module)
    if (
        not (kind and row.origin and row.origin.tensor_ids)
        or kind.to_options
        or row.has_new_options
    ):
        return {}
    made = own_tensors(kind.blank(plain(row.origin.options)))
    added = [name for name in row.origin.tensor_ids if name not in made]
    return {"@tensors": added} if added else {}


def _named_children(row: Row) -> dict[str, list[str]]:
    """Lets an edit of the file be checked against a `forward` that calls its children by name."""
    names = [child.name for child in row.children]
    is_named = names and row.cls and row.module not in KINDS and names_its_children(row.cls, names)
    return {"@named": names} if is_named else {}


def option_text(row: Row) -> str:
    """Text that starts with nothing which a spreadsheet would take for a formula."""
    args, options = row.args, dict(row.options)
    if not args and next(iter(options), "").startswith("@"):
        return format_dict(options)
    positional = [f"({arg!r})" if repr(arg).startswith("-") else repr(arg) for arg in args]
    return ", ".join(filter(None, [*positional, format_options(options)]))


def _read_text(path: Path) -> list[tuple[sheet.Lines, bool]]:
    text = sheet.read_text(path)
    # The header says what separates the cells. A title above it may hold anything, even a quote.
    sheet.require_size(sheet.count_lines(text))
    lines = io.StringIO(text, newline="").readlines()
    for number, line in enumerate(lines):
        for delimiter in ",;\t|" if "depth" in line.lower() else "":
            sheet.require_size(number, line.count(delimiter))
            cells = [cell.strip().strip('"') for cell in line.split(delimiter)]
            if sheet.find_header([cells], _REQUIRED) is not None:
                body = "\n" * number + "".join(lines[number:])
                table = sheet.split(body, delimiter)
                # What `write` wrote ends in a line break, or at least in a whole line.
                if "@format" in body and body[-1] not in "\r\n" and len(table[-1]) < len(cells):
                    raise TableError("The file is cut off here.", row=Line(len(table)))
                return [(table, delimiter == ",")]
    return []
