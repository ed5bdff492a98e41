"""Carries out the commands of buttons and the gestures of the grid, by name."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from workbench.editing.edits.draft import Edit
from workbench.editing.edits.places import paths_of
from workbench.editing.edits.training import Initialise, SetTrainable
from workbench.errors import TableError
from workbench.model import interrupts, progress
from workbench.model.lock import model_lock
from workbench.session.session import Session
from workbench.widgets.grid import gestures
from workbench.widgets.grid.clipboard import Clipboard
from workbench.widgets.grid.measured import COMPARE
from workbench.widgets.grid.refusals import Refusal
from workbench.widgets.panels.ablation import ABLATE
from workbench.widgets.panels.overview import FINDINGS
from workbench.widgets.panels.status import STOPPED
from workbench.widgets.screen.layout import Panels
from workbench.widgets.screen.selection import Selection
from workbench.widgets.screen.unfolding import Unfolding
from workbench.widgets.screen.updates import WHILE_TRAINING, Updates

# By command, what the page says while it takes long.
_TITLES = {
    **dict.fromkeys(("prune", "preview-pruning"), "Choosing the widths"),
    **dict.fromkeys(("train", "step"), "Starting the training"),
    **dict.fromkeys(("operations", "feeders", "locate"), "Listing the operations"),
    **dict.fromkeys(("evaluate", "update-results"), "Evaluating"),
    "undo": "Undoing",
    "redo": "Redoing",
    "restore": "Restoring the version",
    "device": "Moving the model",
    "run": "Running one batch",
    "profile": "Profiling",
    "will-fit": "Predicting memory",
    "drift": "Measuring drift",
    "code": "Writing the code",
    "copy": "Copying",
    "sensitivity": "Measuring sensitivity",
    "roles": "Encoding the data",
    "apply-pruning": "Pruning",
    "apply": "Applying the fix",
    "ablate": "Ablating",
    "compare_with": "Comparing",
}


class Commands:
    """The way from the panels to the session. A refusal is shown in the status line."""

    def __init__(
        self,
        session: Session,
        panels: Panels,
        selection: Selection,
        updates: Updates,
        has_input_bar: bool,
    ) -> None:
        self._session, self._panels = session, panels
        self._selection, self._updates = selection, updates
        self._has_input_bar = has_input_bar
        self._unfolding = Unfolding(session, panels, selection)
        self._clipboard = Clipboard()

    def close(self) -> None:
        """Let go of the copied rows, which hold the model's tensors."""
        self._clipboard = Clipboard()

    def run_on_selection(self, name: str, arguments: Mapping[str, Any]) -> Refusal | None:
        outcome = self.run(name, {"keys": self._selection.keys, **arguments})
        return outcome if isinstance(outcome, Refusal) else None

    def run(
        self, name: str, arguments: Mapping[str, Any] | None = None, view: str | None = None
    ) -> list[str] | Refusal:
        """Carry out a gesture or a button's command. An edit is by default of the selected rows.

        Returns the keys of the rows that it selects, or its refusal.
        """
        step = self._session.view.step
        self._panels.status.forget_stop()
        try:
            with interrupts.stoppable(), progress.task(self._title(name)):
                interrupts.raise_pending()  # It may have come while the training step ended.
                if command := self._commands().get(name):
                    command(**(arguments or {}))
                    return []
                given = {"keys": self._selection.keys} if arguments is None else arguments
                edit = gestures.Near(self._edits()[name](**given), self._paths_in(given))
                return self._edit(edit, view)
        except KeyboardInterrupt:
            if self._session.view.step != step:  # It came too late, and the edit was made.
                return []
            self._panels.status.say_stopped()
            self._panels.toolbar.show_device(self._session.placement())
            return Refusal.of(TableError(STOPPED))
        except Exception as error:  # A handler's exception would otherwise go unseen.
            refusal = Refusal.of(error)
            refusal.error.cause = self._panels.source.named(refusal.error.cause)
            self._panels.status.say(str(refusal.error), alarm=True)
            self._panels.toolbar.show_device(self._session.placement())
            return refusal

    def keyed_rows(self) -> gestures.KeyedRows:
        return gestures.KeyedRows(root := self._session.rows(), self._session.row_keys(root))

    def _title(self, name: str) -> str:
        return _TITLES.get(name, "Editing the model" if name in self._edits() else "Working")

    @model_lock()
    def _edit(self, edit: Edit, view: str | None) -> list[str]:
        plan = self._session.plan(edit)
        interrupts.raise_pending()
        self._session.commit(plan)
        if plan.selection:
            self._selection.select(plan.selection, view, by_edit=True)
        return plan.selection

    def _paths_in(self, arguments: Mapping[str, Any]) -> list[str]:
        """The local paths of a gesture: those of the rows and the place that it names."""
        paths, place = self._panels.table.paths, arguments.get("place") or arguments
        keys = [arguments.get("key", ""), *arguments.get("others", ()), *arguments.get("keys", ())]
        anchors = paths([place.get("anchor", "")])
        return [*paths(keys), *paths_of({place.get("where", ""): anchors})]

    def _edits(self) -> dict[str, Callable[..., Edit]]:
        """By a gesture's name, what makes its edit from its arguments."""
        on_weights = gestures.OnWeights
        return {
            "edit": gestures.TypeCells,
            "set": gestures.SetInForm,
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
            "profile": self._profile,
            "will-fit": self._panels.profile.forecast,
            "copy": self._copy,
            "drift": self._measure_drift,
            "code": self._toggle_code,
            "train": self._train,
            "step": partial(self._train, is_one_step=True),
            "pause": partial(session.trainer.send, "pause"),
            "resume": partial(session.trainer.send, "resume"),
            "stop": partial(session.trainer.send, "stop"),
            "choose": self._panels.training.choose,
            "diagnose": self._diagnose,
            "evaluate": self._evaluate,
            "sensitivity": self._sensitivity,
            "prune": partial(self._open_dialog, self._panels.prune.open),
            "load-weights": partial(self._open_dialog, self._panels.load_weights.open),
            "export": partial(self._open_dialog, self._panels.export.open),
            "predict": partial(self._open_dialog, self._panels.predict.open),
            "roles": session.data.set_roles,
            "update-results": self._panels.results.update,
            "preview-pruning": self._panels.prune.preview,
            "apply-pruning": self._panels.prune.apply,
            "close-pruning": self._panels.prune.close,
            "gradcheck": self._panels.checks.gradcheck,
            "parity": self._panels.checks.parity,
            "try": self._panels.checks.try_fix,
            "apply": self._panels.checks.apply,
            "locate": self._unfolding.locate,
            "ablate": self._ablate,
            "compare_with": self._compare,
            "uncompare": partial(session.measurements.discard, COMPARE),
            "operations": self._unfolding.unfold,
            "reshapes": self._unfolding.show_reshapes,
            "feeders": self._unfolding.show_feeders,
            "findings": lambda: self._panels.overview.open_tab(FINDINGS),
        }

    def _open_dialog(self, open_it: Callable[[], None]) -> None:
        """They all lie in the same place."""
        self._panels.close_dialogs()
        open_it()

    def _copy(self, keys: list[str], text: str) -> None:
        rows = self.keyed_rows()
        self._clipboard.copy(text, [rows.row(key) for key in rows.tops(keys)])

    def _ablate(self) -> None:
        self._panels.overview.open_tab(ABLATE)
        self._panels.ablation.ablate(self._panels.table.paths(self._selection.keys))
        self._panels.status.say("Ran the batch with and without the ablation.")

    def _compare(self) -> None:
        self._panels.comparison.compare(operations=self._panels.table.operations.is_on_show)
        self._panels.status.say("Compared the two models on the example.")

    def _diagnose(self) -> None:
        self._panels.overview.open_tab(FINDINGS)
        self._panels.checks.diagnose()

    def _evaluate(self) -> None:
        figures = self._session.quality.evaluate_again()
        listed = ", ".join(f"{name} {value:.4g}" for name, value in figures.items())
        self._panels.status.say(f"On {figures.name}: {listed}.")

    def _sensitivity(self) -> None:
        """Of the selected rows if there are several, and else of all."""
        paths = self._panels.table.paths(self._selection.keys)
        rises = self._session.sensitivity(paths if len(paths) > 1 else None)
        self._panels.status.say(
            f"The grid shows how far the loss rises from {rises.attrs['loss']:.4g} without each "
            f"row, on {rises.name}. Click the column's heading to rank the rows."
        )

    def _run_batch(self) -> None:
        self._require_batch()
        panels = self._panels
        has_operations = panels.table.operations.is_on_show or panels.graph.shows_operations
        self._session.run_batch(operations=has_operations)

    def _profile(self) -> None:
        self._require_batch()
        self._session.profile()

    def _require_batch(self) -> None:
        if self._has_input_bar and not self._session.view.has_batch:
            raise TableError("There is no batch to run. Type the input's shape in the bar above.")

    def _train(self, *, is_one_step: bool = False) -> None:
        status = self._session.view.training
        if status.data is None:
            how = " Choose data in the bar above." * self._has_input_bar
            raise TableError(
                f"There is nothing to train on.{how}", hint="Give the Workbench data=."
            )
        if not status.is_under_way:
            # The first step must wait, or showing the tab would wait for all of it.
            with model_lock():
                self._panels.training.start(paused=is_one_step)
                saved = self._session.save_version()
                kept = "" if saved is None else f" Version {saved} has the weights from before."
                self._panels.status.say(WHILE_TRAINING + kept)
                self._panels.overview.open_tab("Loss")
        if is_one_step:
            self._session.trainer.send("step")

    def _measure_drift(self) -> None:
        try:
            self._panels.status.measure_drift()
        finally:
            # Measuring undoes and redoes the edit, which must not look like a change by other code.
            self._updates.refresh()

    def _toggle_code(self) -> None:
        self._panels.code.toggle()
        self._panels.toolbar.show_code_is_open(self._panels.code.is_open)
