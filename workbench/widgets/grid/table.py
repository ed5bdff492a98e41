"""Keeps the grid's rows in step with the model."""

from collections.abc import Callable, Sequence

from workbench.catalog.graph import Graph
from workbench.catalog.wiring import neighbours
from workbench.editing.model_index import IndexUpdate, ModelIndex
from workbench.editing.widths.size_constraints import find_fix
from workbench.rows.row import ancestors, join
from workbench.session.session import Session
from workbench.session.view import Snapshot
from workbench.widgets.grid.changes import Changes
from workbench.widgets.grid.records import records, statistics_cells, total_cells
from workbench.widgets.grid.widget import Grid
from workbench.widgets.protocol.grid import RowDetails


class Table:
    """Owns the grid widget, and sends it the rows with their shapes, statistics and marks."""

    def __init__(
        self, session: Session, snapshot: Callable[[dict[str, str]], Snapshot | None]
    ) -> None:
        """`snapshot` returns the statistics to show, given the rows' keys by path."""
        self.grid = Grid().add_class("wb-grid-area")
        # The rows' keys, by path.
        self.keys: dict[str, str] = {}
        # The path of the first row at which the forward pass fails.
        self.problem: str | None = None
        self._session, self._snapshot = session, snapshot
        self._changes = Changes()
        self._step = session.view.step
        # The badges and verdicts of the checks, by key.
        self._marks: dict[str, RowDetails] = {}
        self._links: dict[str, RowDetails] = {}

    def paths(self, keys: Sequence[str]) -> list[str]:
        return [record["path"] for record in map(self.grid.record, keys) if record]

    def show(self, index: ModelIndex) -> bool:
        """Send all rows. Returns whether any of the table's cells or shapes has changed."""
        session, root, shapes = self._session, index.rows[0], index.shapes
        self.keys = session.row_keys(root)
        self.problem = next(iter(shapes["problem"].dropna().index), None)
        fix = None if self.problem is None else find_fix(session.trace())
        snapshot, has_example = self._snapshot(self.keys), session.view.example is not None
        shown = records(root, self.keys, shapes, snapshot, fix, has_example=has_example)
        differs = self._changes.update(index.rows, shown, is_edit=self._is_new_step())
        self.grid.stale = bool(snapshot and snapshot.stale)
        self.grid.show(
            [
                {**r, **self._changes.marks(r["key"]), **self._marks.get(r["key"], {})}
                for r in shown
            ],
            self._changes.edited,
        )
        self._show_history()
        return differs

    def show_update(self, update: IndexUpdate) -> bool:
        """Send only the rows of an edited submodel. Returns False if their keys have changed."""
        view, keys = self._session.view, self._session.row_keys(update.root)
        index, paths, order = view.index, update.paths, list(self.keys.values())
        if index is None or [keys[path] for path in paths] != order[update.span]:
            return False
        self.keys = dict(zip(index.paths, order, strict=True))
        snapshot, has_example = self._snapshot(self.keys), view.example is not None
        shown = records(update.root, keys, update.shapes, snapshot, None, has_example=has_example)
        shown, was_marked = shown[-len(paths) :], self._changes.marked
        self._changes.update(update.rows, shown, is_edit=self._is_new_step(), is_whole=False)
        cells: dict[str, RowDetails] = {record["key"]: record for record in shown}
        for at in (index.positions[path] for path in ancestors(paths[0])):
            cells[order[at]] = total_cells(index.rows[at], index.shapes.iloc[at].to_dict())
        for key in {*cells, *was_marked}:
            cells[key] = cells.get(key, {}) | self._changes.marks(key)
        self.grid.stale = bool(snapshot and snapshot.stale)
        self.grid.patch(cells, self._changes.edited)
        self._show_history()
        return True

    def show_statistics(self, snapshot: Snapshot | None) -> None:
        self.grid.stale = bool(snapshot and snapshot.stale)
        self.grid.patch(statistics_cells(self.grid.records, snapshot))

    def show_marks(self, marks: dict[str, RowDetails]) -> None:
        old, self._marks = self._marks, marks
        blank: RowDetails = {"badges": None, "verdict": None}
        self.grid.patch({key: blank | marks.get(key, {}) for key in (*old, *marks)})

    def show_neighbours(self, paths: Sequence[str]) -> None:
        """In a graph, mark the rows that feed the selected one, and those that it feeds."""
        old, self._links, index = self._links, {}, self._session.view.index
        if index and len(paths) == 1 and paths[0]:
            parent, _, name = paths[0].rpartition(".")
            if isinstance(graph := index.rows[index.positions[parent]].live, Graph):
                inputs, outputs = neighbours(graph, name)
                self._links |= {self.keys[join(parent, row)]: {"link": "feeds"} for row in inputs}
                self._links |= {self.keys[join(parent, row)]: {"link": "fed"} for row in outputs}
        self.grid.patch({key: self._links.get(key, {"link": None}) for key in (*old, *self._links)})

    def _show_history(self) -> None:
        view = self._session.view
        self.grid.can_undo, self.grid.can_redo = view.can_undo, view.can_redo

    def _is_new_step(self) -> bool:
        step, self._step = self._step, self._session.view.step
        return step != self._step
