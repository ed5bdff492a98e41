"""The state behind a Workbench. Python calls and widgets change a model only through this."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import filterfalse
from operator import attrgetter
from typing import Any
from weakref import WeakSet, ref

import pandas as pd
import torch
from torch import nn

from workbench.analysis.activation_store import BUDGET, Budget
from workbench.analysis.capture import CapturedPass, run_batch
from workbench.analysis.shapes import shapes
from workbench.analysis.trace import Trace
from workbench.editing.edits.draft import Edit
from workbench.editing.edits.plan import Plan, State
from workbench.editing.live_optimizers import optimizers_of
from workbench.editing.model_index import IndexUpdate, ModelIndex, OutsideSubmodel
from workbench.editing.report import Report
from workbench.editing.reversible import outside_inference_mode
from workbench.editing.row_keys import RowKeys
from workbench.editing.trace_cache import TraceCache
from workbench.editing.uncalled_rows import mark_uncalled
from workbench.editing.widths.size_constraints import mismatch_advice
from workbench.errors import TableError, blame, first_line
from workbench.execution.calls import module_paths
from workbench.memory import require_memory
from workbench.model import interrupts
from workbench.model.devices import Device, Placement, model_placement, usable_device
from workbench.model.distributed import require_editable
from workbench.model.lock import model_lock
from workbench.model.read import read, unwrap
from workbench.model.trust import Trust
from workbench.model.weights import own_tensors
from workbench.model.writes import all_or_nothing
from workbench.rows.row import Row, join
from workbench.session.checks import Checks
from workbench.session.drift_meter import DriftMeter, HistoryLease
from workbench.session.events import (
    BatchRan,
    ChangedOutside,
    Events,
    InputsChanged,
    ModelChanged,
)
from workbench.session.history import Bookmark, History, Step, Version
from workbench.session.inputs import Batch, Inputs, Setup
from workbench.session.runs import position_of
from workbench.session.script import ScriptWriter, source_of
from workbench.session.trainer import Trainer
from workbench.session.versions import Versions
from workbench.session.view import Snapshot, View


class Session:
    """An open model with its inputs and its history.

    Callers read `view` and the queries, send edits and commands, and subscribe to `events`.
    `trainer` takes the commands for training, and `checks` those for finding faults.
    """

    @model_lock()
    def __init__(
        self,
        model: nn.Module,
        inputs: Inputs,
        first_batch: tuple[Any, Any] = (None, None),
        placement: Placement | None = None,
    ) -> None:
        """`first_batch` is that of `inputs`. `placement` is for a model that has no tensors yet."""
        example, batch = inputs.example_and_batch(model, first_batch)
        read(model)  # A model that cannot be a table is refused now, not when it is first shown.
        setup = self._setup = Setup(model, example, inputs=inputs, batch=batch)
        self.events = Events()
        self.trainer = Trainer(setup, self.events)
        self._trust, self._placement = Trust.of(inputs.trust), placement or Placement()
        self._history = History(inputs.history_bytes)
        self._lease = HistoryLease(self._history, model)
        self._versions = Versions(self._history, setup)
        self._script, self._keys = ScriptWriter(setup), RowKeys()
        self.checks = Checks(setup, self.events, self.trainer, self._keys)
        self._traces = TraceCache(example)
        self._added: WeakSet[nn.Module] = WeakSet()
        self._index: ModelIndex | None = None
        self._snapshot: Snapshot | None = None
        self._revision = 0

    # Queries. None of them changes the model.

    @property
    def view(self) -> View:
        setup, history, runs = self._setup, self._history, self.trainer.runs
        return View(
            model=setup.model,
            inputs=setup.inputs,
            example=setup.example,
            has_batch=setup.batch.example is not None,
            can_undo=not history.current.is_permanent,
            can_redo=bool(history.redoable),
            step=history.current.number,
            index=self._index,
            snapshot=self._snapshot,
            run=runs.latest,
            previous_run=runs.previous,
            edited_at=runs.edited_at,
            training=self.trainer.status,
            checks=self.checks.results,
        )

    def placement(self) -> Placement:
        """Where the model is or, while it has no tensors, where it last was."""
        self._placement = model_placement(self._setup.model).over(self._placement)
        return self._placement

    @model_lock()
    def rows(self) -> Row:
        """The rows, read afresh, since the user's own code may have changed the model."""
        return read(self._setup.model)

    def row_keys(self, root: Row | None = None) -> dict[str, str]:
        """By path, the keys of the model's rows, or of rows that have just been read from it."""
        return self._keys.of(root or self.rows())

    @model_lock()
    def trace(self) -> Trace:
        return self._traces.recent(unwrap(self._setup.model))

    @model_lock()
    def shapes(self) -> pd.DataFrame:
        found = shapes(self._traces.fresh(unwrap(self._setup.model)), mismatch_advice)
        mark_uncalled(found, self._setup.model, self._added)
        return found

    @model_lock()
    def versions(self) -> pd.DataFrame:
        return self._versions.frame()

    def bookmark(self) -> Bookmark:
        """A value that is equal to a later one if the model is then at the same edit."""
        return self._history.bookmark()

    def script(self) -> str:
        return source_of(self._history.lines)

    def script_since(self, bookmark: Bookmark) -> str | None:
        """The edits after a bookmark, or None if the model was not reached from there."""
        lines = self._history.lines_since(bookmark)
        return None if lines is None else source_of(lines)

    # Edits.

    @model_lock()
    def plan(self, edit: Edit, *, is_index_current: bool = False) -> Plan:
        """Plan an edit of the model as it is. See `State` for `is_index_current`."""
        require_editable(self._setup.model)
        self._versions.may_be_stale |= not is_index_current
        state = State(
            holder=self._setup,
            trust=self._trust,
            placement=self.placement(),
            optimizer=self.trainer.optimizer,
            settings=self.trainer.settings,
            keys=self._keys,
            traces=self._traces,
            index=self._index,
            is_index_current=is_index_current,
            write_line=self._script.line,
            revision=self._revision,
        )
        return edit.plan(state)

    @model_lock()
    @interrupts.deferred()
    def commit(self, plan: Plan) -> Report:
        """Make a planned edit, record it for undo, and emit `ModelChanged`."""
        if plan.revision != self._revision:
            raise TableError("The model has changed since this edit was planned. Plan it again.")
        if not plan.changes:
            return plan.report
        self._versions.before_edit()
        with all_or_nothing(), outside_inference_mode():
            plan.perform()
            report = self._record(plan)
        self._added.update(plan.added)
        self._traces.note_edit()
        return self._model_changed(report, plan.index_update)

    @model_lock()
    @interrupts.deferred()
    def apply(self, edit: Edit) -> Report:
        """Plan an edit and commit it, with no training step in between."""
        return self.commit(self.plan(edit))

    def undo(self) -> Report:
        return self._undo_or_redo(back=True)

    def redo(self) -> Report:
        return self._undo_or_redo(back=False)

    def restore(self, version: Any) -> Report:
        with self._moving():
            found = self._versions.find(version)
            if self._versions.is_at(found):
                return Report(f"The model is at version {found.number} already.")
            saved = self._versions.restore(found, self.trainer.optimizer)
            summary = f"Restored version {found.number}: {found.edit}"
            return self._model_changed(_move_report(summary, saved))

    # Other commands.

    @model_lock()
    def save_version(self) -> int | None:
        """Keep the weights as a version if they fit in the history, and return its number."""
        version = self._versions.save_if_it_fits(self.trainer.optimizer)
        return version.number if version else None

    def move_to(self, device: Device) -> Report:
        with self._moving():
            model, old, new = self._setup.model, self.placement().device, usable_device(device)
            if torch.device("meta") in (old, new) and old != new:
                raise TableError("The meta device holds no values, so nothing moves to or from it.")
            try:
                model.to(new)
            except (RuntimeError, TypeError) as error:  # Out of memory, or float64 on MPS.
                model.to(old)
                raise TableError(f"The model cannot move to {new}: {first_line(error)}") from error
            self._placement = replace(self._placement, device=new)
            for optimizer in optimizers_of([*model.parameters()], None) if old != new else ():
                # Loading a state moves it to the device of its parameter.
                optimizer.load_state_dict(optimizer.state_dict())
            return self._model_changed(Report(f"Moved the model to {new}."), is_stale=False)

    @model_lock()
    def run_batch(self, budget: Budget | None = None) -> CapturedPass:
        batch = self._setup.batch
        if batch.example is None:
            raise TableError(
                "There is no example or data to run.",
                hint="Give the Workbench an example or data=.",
            )
        self._snapshot = None  # The last pass may hold as much memory as the next one needs.
        if largest := max(self.trace().spans, key=attrgetter("memory"), default=None):
            with blame(largest.call.path):
                what = "Its output, with its gradient, needs"
                require_memory(2 * largest.memory, self.placement().device, what)
        budget = budget or Budget.of(BUDGET, ())
        result = run_batch(self._setup.model, batch.example, batch.target, batch.loss, budget)
        paths = {key: path for path, key in self.row_keys().items()}
        self._snapshot = Snapshot(result, paths, run_position=position_of(self.trainer.runs.latest))
        self.events.emit(BatchRan(result))
        return result

    @model_lock()
    def set_input(self, name: str, value: Any) -> None:
        """Assign one of the fields of `Inputs`."""
        model, inputs = self._setup.model, replace(self._setup.inputs, **{name: value})
        if name == "trust":
            self._trust = replace(self._trust, packages=Trust.of(value).packages)
        elif name == "history_bytes":
            self._history.limit = value
            self._history.trim(self._history.current, model)
        elif self.trainer.is_training and name != "example":
            raise TableError(f"The model is training. Press Stop before you change its {name}.")
        elif name != "optimizer":
            self._set_example(*inputs.example_and_batch(model, inputs.first_batch()))
        self._set_inputs(inputs, is_stale=name not in ("trust", "history_bytes"))

    @model_lock()
    def set_data(self, example: Any, batch: Batch, data: Any) -> None:
        """Go on with another example and other data. A training under way keeps its own."""
        self._set_example(example, batch)
        self._set_inputs(replace(self._setup.inputs, example=example, data=data))

    @model_lock()
    def reindex(self, found: pd.DataFrame | None = None) -> ModelIndex:
        """Read the whole model into `view.index`. `found` are its shapes, if they are known."""
        try:
            found = self.shapes() if found is None else found
            self._index = ModelIndex(self.rows(), found, self.trace())
        except Exception:
            if self._index:  # Otherwise every check for changes would find this one again.
                self._index.invalidate(self._setup.model)
            raise
        self._revision += 1
        return self._index

    @model_lock()
    def check_for_changes(self) -> None:
        """Emit `ChangedOutside` if other code has changed the model since it was indexed."""
        self._versions.may_be_stale = True
        self.trainer.check_for_changes()
        self.checks.check_model()
        if index := self._index:
            has_same_rows = index.has_same_rows()
            if not (has_same_rows and index.has_same_values()):
                self._mark_snapshot_stale()
                self.events.emit(ChangedOutside(only_values=has_same_rows))

    def close(self) -> None:
        """Stop a loop that only this session shows, and free the last batch and the index."""
        self.trainer.stop_own_loop()
        self._snapshot = self._index = None

    def suspend(self) -> nn.Module:
        """Stop, and give up the model and the inputs. The history stays, for `resume`."""
        if self.trainer.has_own_loop:
            self.trainer.stop_and_wait()
        model = self._setup.model
        self.resume(nn.Module())
        self.set_data(None, Batch(None, None, None), None)
        return model

    def resume(self, model: nn.Module) -> None:
        """Go on with the model that `suspend` returned."""
        self._setup.model = model
        self.trainer.follow_model()

    def _record(self, plan: Plan) -> Report:
        """Add an edit that has just been made to the history, and complete its report."""
        report, update = plan.report, plan.index_update
        step = Step(report.summary, plan.lines, plan.changes)
        if update and self._index:
            self._index.apply(update)
            step.place, paths = (ref(self._index), update.span), self._index.tensor_paths()
        else:
            rows = module_paths(unwrap(self._setup.model))
            owners = ((path, row) for path, row in rows if row._parameters or row._buffers)
            paths = [join(path, name) for path, row in owners for name in own_tensors(row)]
        kept = tuple(filterfalse({*report.resized, *report.fresh}.__contains__, paths))
        measure = DriftMeter(self._lease, step, self._setup)
        self._versions.record(step, update.model if update else None)
        return replace(report, kept=kept, measure=measure)

    @contextmanager
    def _moving(self) -> Iterator[None]:
        """For a change that needs no planning, since its writes are known."""
        with model_lock(), interrupts.deferred(), outside_inference_mode():
            require_editable(self._setup.model)
            yield

    @model_lock()
    def _undo_or_redo(self, *, back: bool) -> Report:
        if (step := self._history.next_step(back=back)) is None:
            return Report(f"There is nothing to {'undo' if back else 'redo'}.")
        with self._moving():
            index, update = self._index, None
            span = step.place[1] if step.place and step.place[0]() is index else None
            is_local = span and index and index.has_submodels and index.has_same_rows()
            saved = self._versions.step(self.trainer.optimizer, back=back)
            if is_local and index and span:
                with suppress(OutsideSubmodel):
                    index.apply(update := index.update_for(index.submodel(span)))
            step.measure(self._setup.model, update.model if update else None)
            self._history.trim(step, self._setup.model)
            summary = f"{'Undone' if back else 'Redone'}: {step.summary}"
            return self._model_changed(_move_report(summary, saved), update)

    def _model_changed(
        self, report: Report, update: IndexUpdate | None = None, *, is_stale: bool = True
    ) -> Report:
        """Every change of the model ends here."""
        self._revision += 1
        if is_stale:
            self._mark_snapshot_stale()
            self.checks.outdate()
        self.trainer.follow_edit(report.summary)
        self.events.emit(ModelChanged(report, update))
        return report

    def _mark_snapshot_stale(self) -> None:
        self._snapshot = self._snapshot and replace(self._snapshot, stale=True)

    def _set_example(self, example: Any, batch: Batch) -> None:
        self._setup.example, self._setup.batch, self._traces = example, batch, TraceCache(example)
        self._index = self._snapshot = None

    def _set_inputs(self, inputs: Inputs, *, is_stale: bool = True) -> None:
        self._setup.inputs = inputs
        if is_stale:
            self.checks.outdate()
        self._revision += 1
        self.events.emit(InputsChanged())


def _move_report(summary: str, saved: Sequence[Version]) -> Report:
    notes = [
        f"The model as it was, with its weights, is saved as version {version.number}. To get "
        f"it back, call bench.restore({version.number}), or choose it under Versions."
        for version in saved[:1]
    ]
    return Report(summary, notes=tuple(notes))
