"""Lays the widgets out, and keeps them in step with the session."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import proxy

import ipywidgets as widgets
import pandas as pd

from workbench.analysis.capture import CapturedPass
from workbench.api.doctor import Doctor
from workbench.api.files import to_python
from workbench.errors import TableError
from workbench.model.lock import model_lock
from workbench.session.report import Report
from workbench.session.session import Session, Snapshot
from workbench.session.trainer import Trainer
from workbench.widgets.after_cells import AfterCells
from workbench.widgets.grid.gestures import Gestures
from workbench.widgets.grid.refusals import Refusal, alone_label
from workbench.widgets.grid.table import Table
from workbench.widgets.panels.checks import Checks
from workbench.widgets.panels.code import CodePanel
from workbench.widgets.panels.inspector import Inspector
from workbench.widgets.panels.overview import FINDINGS, Overview
from workbench.widgets.panels.status import Status
from workbench.widgets.panels.toolbar import Toolbar
from workbench.widgets.panels.training import TrainingBar
from workbench.widgets.panels.versions import VersionList
from workbench.widgets.protocol.grid import ColumnSet
from workbench.widgets.views import close_all, set_class

if TYPE_CHECKING:
    from workbench.api.workbench import Workbench

_WELCOME = "Type in a cell to edit it; Enter commits. Space folds a row, and Insert adds one."
_WHILE_TRAINING = "Edit a row or the learning rate, and training goes on with it."


class Screen:
    def __init__(
        self, bench: "Workbench", session: Session, trainer: Trainer, doctor: Doctor
    ) -> None:
        # Widgets refer to each other in cycles, which would hold the model after `close`.
        self._owner: Workbench | None = bench
        bench, session, trainer, doctor = (
            proxy(bench),
            proxy(session),
            proxy(trainer),
            proxy(doctor),
        )
        self._bench = bench
        self._session, self._trainer = session, trainer
        self._gestures = Gestures(bench, session)
        # A view outside a notebook puts the lines that make its bench before the edits.
        self.script: Callable[[], str] = lambda: bench.script()
        self.has_feeding_bar = False
        self._selected: list[str] = []
        self._table = Table(session, lambda keys: self._overview.snapshot(keys))
        self._grid = self._table.grid
        self._training = TrainingBar(trainer, self._command, self._training_rests)
        self._toolbar = Toolbar(self._command, self._training.buttons.values())
        self._inspector = Inspector(self._on_selection)
        self._status = Status(self._command)
        self._code = CodePanel(bench)
        settings = self._training.settings
        self._checks = Checks(bench, session, doctor, self._command, settings, self._show_marks)
        self._versions = VersionList(session, self._command)
        self._overview = Overview(session, self._show_run, self._checks.widget, self._versions)
        bars = widgets.VBox([self._toolbar.widget, self._training.widget]).add_class("wb-top")
        parts = [bars, self._grid, self._status.widget, self._code.widget]
        self._layout = widgets.Box([*parts, self._overview.widget, self._inspector.widget])
        self.widget = widgets.Box([self._layout.add_class("wb-layout")]).add_class("wb-screen")

        widgets.dlink((self._toolbar.filter, "value"), (self._grid, "filter"))
        self._toolbar.figures.observe(lambda change: self._show_figures(change["new"]), "value")
        self._grid.on_msg(lambda _, message, __: self._from_grid(message))
        self._overview.chart.on_msg(lambda _, message, __: self._chart_clicked(message["path"]))
        session.listeners.append(self._changed)
        session.runs.listeners.append(self._run_began)
        self._after_cells = AfterCells(self._catch_up)
        self._status.say(_WELCOME)

    @model_lock()
    def show(self, shapes: pd.DataFrame) -> None:
        """Bring the screen up to date."""
        self._catch_up()
        self._refresh(shapes)

    def close(self) -> None:
        self._after_cells.close()
        self._session.listeners.remove(self._changed)
        self._session.runs.listeners.remove(self._run_began)
        self._overview.close()
        self._checks.close()
        self._inspector.close()
        self._training.close()
        close_all(self.widget)
        self._owner = None

    def _changed(self, report: Report | None) -> None:
        session = self._session
        if report is None:
            self._overview.show_batch()
        else:
            self._checks.note_change()
            self._show_marks()
        if report and self._table.show_excerpt():
            self._overview.note_edit(self._snapshot())
            self._show_rest()
        else:
            self._refresh(session.shapes())
        if report:
            self._code.refresh()
            self._status.report(
                report, self._table.problem, has_example=session.example is not None
            )
        elif session.snapshot and isinstance(session.snapshot.result, CapturedPass):
            objective, loss = session.snapshot.result.objective, session.snapshot.result.loss
            self._status.say(f"Ran one batch. Gradients are of {objective}: {loss:.4g}.")
            self._toolbar.figures.value = "gradients"

    @model_lock()
    def _catch_up(self) -> None:
        """Follow what the user's own code has done to the model since the screen was drawn."""
        self._overview.feed.catch_up()
        session, survey = self._session, self._session.survey
        if survey is None:
            return
        same_rows = survey.has_same_rows()
        if same_rows and survey.has_same_values():
            if survey.is_unchecked:
                self._refresh(session.shapes())
            return
        if session.snapshot:
            session.snapshot = replace(session.snapshot, stale=True)
        self._status.withdraw()
        self._checks.note_change(is_training=session.runs.latest is not None and same_rows)
        self._show_marks()
        try:
            # Only the shapes of a real pass can depend on values.
            same_shapes = same_rows and "note" not in survey.shapes.attrs
            if self._refresh(survey.shapes if same_shapes else session.shapes()):
                self._status.say("Your code changed the model.")
        except Exception as error:
            survey.give_up(session.model)  # So that it is not tried again after every cell.
            self._status.say(f"The grid is out of date. {Refusal.of(error).error}", alarm=True)
        if not same_rows:
            self._code.refresh()

    def _refresh(self, shapes: pd.DataFrame) -> bool:
        """Returns whether any of the table's cells or shapes has changed."""
        differs = self._table.show(shapes)
        self._overview.draw(self._snapshot())
        self._show_rest()
        return differs

    def _show_rest(self) -> None:
        session = self._session
        assert session.survey
        self._toolbar.show(session, session.survey.shapes)
        self._status.show_totals(session.survey.shapes, training=session.model.training)
        self._training.show()
        self._versions.refresh()
        self._show_selected()

    def _snapshot(self) -> Snapshot | None:
        return self._overview.snapshot(self._table.keys)

    def _show_figures(self, which: ColumnSet) -> None:
        self._grid.figures = which
        set_class(self._layout, "wb-looking", which == "gradients")

    def _show_run(self) -> None:
        """Only the figures, which is quick enough to do while the model trains."""
        with model_lock():
            self._table.show_figures(snapshot := self._snapshot())
            self._overview.draw(snapshot)
            self._checks.follow(self._overview.feed.timeline, self._table.keys)
            self._training.show()
            self._show_selected(figures_only=True)

    def _show_marks(self) -> None:
        self._table.show_marks(self._checks.marks)
        self._overview.count_findings(len(self._checks.findings))

    def _run_began(self) -> None:
        self._toolbar.figures.value = "gradients"

    def _training_rests(self) -> None:
        with model_lock():
            self._overview.feed.catch_up()
            self._training.show()
            if not self._training.is_under_way:
                self._status.take_back(_WHILE_TRAINING)

    @model_lock()
    def _select(self, keys: list[str], source: str | None = None) -> None:
        """All views share one selection. The `source` view knows of it, and may have moved on."""
        self._grid.send({"type": "select", "keys": keys, "source": source})
        if keys != self._selected:
            self._selected = keys
            self._show_selected()

    def _show_selected(self, *, figures_only: bool = False) -> None:
        paths, snapshot = self._table.paths(self._selected), self._snapshot()
        if not figures_only and (survey := self._session.survey):
            self._table.show_neighbours(paths)
            self._inspector.show({path: survey.rows[survey.index[path]] for path in paths})
        chosen = self._selected[0] if paths else ""
        self._overview.chart.marked = snapshot.paths.get(chosen) if snapshot else None
        result = snapshot.result if snapshot and not snapshot.stale else None
        self._inspector.show_figures(result, self._overview.feed.timeline)

    def _chart_clicked(self, path: str) -> None:
        snapshot = self._snapshot()
        paths = snapshot.paths if snapshot else {}
        self._select([key for key in paths if paths[key] == path])

    def _on_selection(self, name: str, **arguments: Any) -> Refusal | None:
        outcome = self._command(name, {"keys": self._selected, **arguments})
        return outcome if isinstance(outcome, Refusal) else None

    @model_lock()
    def _from_grid(self, message: Mapping[str, Any]) -> None:
        # A thread or another widget's callback changes a model outside any cell. Looking
        # for that in a large one waits until the user rests.
        survey = self._session.survey
        if not (survey and survey.is_divisible and message["type"] in ("select", "gesture")):
            self._catch_up()
        if message["type"] == "hello":
            self._grid.resend()
            self._select(self._selected)
        elif message["type"] == "select":
            self._select(message["keys"], message["view"])
        elif message["type"] == "ask":
            self._grid.send({"type": "reply", "id": message["id"], **self._source(message["what"])})
        elif message["type"] == "gesture":
            arguments = message["arguments"]
            outcome = self._command(message["name"], arguments, message["view"])
            reply = {"type": "reply", "id": message["id"], "keys": [], "refusal": None}
            if isinstance(outcome, Refusal):
                self._grid.send(reply | {"refusal": self._refusal(outcome, arguments)})
            else:
                self._grid.send(reply | {"keys": outcome})

    def _command(
        self, name: str, arguments: Mapping[str, Any] | None = None, view: str | None = None
    ) -> list[str] | Refusal:
        """Carry out a gesture or, without `arguments`, a button's command on the selection.

        Returns the keys of the rows that it selects, or its refusal.
        """
        direct: dict[str, Callable[..., object]] = {
            "undo": self._bench.undo,
            "redo": self._bench.redo,
            "restore": self._bench.restore,
            "run": self._run_batch,
            "device": self._bench.to,
            "drift": self._measure_drift,
            "code": self._toggle_code,
            **dict.fromkeys(("add", "kinds"), lambda: self._grid.send({"type": name})),
            **dict.fromkeys(("train", "step", "stop", "rate"), lambda: self._train(name)),
            "diagnose": self._checks.diagnose,
            "gradcheck": self._checks.gradcheck,
            "parity": self._checks.parity,
            "try": self._checks.try_fix,
            "apply": self._checks.apply,
            "locate": lambda at: self._select([self._checks.key_of(at)]),
            "findings": lambda: setattr(self._overview.tabs, "value", FINDINGS),
            "problem": lambda: self._select([self._table.keys[self._table.problem or ""]]),
        }
        if name == "diagnose":
            direct["findings"]()
        if arguments is None:
            arguments = {} if name in direct else {"keys": self._selected}
        try:
            if name in direct:
                direct[name](**arguments)
            elif keys := self._gestures.perform(name, arguments, self._named_rows(arguments)):
                self._select(keys, view)
                return keys
        except Exception as error:  # A handler's exception would otherwise go unseen.
            refusal = Refusal.of(error)
            self._status.say(str(refusal.error), alarm=True)
            self._toolbar.show_device(self._session)
            return refusal
        return []

    def _named_rows(self, arguments: Mapping[str, Any]) -> list[str]:
        keys = [arguments.get("key", ""), *arguments.get("others", ()), *arguments.get("keys", ())]
        return self._table.paths(keys)

    def _source(self, what: str) -> dict[str, Any]:
        """For JupyterLab's commands."""
        try:
            text = self.script() if what == "script" else to_python(self._session.model)
        except Exception as error:
            return {"refusal": {"message": str(Refusal.of(error).error)}}
        return {"text": text, "refusal": None}

    def _run_batch(self) -> None:
        if self.has_feeding_bar and self._session.batch.example is None:
            raise TableError("There is no batch to run. Type the input's shape in the bar above.")
        self._status.say("Running one batch…")
        self._bench.run_batch()

    def _train(self, order: str) -> None:
        was_under_way = self._training.is_under_way
        if self.has_feeding_bar and self._trainer.samples is None and not was_under_way:
            raise TableError("There is nothing to train on. Choose data in the bar above.")
        if was_under_way or order not in ("train", "step"):
            self._training.perform(order)
            return
        with model_lock():  # The first step must wait, or showing the tab would wait for all of it.
            self._training.perform(order)
            self._status.say(_WHILE_TRAINING)
            self._overview.tabs.value = "Loss"

    def _measure_drift(self) -> None:
        try:
            self._status.measure()
        finally:
            # It went back and forth, which is no change to follow.
            self._refresh(self._session.shapes())

    def _toggle_code(self) -> None:
        self._code.toggle()
        self._toolbar.show_code_is_open(self._code.is_open)

    def _refusal(self, refusal: Refusal, arguments: Mapping[str, Any]) -> dict[str, Any]:
        cells, column = arguments.get("cells", {}), refusal.error.column
        path = next(iter(self._table.paths([arguments.get("key", "")])), None)
        answer = {"message": refusal.message_at(path), "column": column}
        if refusal.is_tied:
            answer["alone"] = alone_label(1 + len(arguments.get("others", ())))
        elif column == "options" and "module" in cells and "options" not in cells:
            answer["options"] = self._gestures.suggested_options(arguments["key"], cells)
        return answer
