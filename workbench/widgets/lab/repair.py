"""Lets the user correct a file that does not build, by editing its rows as text."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any

from workbench.catalog.registry import kind_named
from workbench.errors import TableError
from workbench.rows.columns import DEFINITION
from workbench.rows.frame import parse_depth
from workbench.rows.row import is_within, join
from workbench.widgets.grid.cells import split_module
from workbench.widgets.lab.lines import TextRow
from workbench.widgets.lab.listing import Listing
from workbench.widgets.source import with_bench

_FIRST = "Correct the marked row first. Until then you can type, add rows and delete them."


class RepairView(Listing):
    """An editable grid of text rows, with the first fault marked."""

    def __init__(self, lines: Sequence[TextRow], changed: Callable[[], None]) -> None:
        super().__init__({name: name for name in DEFINITION}, editable=True)
        self._rows = {f"t{at}": line for at, line in enumerate(lines)}
        self._changed = changed
        self._undoable: list[dict[str, TextRow]] = []
        self._redoable: list[dict[str, TextRow]] = []
        # The key of the row at fault, and the depth that is offered for it.
        self._fix = "", ""

    @property
    def lines(self) -> list[TextRow]:
        return list(self._rows.values())

    def show(self, fault: TableError) -> None:
        places = list(self._places())
        at = fault.row if isinstance(fault.row, int) else 0
        if isinstance(fault.row, str):  # It may be an implied row's, which the text leaves out.
            holders = (at for at, (path, _) in enumerate(places) if is_within(str(fault.row), path))
            at = max(holders, key=lambda at: places[at][1], default=0)
        is_there = not isinstance(fault.row, str) or places[at][0] == fault.row
        records = [
            self.record(key, path, depth, line.module, line.name, line.options)
            for (key, line), (path, depth) in zip(self._rows.items(), places, strict=True)
        ]
        records[at]["problem"] = with_bench(fault.cause if is_there else str(fault), None)
        depth, above = places[at][1], kind_named(self.lines[at - 1].module)
        if at and above and not (above.container or above.implied):
            depth = min(depth, max(places[at - 1][1], 1))
        if fault.column == "depth":
            records[at]["fix"] = f"Set the depth to {depth}"
        for record, line in zip(records, self.lines, strict=True):
            record["depth"] = _depth(line, record["depth"])
        self.grid.show(records)
        self._fix = records[at]["key"], str(depth)
        self.select(records[at]["key"])

    def _places(self) -> Iterator[tuple[str, int]]:
        """Each row's path, and the depth that is nearest to its own and possible."""
        branch: list[tuple[str, Iterator[int]]] = []
        for line in self._rows.values():
            depth = min(max(_depth(line, len(branch) - 1), 1), len(branch))
            del branch[depth:]
            position = next(branch[-1][1]) if branch else 0
            path = join(branch[-1][0], line.name or str(position)) if branch else ""
            branch.append((path, count()))
            yield path, depth

    def perform(self, name: str, arguments: Mapping[str, Any]) -> None:
        if name in ("undo", "redo"):
            source, other = (self._undoable, self._redoable)[:: 1 if name == "undo" else -1]
            if not source:
                return
            other.append(self._rows)
            self._rows = source.pop()
        else:
            rows = self._after(name, arguments)
            self._undoable.append(self._rows)
            self._rows, self._redoable = rows, []
        self._changed()

    def _after(self, name: str, arguments: Mapping[str, Any]) -> dict[str, TextRow]:
        if name == "fix":
            key, depth = self._fix
            return self._rows | {key: self._rows[key]._replace(depth=depth)}
        if name == "remove":
            gone = {key for top in arguments["keys"] for key in self._branch(top)}
            if len(gone) == len(self._rows):
                raise TableError("A table needs its root.")
            return {key: line for key, line in self._rows.items() if key not in gone}
        if name != "edit":
            raise TableError(_FIRST)
        key, cells, rows = arguments["key"], dict(arguments["cells"]), dict(self._rows)
        if "module" in cells:
            cells["module"], inline = split_module(cells["module"])
            cells |= {} if inline is None else {"options": inline}
        if key not in rows:
            rows = self._with_new_row(key, **arguments["place"])
        for each in (key, *arguments["others"]):
            rows[each] = rows[each]._replace(**cells)
        return rows

    def _branch(self, key: str) -> list[str]:
        keys, depths = list(self._rows), [depth for _, depth in self._places()]
        start = keys.index(key)
        ends = (at for at in range(start + 1, len(keys)) if depths[at] <= depths[start])
        return keys[start : next(ends, None)]

    def _with_new_row(self, key: str, where: str, anchor: str) -> dict[str, TextRow]:
        items, at = list(self._rows.items()), list(self._rows).index(anchor)
        depth = list(self._places())[at][1] + (where == "into")
        at += 0 if where == "before" else len(self._branch(anchor))
        items.insert(at, (key, TextRow(str(depth), "")))
        return dict(items)


def _depth(line: TextRow, otherwise: int) -> int:
    try:
        return parse_depth(line.depth)
    except TableError:
        return otherwise
