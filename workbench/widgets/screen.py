"""Lays the widgets out, and keeps them in step with the session."""

import logging
from collections.abc import Callable, Mapping
from html import escape
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets
import pandas as pd

from workbench.api.report import Report
from workbench.api.session import Session
from workbench.rows.errors import TableError, describe_row, first_line
from workbench.rows.row import find
from workbench.widgets import charts
from workbench.widgets.gestures import Gestures
from workbench.widgets.inspector import Inspector
from workbench.widgets.records import records
from workbench.widgets.toolbar import Toolbar
from workbench.widgets.views import Chart, Grid, close_all

if TYPE_CHECKING:
    from workbench.api.workbench import Workbench

_CHARTS = {"Gradient flow": charts.gradient_flow, "Activations": charts.activation_spread}
_WELCOME = "Type in a cell to edit it; Enter commits. Space folds a row, and Insert adds one."


class Screen:
    def __init__(self, bench: "Workbench", session: Session) -> None:
        self._bench = bench
        self._session = session
        self._gestures = Gestures(bench, session)
        self._keys: dict[str, str] = {}
        self._selected: list[str] = []
        self._problem: str | None = None

        self._grid = Grid().add_class("wb-grid-area")
        self._toolbar = Toolbar(self._command)
        self._inspector = Inspector(self._set_option)
        self._status = widgets.HTML().add_class("wb-status")
        self._tabs = widgets.ToggleButtons(options=list(_CHARTS)).add_class("wb-tabs")
        self._chart = Chart()
        overview = widgets.VBox([self._tabs, self._chart]).add_class("wb-overview")
        parts = [self._toolbar.widget, self._grid, self._status, overview, self._inspector.widget]
        self.widget = widgets.Box([widgets.Box(parts).add_class("wb-layout")]).add_class(
            "wb-screen"
        )

        widgets.dlink((self._toolbar.filter, "value"), (self._grid, "filter"))
        self._tabs.observe(lambda _: self._show_chart(), "value")
        self._grid.on_msg(lambda _, message, __: self._from_grid(message))
        self._chart.on_msg(lambda _, message, __: self._chart_clicked(message["path"]))
        session.listeners.append(self._changed)
        self._say(_WELCOME)

    def show(self, shapes: pd.DataFrame) -> dict[str, Any]:
        """Bring the screen up to date, and return what displays it."""
        self._refresh(shapes)
        return dict(self.widget._repr_mimebundle_())

    def close(self) -> None:
        self._session.listeners.remove(self._changed)
        self._inspector.close()
        close_all(self.widget)

    def _changed(self, report: Report | None) -> None:
        self._refresh(self._session.shapes())
        if report and self._problem is not None:
            self._say(f"{report} There is a problem at {describe_row(self._problem)}.", alarm=True)
        elif report:
            self._say(repr(report))
        elif snapshot := self._session.snapshot:
            result = snapshot.result
            self._say(f"Ran one batch. Gradients are of {result.objective}: {result.loss:.4g}.")

    def _refresh(self, shapes: pd.DataFrame) -> None:
        session, rows = self._session, self._session.rows()
        self._keys = session.keys.of(rows)
        self._problem = next(iter(shapes["problem"].dropna().index), None)
        has_example = session.example is not None
        self._grid.show(
            records(rows, self._keys, shapes, session.snapshot, has_example=has_example)
        )
        self._toolbar.show(session, shapes)
        self._show_chart()
        self._show_selected()

    def _show_chart(self) -> None:
        snapshot = self._session.snapshot
        if snapshot is None:
            self._chart.show([], "Press Run batch to see activations and gradients here.")
        else:
            note = "From before the last edit. Press Run batch again." * snapshot.stale
            self._chart.show([_CHARTS[self._tabs.value](snapshot.result)], note)

    def _select(self, keys: list[str], source: str | None = None) -> None:
        """All views share one selection. The `source` view knows of it, and may have moved on."""
        self._grid.send({"type": "select", "keys": keys, "source": source})
        if keys != self._selected:
            self._selected = keys
            self._show_selected()

    def _show_selected(self) -> None:
        path, snapshot = self._selected_path(), self._session.snapshot
        if path is None:
            self._chart.marked = None
            self._inspector.clear()
            return
        self._chart.marked = snapshot.paths.get(self._selected[0]) if snapshot else None
        result = snapshot.result if snapshot and not snapshot.stale else None
        self._inspector.show(path, find(self._session.rows(), path), result)

    def _selected_path(self) -> str | None:
        return next((path for path, key in self._keys.items() if [key] == self._selected[:1]), None)

    def _chart_clicked(self, path: str) -> None:
        paths = self._session.snapshot.paths if self._session.snapshot else {}
        self._select([key for key in paths if paths[key] == path])

    def _set_option(self, name: str, value: Any) -> None:
        if (path := self._selected_path()) is not None:
            self._bench.set(path, **{name: value})

    def _from_grid(self, message: Mapping[str, Any]) -> None:
        # The user's own code may have rearranged the model since the grid last heard of it.
        if self._session.row_keys() != self._keys:
            self._refresh(self._session.shapes())
        if message["type"] == "hello":
            self._grid.resend()
            self._select(self._selected)
        elif message["type"] == "select":
            self._select(message["keys"], message["view"])
        else:
            arguments = message["arguments"]
            outcome = self._command(message["name"], arguments, message["view"])
            reply = {"type": "reply", "id": message["id"], "keys": [], "refusal": None}
            if isinstance(outcome, TableError):
                self._grid.send(reply | {"refusal": self._refusal(outcome, arguments)})
            else:
                self._grid.send(reply | {"keys": outcome})

    def _command(
        self, name: str, arguments: Mapping[str, Any] | None = None, view: str | None = None
    ) -> list[str] | TableError:
        """Carry out a gesture or, without `arguments`, a button's command on the selection.

        Returns the keys of the rows that it selects, or its refusal.
        """
        direct: dict[str, Callable[..., object]] = {
            "undo": self._bench.undo,
            "redo": self._bench.redo,
            "run": self._run_batch,
            "device": self._bench.to,
            "add": lambda: self._grid.send({"type": "add"}),
            "problem": lambda: self._select([self._keys[self._problem or ""]]),
        }
        try:
            if name in direct:
                direct[name](**arguments or {})
            elif keys := self._gestures.perform(name, arguments or {"keys": self._selected}):
                self._select(keys, view)
                return keys
        except Exception as error:  # A handler's exception would otherwise go unseen.
            if not isinstance(error, TableError):
                logging.getLogger(__name__).exception("The %s command failed.", name)
                error = TableError(f"{type(error).__name__}: {first_line(error)}")
            self._say(str(error), alarm=True)
            self._toolbar.show_device(self._session)
            return error
        return []

    def _run_batch(self) -> None:
        self._say("Running one batch…")
        self._bench.run_batch()

    def _refusal(self, error: TableError, arguments: Mapping[str, Any]) -> dict[str, Any]:
        cells = arguments.get("cells", {})
        refusal = {"message": error.cause, "column": error.column}
        if error.column == "options" and "module" in cells and "options" not in cells:
            refusal["options"] = self._gestures.suggested_options(arguments["key"], cells)
        return refusal

    def _say(self, message: str, *, alarm: bool = False) -> None:
        role = "alert" if alarm else "status"
        self._status.value = f'<span role="{role}">{escape(message)}</span>'
