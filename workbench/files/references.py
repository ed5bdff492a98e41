"""Keeps a workbook's references pointing at the same rows after the table's lines have moved."""

import re
from collections.abc import Mapping

_ROW = re.compile(r"(\$?[A-Za-z]{0,3}\$?)(\d+)")


class LineMoves:
    """Maps references in the sheet `title` from the old numbers of its lines to the new.

    The table's lines ran from `first` to `last`. `moved` has the new number of each that was kept,
    and `end` is the new number of the last line.
    """

    def __init__(
        self, title: str, first: int, last: int, moved: Mapping[int, int], end: int
    ) -> None:
        self._title, self._first, self._last = title, first, last
        self._moved, self._kept, self._end = moved, set(moved.values()), end

    def formula(self, text: str, *, is_on_sheet: bool) -> str:
        """A formula with its references updated. `is_on_sheet` says it is in the table's sheet."""
        from openpyxl.formula.tokenizer import Token, Tokenizer

        tokens = Tokenizer(text)
        for token in tokens.items:
            if (token.type, token.subtype) == (Token.OPERAND, Token.RANGE):
                sheet, mark, cells = token.value.rpartition("!")
                title = sheet.removeprefix("'").removesuffix("'").replace("''", "'")
                if title == self._title if mark else is_on_sheet:
                    token.value = f"{sheet}{mark}{self.cells(cells) or '#REF!'}"
        return "=" + "".join(token.value for token in tokens.items)

    def cells(self, reference: str) -> str | None:
        """Update a reference such as `E4` or `E2:E9`. It is None if all its lines are gone."""
        ends = [_ROW.fullmatch(part) for part in reference.split(":")]
        corners = [match for match in ends if match]
        if len(corners) != len(ends):  # A name, or whole columns.
            return reference
        top, bottom = int(corners[0][2]), int(corners[-1][2])
        within = range(max(top, self._first), min(bottom, self._last) + 1)
        lines = [self._moved[line] for line in within if line in self._moved]
        lines += [line for line in (top, bottom) if line < self._first]
        lines += [line + self._end - self._last for line in (top, bottom) if line > self._last]
        if not lines:
            return None
        start, stop = min(lines), max(lines)
        # A range in the table, such as a total's, takes in the new rows at its lower end.
        while top < bottom and within and stop < self._end and stop + 1 not in self._kept:
            stop += 1
        pairs = zip(corners, (start, stop), strict=False)
        return ":".join(f"{match[1]}{line}" for match, line in pairs)
