"""Places a model's rows among the user's own lines and columns, in the order of their file."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from workbench.rows import sheet
from workbench.rows.columns import DEFINITION, PATH, is_unnamed
from workbench.rows.layout import Layout, Notes

PLAIN = Layout("", [DEFINITION], 1, DEFINITION)


class Entry(NamedTuple):
    """One line below the header. Without `cells` it is not a row, and is copied unchanged."""

    # The line of the layout that it comes from.
    line: int | None
    cells: Mapping[str, Any] | None = None
    path: str = ""


@dataclass(frozen=True)
class Arrangement:
    """The columns and lines to write, whatever the file's format."""

    layout: Layout
    # By key, each column's position in the layout, or None for one that is new.
    columns: Mapping[str, int | None]
    entries: Sequence[Entry]

    def heading(self, key: str) -> str:
        if self.columns[key] is None:
            return "" if is_unnamed(key) else key
        return self.original(self.layout.header_line, key)

    def original(self, line: int | None, key: str) -> str:
        """A cell as the file had it."""
        at, cells = self.columns[key], self.layout.lines[line - 1] if line else ()
        return cells[at] if at is not None and at < len(cells) else ""

    def is_unchanged(self, entry: Entry, key: str) -> bool:
        """Whether a cell is the user's, and still what the file had in that line."""
        if entry.cells is None:
            return True
        was = sheet.unescape(key, self.original(entry.line, key).strip())
        return key not in DEFINITION and entry.cells.get(key, "") == was


def arrange(rows: Mapping[str, Sequence[Any]], notes: Sequence[Notes | None]) -> Arrangement:
    """Lay rows out for writing. `rows` has the four cells by path, and `notes` the same order."""
    layout = next((each.layout for each in notes if each and each.layout), PLAIN)
    own_keys = dict.fromkeys(key for each in notes if each for key in each.cells)
    entries = []
    for (path, cells), each in zip(rows.items(), notes, strict=True):
        line = each.line if each and each.layout is layout else None
        values = {PATH: path} if PATH not in own_keys else {}
        values |= {**(each.cells if each else {}), **dict(zip(DEFINITION, cells, strict=True))}
        entries.append(Entry(line, values, path))
    # The shapes that pandas wrote for the tensors would go stale.
    columns: dict[str, int | None] = {
        key: at for at, key in enumerate(layout.columns) if key not in ("parms", "buffers")
    }
    columns |= {key: None for key in (*DEFINITION, *own_keys) if key not in columns}
    return Arrangement(layout, columns, _with_other_lines(entries, layout))


def _with_other_lines(rows: Sequence[Entry], layout: Layout) -> list[Entry]:
    """Add the lines that are not rows, such as headings. Each stays above the next kept row."""
    left = {entry.line for entry in rows}
    above: defaultdict[int | None, list[Entry]] = defaultdict(list)
    waiting: list[Entry] = []
    for line in range(layout.header_line + 1, len(layout.lines) + 1):
        if line not in layout.row_lines:
            waiting.append(Entry(line))
        elif line in left:
            above[line], waiting = waiting, []
    return [*(each for row in rows for each in (*above.pop(row.line, ()), row)), *waiting]
