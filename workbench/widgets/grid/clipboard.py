"""Remembers the rows that were copied in the grid, for pasting them with their weights."""

from collections.abc import Sequence
from typing import Unpack

from workbench.editing.edits.draft import Edit
from workbench.rows.row import Row
from workbench.rows.sheet import parse_clipboard
from workbench.widgets.grid.gestures import PasteRows, PasteTable
from workbench.widgets.protocol.grid import Place


class Clipboard:
    """The system's clipboard has only text, which holds no weights and no foreign attributes."""

    def __init__(self) -> None:
        self._words: list[str] = []
        self._rows: Sequence[Row] = ()

    def copy(self, text: str, rows: Sequence[Row]) -> None:
        self._words, self._rows = text.split(), rows

    def paste(self, text: str, onto_root: bool, **place: Unpack[Place]) -> Edit:
        """The edit that pastes the text. `PasteArguments` describes the arguments."""
        depth, rows = parse_clipboard(text)
        if onto_root and depth == 0 and len(rows) == 1:
            return PasteTable(rows[0])
        return PasteRows(self._rows if text.split() == self._words else rows, place)
