"""Lays the widgets out, sends the user's edits to the session, and redraws on its events."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from weakref import proxy

import ipywidgets as widgets
import pandas as pd

from workbench.editing.edits.draft import Edit
from workbench.editing.edits.training import Initialise, SetTrainable
from workbench.errors import TableError
from workbench.files.model_files import to_python
from workbench.model.lock import model_lock
from workbench.session import events
from workbench.session.session import Session
from workbench.session.view import Snapshot
from workbench.widgets.after_cells import AfterCells
from workbench.widgets.grid import gestures
from workbench.widgets.grid.cells import suggested_options
from workbench.widgets.grid.clipboard import Clipboard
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
from workbench.widgets.protocol.grid import (
    ColumnSet,
    EditArguments,
    GestureMessage,
    GridMessage,
    RefusalInfo,
    Reply,
    SourceRequest,
)
from workbench.widgets.views import close_all, set_class

_WELCOME = "Type in a cell to edit it; Enter commits. Space folds a row, and Insert adds one."
_WHILE_TRAINING = "Edit a row or the learning rate, and training goes on with it."


class Screen:
    """The grid with its toolbars and panels, for one session.

    Attributes:
        script: Gives the source for JupyterLab's command that copies the edits. A view outside a
            notebook replaces it, to put the lines that open the model first.
        has_input_bar: Whether the screen is under a bar that chooses the input and the data.
    """

    def __init__(self, session: Session) -> None:
        # Widgets refer to each other in cycles, which would keep the model alive after `close`.
        # So this is the only strong reference to the session.
        self._open_session: Session | None = session
        self._session: Session = (session := proxy(session))
        self.script: Callable[[], str] = lambda: session.script()
        self.has_input_bar = False
        self._selected: list[str] = []
        self._clipboard = Clipboard()
        self._table = Table(session, lambda keys: self._overview.snapshot(keys))
        self._grid = self._table.grid
        self._training = TrainingBar(session, self._command)
        self._toolbar = Toolbar(self._command, self._training.buttons.values())
        self._inspector = Inspector(self._command_on_selection)
        self._status = Status(self._command)
        self._code = CodePanel(session)
        self._checks = Checks(session, self._command, self._training.settings, self._show_marks)
        self._versions = VersionList(session, self._command)
        self._overview = Overview(session, self._show_run, self._checks.widget, self._versions)
        bars = widgets.VBox([self._toolbar.widget, self._training.widget]).add_class("wb-top")
        parts = [bars, self._grid, self._status.widget, self._code.widget]
        self._layout = widgets.Box([*parts, self._overview.widget, self._inspector.widget])
        self.widget = widgets.Box([self._layout.add_class("wb-layout")]).add_class("wb-screen")

        widgets.dlink((self._toolbar.filter, "value"), (self._grid, "filter"))
        self._toolbar.figures.observe(lambda change: self._show_columns(change["new"]), "value")
        self._grid.on_message(self._from_grid)
        self._overview.chart.on_row_click(self._chart_clicked)
        session.events.subscribe(self._on_event)
        self._after_cells = AfterCells(self._catch_up)
        self._status.say(_WELCOME)

    @model_lock()
    def show(self, shapes: pd.DataFrame | None = None) -> None:
        """Bring the screen up to date. `shapes` are the model's present ones, if they are known."""
        self._catch_up()
        self._refresh(shapes)

    def close(self) -> None:
        self._after_cells.close()
        self._session.events.unsubscribe(self._on_event)
        self._overview.close()
        self._inspector.close()
        self._training.close()
        close_all(self.widget)
        self._open_session, self._clipboard = None, Clipboard()

    # From the session to the widgets.

    def _on_event(self, event: events.Event) -> None:
        match event:
            case events.ModelChanged():
                self._model_changed(event)
            case events.ChangedOutside(only_values):
                self._changed_outside(only_values)
            case events.InputsChanged():
                self.show()
            case events.BatchRan(result):
                self._overview.show_batch()
                self._refresh()
                gradients = f"Gradients are of {result.objective}: {result.loss:.4g}."
                self._status.say(f"Ran one batch. {gradients}")
                self._toolbar.figures.value = "gradients"
            case events.RunStarted():
                self._overview.follow_latest_run()
                self._toolbar.figures.value = "gradients"
            case events.TrainingHalted():
                self._training_halted()
            case events.Diagnosed():
                self._checks.show_diagnosis(event)

    def _model_changed(self, event: events.ModelChanged) -> None:
        self._checks.note_change()
        self._show_marks()
        if event.update and self._table.show_update(event.update):
            self._overview.note_edit(self._snapshot())
            self._show_panels()
        else:
            self._refresh()
        self._code.refresh()
        has_example = self._session.view.example is not None
        self._status.report(event.report, self._table.problem, has_example=has_example)

    def _changed_outside(self, only_values: bool) -> None:
        view = self._session.view
        assert view.index
        self._status.hide_drift()
        self._checks.note_change(is_training=view.run is not None and only_values)
        self._show_marks()
        # Only the shapes of a real pass, which come with a note, can depend on values.
        shapes = view.index.shapes
        is_current = only_values and "note" not in shapes.attrs and not view.index.needs_full_pass
        try:
            if self._refresh(shapes if is_current else None):
                self._status.say("Your code changed the model.")
        except Exception as error:
            self._status.say(f"The grid is out of date. {Refusal.of(error).error}", alarm=True)
        if not only_values:
            self._code.refresh()

    @model_lock()
    def _training_halted(self) -> None:
        self._overview.feed.catch_up()
        self._training.show()
        if not self._training.is_under_way:
            self._status.clear_if(_WHILE_TRAINING)

    @model_lock()
    def _catch_up(self) -> None:
        """Follow what the user's own code has done since the screen was drawn."""
        self._overview.feed.catch_up()
        self._session.check_for_changes()
        if (index := self._session.view.index) and index.needs_full_pass:
            self._refresh()

    def _refresh(self, shapes: pd.DataFrame | None = None) -> bool:
        """Redraw everything. Returns whether any of the table's cells or shapes has changed."""
        differs = self._table.show(self._session.reindex(shapes))
        self._overview.draw(self._snapshot())
        self._show_panels()
        return differs

    def _show_panels(self) -> None:
        view = self._session.view
        assert view.index
        self._toolbar.show(view, view.index.shapes)
        self._toolbar.show_device(self._session.placement())
        self._status.show_totals(view.index.shapes, training=view.model.training)
        self._training.show()
        self._versions.refresh()
        self._show_selected()

    def _snapshot(self) -> Snapshot | None:
        return self._overview.snapshot(self._table.keys)

    def _show_columns(self, which: ColumnSet) -> None:
        self._grid.figures = which
        set_class(self._layout, "wb-gradient-columns", which == "gradients")

    @model_lock()
    def _show_run(self) -> None:
        """Redraw only the statistics, which is quick enough to do while the model trains."""
        self._table.show_statistics(snapshot := self._snapshot())
        self._overview.draw(snapshot)
        self._checks.follow(self._overview.feed.timeline, self._table.keys)
        self._training.show()
        self._show_selected(charts_only=True)

    def _show_marks(self) -> None:
        self._table.show_marks(self._checks.marks)
        self._overview.count_findings(len(self._checks.findings))

    @model_lock()
    def _select(self, keys: list[str], source: str | None = None) -> None:
        """Set the selection of all views but the `source`, which may have moved on already."""
        self._grid.post({"type": "select", "keys": keys, "source": source})
        if keys != self._selected:
            self._selected = keys
            self._show_selected()

    def _show_selected(self, *, charts_only: bool = False) -> None:
        paths, snapshot = self._table.paths(self._selected), self._snapshot()
        if not charts_only and (index := self._session.view.index):
            self._table.show_neighbours(paths)
            self._inspector.show({path: index.rows[index.positions[path]] for path in paths})
        chosen = self._selected[0] if paths else ""
        self._overview.chart.marked = snapshot.paths.get(chosen) if snapshot else None
        result = snapshot.result if snapshot and not snapshot.stale else None
        self._inspector.show_charts(result, self._overview.feed.timeline)

    # From the widgets to the session.

    def _chart_clicked(self, path: str) -> None:
        paths = snapshot.paths if (snapshot := self._snapshot()) else {}
        self._select([key for key in paths if paths[key] == path])

    @model_lock()
    def _from_grid(self, message: GridMessage) -> None:
        # A thread or another widget's callback can change a model outside any cell. In a large
        # model, the check for that waits until the user is idle.
        index = self._session.view.index
        if not (index and index.has_submodels and message["type"] in ("select", "gesture")):
            self._catch_up()
        if message["type"] == "hello":
            self._grid.resend()
            self._select(self._selected)
        elif message["type"] == "select":
            self._select(message["keys"], message["view"])
        elif message["type"] == "ask":
            self._grid.post(self._reply_with_source(message))
        elif message["type"] == "gesture":
            self._grid.post(self._reply_to_gesture(message))

    def _reply_with_source(self, message: SourceRequest) -> Reply:
        reply: Reply = {"type": "reply", "id": message["id"], "keys": [], "refusal": None}
        try:
            is_script = message["what"] == "script"
            reply["text"] = self.script() if is_script else to_python(self._session.view.model)
        except Exception as error:
            reply["refusal"] = {"message": str(Refusal.of(error).error), "column": None}
        return reply

    def _reply_to_gesture(self, message: GestureMessage) -> Reply:
        outcome = self._command(message["name"], message["arguments"], message["view"])
        if not isinstance(outcome, Refusal):
            return {"type": "reply", "id": message["id"], "keys": outcome, "refusal": None}
        refusal = self._describe(
            outcome, message["arguments"] if message["name"] == "edit" else None
        )
        return {"type": "reply", "id": message["id"], "keys": [], "refusal": refusal}

    def _describe(self, refusal: Refusal, typed: EditArguments | None) -> RefusalInfo:
        """A refusal for the grid, with what it can offer if the user had typed in a row."""
        path = next(iter(self._table.paths([typed["key"]])), None) if typed else None
        info: RefusalInfo = {"message": refusal.message_at(path), "column": refusal.error.column}
        cells = typed["cells"] if typed else {}
        if refusal.is_tied:
            info["alone"] = alone_label(1 + len(typed["others"]) if typed else 1)
        elif typed and info["column"] == "options" and "module" in cells and "options" not in cells:
            rows = self._keyed_rows()
            row = rows.row(typed["key"]) if typed["key"] in rows else None
            info["options"] = suggested_options(cells["module"], row)
        return info

    def _command_on_selection(self, name: str, **arguments: Any) -> Refusal | None:
        outcome = self._command(name, {"keys": self._selected, **arguments})
        return outcome if isinstance(outcome, Refusal) else None

    def _command(
        self, name: str, arguments: Mapping[str, Any] | None = None, view: str | None = None
    ) -> list[str] | Refusal:
        """Carry out a gesture or a button's command. An edit is by default of the selected rows.

        Returns the keys of the rows that it selects, or its refusal.
        """
        try:
            if command := self._commands().get(name):
                command(**(arguments or {}))
                return []
            given = {"keys": self._selected} if arguments is None else arguments
            with model_lock():
                # No cell has run since the last check for changes, which is slow on a large model.
                plan = self._session.plan(self._edits()[name](**given), is_index_current=True)
                self._session.commit(plan)
            if plan.selection:
                self._select(plan.selection, view)
            return plan.selection
        except Exception as error:  # A handler's exception would otherwise go unseen.
            refusal = Refusal.of(error)
            self._status.say(str(refusal.error), alarm=True)
            self._toolbar.show_device(self._session.placement())
            return refusal

    def _edits(self) -> dict[str, Callable[..., Edit]]:
        """By a gesture's name, what makes its edit from its arguments."""
        paths, on_weights = self._table.paths, gestures.OnWeights
        return {
            "edit": lambda **typed: gestures.TypeCells(
                **typed, paths=paths([typed["key"], *typed.get("others", ())])
            ),
            "set": lambda keys, **given: gestures.SetInForm(keys, **given, paths=paths(keys)),
            "fix": gestures.FixMismatch,
            "freeze": lambda keys: on_weights(keys, partial(SetTrainable, trainable=False)),
            "unfreeze": lambda keys: on_weights(keys, partial(SetTrainable, trainable=True)),
            "init": lambda keys, scheme: on_weights(keys, partial(Initialise, scheme=scheme)),
            "remove": gestures.RemoveRows,
            "duplicate": gestures.DuplicateRows,
            "wrap": gestures.WrapRows,
            "move": gestures.MoveRows,
            "shift": gestures.ShiftRows,
            "indent": gestures.Indent,
            "outdent": gestures.Outdent,
            "paste": self._clipboard.paste,
        }

    def _commands(self) -> dict[str, Callable[..., object]]:
        """By name, the commands that are not edits of rows."""
        session = self._session
        return {
            "undo": session.undo,
            "redo": session.redo,
            "restore": session.restore,
            "device": session.move_to,
            "run": self._run_batch,
            "copy": self._copy,
            "drift": self._measure_drift,
            "code": self._toggle_code,
            "add": lambda: self._grid.post({"type": "add"}),
            "kinds": lambda: self._grid.post({"type": "kinds"}),
            **{name: partial(self._train, name) for name in ("train", "step", "stop", "rate")},
            "diagnose": self._diagnose,
            "gradcheck": self._checks.gradcheck,
            "parity": self._checks.parity,
            "try": self._checks.try_fix,
            "apply": self._checks.apply,
            "locate": lambda at: self._select([self._checks.key_of(at)]),
            "findings": lambda: self._overview.open_tab(FINDINGS),
            "problem": lambda: self._select([self._table.keys[self._table.problem or ""]]),
        }

    def _keyed_rows(self) -> gestures.KeyedRows:
        return gestures.KeyedRows(root := self._session.rows(), self._session.row_keys(root))

    def _copy(self, keys: list[str], text: str) -> None:
        rows = self._keyed_rows()
        self._clipboard.copy(text, [rows.row(key) for key in rows.tops(keys)])

    def _diagnose(self) -> None:
        self._overview.open_tab(FINDINGS)
        self._checks.diagnose()

    def _run_batch(self) -> None:
        if self.has_input_bar and not self._session.view.has_batch:
            raise TableError("There is no batch to run. Type the input's shape in the bar above.")
        self._status.say("Running one batch…")
        self._session.run_batch()

    def _train(self, command: str) -> None:
        is_under_way = self._training.is_under_way
        if self.has_input_bar and not (is_under_way or self._session.trainer.status.has_data):
            raise TableError("There is nothing to train on. Choose data in the bar above.")
        if is_under_way or command not in ("train", "step"):
            self._training.perform(command)
            return
        with model_lock():  # The first step must wait, or showing the tab would wait for all of it.
            self._training.perform(command)
            self._status.say(_WHILE_TRAINING)
            self._overview.open_tab("Loss")

    def _measure_drift(self) -> None:
        try:
            self._status.measure_drift()
        finally:
            # Measuring undoes and redoes the edit, which must not look like a change by other code.
            self._refresh()

    def _toggle_code(self) -> None:
        self._code.toggle()
        self._toolbar.show_code_is_open(self._code.is_open)
