"""Keeps the grid's rows in step with the model."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import ref

import pandas as pd

from workbench.catalog.graph import Graph
from workbench.catalog.wiring import neighbours
from workbench.editing.widths.size_constraints import find_fix
from workbench.rows.row import ancestors, join
from workbench.session.model_index import ModelIndex
from workbench.session.session import Session, Snapshot
from workbench.widgets.grid.changes import Changes
from workbench.widgets.grid.records import figure_cells, records, total_cells
from workbench.widgets.views import Grid


class Table:
    def __init__(
        self, session: Session, snapshot: Callable[[dict[str, str]], Snapshot | None]
    ) -> None:
        """`snapshot` gives the figures to show, for the rows with these keys."""
        self.grid = Grid().add_class("wb-grid-area")
        # By path.
        self.keys: dict[str, str] = {}
        # The first row that has one.
        self.problem: str | None = None
        self._session, self._snapshot = session, snapshot
        self._changes = Changes()
        self._step = ref(session.history.current)
        # By key, the cells that the checks have added.
        self._marks: dict[str, dict[str, Any]] = {}
        self._links: dict[str, str] = {}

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
        marks = ({**self._changes.marks(r["key"]), **self._marks.get(r["key"], {})} for r in shown)
        self.grid.show([record | more for record, more in zip(shown, marks, strict=True)])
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
        cells = {record["key"]: record for record in shown}
        for path in ancestors(paths[0]):
            at = survey.index[path]
            cells[order[at]] = total_cells(survey.rows[at], survey.shapes.iloc[at].to_dict())
        for key in {*cells, *unmarked}:
            cells[key] = {**cells.get(key, {}), **self._changes.marks(key)}
        self.grid.stale = bool(snapshot and snapshot.stale)
        self.grid.patch(cells)
        return True

    def show_figures(self, snapshot: Snapshot | None) -> None:
        self.grid.stale = bool(snapshot and snapshot.stale)
        self.grid.patch(figure_cells(self.grid.records, snapshot))

    def show_marks(self, marks: dict[str, dict[str, Any]]) -> None:
        old, self._marks = self._marks, marks
        blank = {"badges": None, "verdict": None}
        self.grid.patch({key: blank | marks.get(key, {}) for key in (*old, *marks)})

    def show_neighbours(self, paths: Sequence[str]) -> None:
        """In a graph, mark the rows that feed the selected one, and those that it feeds."""
        old, self._links, survey = self._links, {}, self._session.survey
        if survey and len(paths) == 1 and paths[0]:
            parent, _, name = paths[0].rpartition(".")
            if isinstance(graph := survey.rows[survey.index[parent]].live, Graph):
                for link, rows in zip(("feeds", "fed"), neighbours(graph, name), strict=True):
                    self._links |= {self.keys[join(parent, row)]: link for row in rows}
        self.grid.patch({key: {"link": self._links.get(key)} for key in (*old, *self._links)})

    def _is_new_step(self) -> bool:
        step, self._step = self._step, ref(self._session.history.current)
        return step() is not self._step()
