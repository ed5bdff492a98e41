"""Rejoins options that were typed into a CSV without quotes, and so were split at their commas."""

import re
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

from workbench.catalog.registry import kind_named
from workbench.errors import Line, TableError
from workbench.rows.columns import COLUMNS, as_options, is_note_heading, is_word
from workbench.rows.extent import require_rows
from workbench.rows.options import brief_repr
from workbench.rows.row import is_position

_CELL = re.compile(r'( *)("(?:[^"]|"")*+"|[^,\r\n]*)(,|\r\n?|\n|\Z)')
# No kind takes as many options. It bounds the work on a line of very many cells.
_MAX_PIECES = 64


class _CellStyle(NamedTuple):
    """How a cell was typed, which the csv module does not report."""

    has_space: bool
    has_quotes: bool


def rejoined(
    text: str, lines: Sequence[list[str]], header: int, keys: list[str]
) -> list[list[str]]:
    """The `lines` of `text`, each with its options in one cell. An unclear line is refused."""
    if "options" not in keys:
        return list(lines)
    width, result = len(lines[header]), list(lines[: header + 1])
    # A program writes as many cells in each line as in the header, and quotes what needs it.
    is_regular = all(len(cells) == width for cells in lines[header:] if any(cells))
    is_typed = "@format" not in text
    if is_regular and not is_typed and keys[-1] == "options":
        return list(lines)
    require_rows(sum(any(map(str.strip, cells)) for cells in lines[header + 1 :]))
    styles = list(_cell_styles(text))
    positions = _positions(lines[header + 1 :], keys.index("depth"))
    for number, cells in enumerate(lines[header + 1 :], header + 1):
        line = _TypedLine(cells, styles[number], keys, width, Line(number + 1))
        result.append(line.rejoined(is_regular=is_regular))
        if is_typed:
            line.require_name(result[-1], next(positions))
    return result


class _TypedLine:
    """One line below the header, with the evidence on where its options end."""

    def __init__(
        self, cells: list[str], typed: list[_CellStyle], keys: list[str], width: int, number: Line
    ) -> None:
        self._cells, self._typed, self._keys, self._number = cells, typed, keys, number
        self._start, self._surplus = keys.index("options"), len(cells) - width

    def rejoined(self, *, is_regular: bool) -> list[str]:
        """The cells with the options in one. `is_regular` says all lines are equally wide."""
        cells, start, last = self._cells, self._start, len(self._keys) - 1
        if len(cells) <= start + 1:
            return cells
        if start == last:
            return [*cells[:start], self._joined(len(cells))]
        end = start + 1
        if cells[start].strip() and not self._typed[start].has_quotes:
            while end < min(len(cells), start + _MAX_PIECES) and self._continues_options(
                end, is_regular
            ):
                end += 1
        if end > start + 1 and any(key in COLUMNS for key in self._keys[start + 1 :]):
            raise self._unclear(start + 1)
        cells = [*cells[:start], self._joined(end), *cells[end:]]
        if is_note_heading(self._keys[last]) and any(cells[last + 1 :]):  # Commas in a note.
            return [*cells[:last], ", ".join(filter(None, cells[last:]))]
        return cells

    def require_name(self, cells: list[str], position: int) -> None:
        """Refuse a line such as `1,maxpool2d,3,2`, where 3 may be the name or an option."""
        at = self._start - 1
        if self._keys[at] != "name" or len(cells) <= at + 1 or self._typed[at + 1].has_quotes:
            return
        name, options = cells[at].strip(), cells[at + 1].strip()
        is_suspect = is_position(name) and name != str(position) and options[:1].isdigit()
        if is_suspect and self._is_accepted(f"{name}, {options}"):
            cause = (
                f"{name} could be its name or its first option. Leave the name's cell empty with "
                "one more comma, or put quotes around the options."
            )
            raise TableError(cause, row=self._number, column="name")

    def _continues_options(self, at: int, is_regular: bool) -> bool:
        """Whether the cell at this position continues the options before it."""
        before, cell, typed = self._joined(at), self._cells[at].strip(), self._typed[at]
        if sum(map(before.count, "([{")) > sum(map(before.count, ")]}")):
            return True
        if not cell or (typed.has_quotes and not typed.has_space):
            return False
        opens = sum(map(cell.count, "([{")) > sum(map(cell.count, ")]}"))
        if not (found := as_options(cell)):
            return opens and any(map(as_options, map(self._joined, self._ends_after(at))))
        fits = self._is_accepted(self._joined(at + 1))
        # As in `1,pool,p,3, stride=1`, where only the options have spaces after their commas.
        is_set_off = typed.has_space and not self._typed[1].has_space
        is_surplus = at - self._start <= self._surplus
        if is_word(found):
            if not fits or (self._typed[at - 1].has_space and not typed.has_space):
                return False
            if is_set_off and is_surplus:
                return True
            # Only some words are an option's values, and a kind's options do not say which.
            if is_set_off or is_surplus or at > self._start + 1:
                raise self._unclear(at)
            return False
        if is_surplus or (is_set_off and (fits or found[1])):
            return True
        if found[1]:
            is_unclear = fits or not is_regular
        else:
            heading = self._keys[self._start + 1]
            is_unclear = fits and (is_note_heading(heading) or not is_regular)
        if is_unclear:
            raise self._unclear(at)
        return False

    def _ends_after(self, at: int) -> range:
        return range(at + 2, min(len(self._cells), at + _MAX_PIECES) + 1)

    def _joined(self, end: int) -> str:
        first, *rest = (cell.strip() for cell in self._cells[self._start : end])
        return ", ".join([first, *filter(None, rest)])

    def _is_accepted(self, text: str) -> bool:
        """Whether the row's kind takes these options. A foreign class may take any."""
        at = self._keys.index("module")
        kind = kind_named(self._cells[at].strip()) if at < len(self._cells) else None
        if not (found := as_options(text)):
            return False
        if kind is None:
            return True
        args, named = found
        # Later cells may still give the options that are required.
        lacking = {name: kind.example[name] for name in kind.required[len(args) :] if kind.example}
        try:
            given = {kind.option_name(key): value for key, value in named.items() if key[0] != "@"}
            kind.bind(args, lacking | given, {})
        except TableError:
            return False
        return True

    def _unclear(self, at: int) -> TableError:
        cell, heading = brief_repr(self._cells[at].strip()), self._keys[self._start + 1]
        cause = (
            f"{cell} could be an option or stand under {heading!r}. Put quotes around the options."
        )
        return TableError(cause, row=self._number, column="options")


def _cell_styles(text: str) -> Iterator[list[_CellStyle]]:
    """How each cell of each line was typed."""
    line = []
    for match in _CELL.finditer(text):
        line.append(_CellStyle(bool(match[1]), match[2].startswith('"')))
        if match[3] != ",":
            yield line
            line = []


def _positions(lines: Sequence[Sequence[str]], depth_column: int) -> Iterator[int]:
    """Each line's position among its siblings."""
    counters: dict[int, Iterator[int]] = {}
    for cells in lines:
        text = "".join(cells[depth_column : depth_column + 1]).strip().removesuffix(".0")
        depth = int(text) if text.isdecimal() and len(text) < 9 else -2
        counters.pop(depth + 1, None)
        yield next(counters.setdefault(depth, count()))
