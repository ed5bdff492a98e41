"""Keeps the grid's rows in step with the model."""

from collections.abc import Callable, Sequence
from weakref import ref

import pandas as pd

from workbench.catalog.graph import Graph
from workbench.catalog.wiring import neighbours
from workbench.editing.widths.size_constraints import find_fix
from workbench.rows.row import ancestors, join
from workbench.session.model_index import ModelIndex
from workbench.session.session import Session, Snapshot
from workbench.widgets.grid.changes import Changes
from workbench.widgets.grid.records import records, statistics_cells, total_cells
from workbench.widgets.protocol.grid import RowDetails
from workbench.widgets.views import Grid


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
        self._step = ref(session.history.current)
        # The badges and verdicts of the checks, by key.
        self._marks: dict[str, RowDetails] = {}
        self._links: dict[str, RowDetails] = {}

    def paths(self, keys: Sequence[str]) -> list[str]:
        return [record["path"] for record in map(self.grid.record, keys) if record]

    def show(self, shapes: pd.DataFrame) -> bool:
        """Returns whether any of the table's cells or shapes has changed."""
        session, rows, trace = self._session, self._session.rows(), self._session.trace()
        survey = session.survey = ModelIndex(rows, shapes, trace)
        self.keys = session.keys.of(rows)
        self.problem = next(iter(shapes["problem"].dropna().index), None)
        fix = None if self.problem is None else find_fix(trace)
        snapshot, has_example = self._snapshot(self.keys), session.example is not None
        shown = records(rows, self.keys, shapes, snapshot, fix, has_example=has_example)
        differs = self._changes.update(survey.rows, shown, is_edit=self._is_new_step())
        self.grid.stale = bool(snapshot and snapshot.stale)
        self.grid.show(
            [{**r, **self._changes.marks(r["key"]), **self._marks.get(r["key"], {})} for r in shown]
        )
        return differs

    def show_excerpt(self) -> bool:
        """Just the rows around the last edit, if that was made in an excerpt."""
        session, survey = self._session, self._session.survey
        if survey is None or survey.news is None:
            return False
        (extent, root, shapes), survey.news = survey.news, None
        span, keys = slice(extent.start, extent.stop), session.keys.of(root)
        paths, order = survey.paths[span], list(self.keys.values())
        if [keys[path] for path in paths] != order[span]:
            return False
        self.keys = dict(zip(survey.paths, order, strict=True))
        snapshot, has_example = self._snapshot(self.keys), session.example is not None
        shown = records(root, keys, shapes, snapshot, None, has_example=has_example)[-len(paths) :]
        unmarked = self._changes.marked
        self._changes.update(survey.rows[span], shown, is_edit=self._is_new_step(), is_whole=False)
        cells: dict[str, RowDetails] = {record["key"]: record for record in shown}
        for path in ancestors(paths[0]):
            at = survey.index[path]
            cells[order[at]] = total_cells(survey.rows[at], survey.shapes.iloc[at].to_dict())
        for key in {*cells, *unmarked}:
            cells[key] = cells.get(key, {}) | self._changes.marks(key)
        self.grid.stale = bool(snapshot and snapshot.stale)
        self.grid.patch(cells)
        return True

    def show_figures(self, snapshot: Snapshot | None) -> None:
        self.grid.stale = bool(snapshot and snapshot.stale)
        self.grid.patch(statistics_cells(self.grid.records, snapshot))

    def show_marks(self, marks: dict[str, RowDetails]) -> None:
        old, self._marks = self._marks, marks
        blank: RowDetails = {"badges": None, "verdict": None}
        self.grid.patch({key: blank | marks.get(key, {}) for key in (*old, *marks)})

    def show_neighbours(self, paths: Sequence[str]) -> None:
        """In a graph, mark the rows that feed the selected one, and those that it feeds."""
        old, self._links, survey = self._links, {}, self._session.survey
        if survey and len(paths) == 1 and paths[0]:
            parent, _, name = paths[0].rpartition(".")
            if isinstance(graph := survey.rows[survey.index[parent]].live, Graph):
                inputs, outputs = neighbours(graph, name)
                self._links |= {self.keys[join(parent, row)]: {"link": "feeds"} for row in inputs}
                self._links |= {self.keys[join(parent, row)]: {"link": "fed"} for row in outputs}
        self.grid.patch({key: self._links.get(key, {"link": None}) for key in (*old, *self._links)})

    def _is_new_step(self) -> bool:
        step, self._step = self._step, ref(self._session.history.current)
        return step() is not self._step()
