"""The state behind a Workbench, shared by its verbs and its screen. All edits pass here."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch
from torch import nn

from workbench.api.additions import Additions
from workbench.api.history import History, Setting, Step
from workbench.api.keys import Keys
from workbench.api.report import Report, combine, losses
from workbench.engine.change import Swap, Write, perform
from workbench.engine.devices import Device, Placement, model_placement, usable_device
from workbench.engine.edit import plan_edit
from workbench.engine.read import read, unwrap
from workbench.engine.shapes import shapes
from workbench.engine.trust import Trust
from workbench.probe.batch import Pass, run_batch
from workbench.probe.losses import Loss
from workbench.rows.errors import TableError, first_line
from workbench.rows.row import Row


@dataclass(frozen=True)
class Batch:
    example: Any
    target: Any
    loss: Loss | None


@dataclass(frozen=True)
class Snapshot:
    """A pass, with the path that each row had at the time, by the row's key."""

    result: Pass
    paths: dict[str, str]
    stale: bool = False


class Session:
    def __init__(
        self, model: nn.Module, example: Any, batch: Batch, trust: Trust, home: Placement
    ) -> None:
        read(model)  # What cannot be a table is refused now, not when it is first shown.
        self.example = example
        self.batch = batch
        self.trust = trust
        self.history = History()
        self.snapshot: Snapshot | None = None
        # Called with the report after each change, and with None after a batch.
        self.listeners: list[Callable[[Report | None], None]] = []
        # A dict, so that replacing the root is one more write.
        self._root: dict[str, Any] = {"model": model}
        self._home = home
        self._additions = Additions()
        self.keys = Keys()
        self._reports: list[Report] = []
        self._undo_writes: list[Write] | None = None

    @property
    def model(self) -> nn.Module:
        model: nn.Module = self._root["model"]
        return model

    @property
    def placement(self) -> Placement:
        """Where the model is or, while it has no tensors, where it last was."""
        self._home = model_placement(self.model).over(self._home)
        return self._home

    def rows(self) -> Row:
        """Read afresh each time, since the user's own code may have changed the model."""
        return read(self.model)

    def row_keys(self) -> dict[str, str]:
        return self.keys.of(self.rows())

    def shapes(self) -> pd.DataFrame:
        return self._additions.mark(shapes(unwrap(self.model), self.example), self.model)

    def run_batch(self) -> Pass:
        if self.batch.example is None:
            raise TableError("There is no batch to run. Give the Workbench an example or data=.")
        self.snapshot = None  # The last pass may hold as much memory as the next one needs.
        result = run_batch(self.model, self.batch.example, self.batch.target, self.batch.loss)
        self.snapshot = Snapshot(result, {key: path for path, key in self.row_keys().items()})
        self._notify(None)
        return result

    def apply(self, rows: Row, summary: str, *, refill: bool = False) -> Report:
        """Make the model match `rows`. With `refill`, implied rows that they lack are made anew."""
        before = self.rows()
        plan = plan_edit(before, rows, self.trust, self.placement, refill=refill)
        writes = plan.writes
        if plan.root is not unwrap(self.model):
            writes.append(Swap(self._root, {"model": plan.root}))
        if not writes:
            return Report("Nothing changed.")
        with self.one_step():
            assert self._undo_writes is not None
            self._undo_writes[:0] = perform(writes)
            after = self.rows()
            self._additions.note(before, after)
            self.keys.hand_on(before, after)
            report = Report(summary, plan.resized, plan.fresh, *losses(before, after))
            self._reports.append(report)
        return report

    @contextmanager
    def one_step(self) -> Iterator[None]:
        """The edits inside are undone together, and all taken back if one of them is refused."""
        if self._undo_writes is not None:
            yield
            return
        self._undo_writes, self._reports = [], []
        writes = self._undo_writes
        try:
            yield
        except BaseException:
            perform(writes)
            raise
        finally:
            self._undo_writes = None
        if writes:
            report = combine(self._reports)
            self.history.record(Step(report.summary, writes, Setting.of(self.model)))
            self._changed(report)

    def travel(self, *, back: bool) -> Report:
        stacks = self.history.undoable, self.history.redoable
        source, destination = stacks if back else stacks[::-1]
        if not source:
            return Report(f"There is nothing to {'undo' if back else 'redo'}.")
        step = source[-1]
        step.catch_up(self.model)
        writes = perform(step.writes)
        source.pop()
        destination.append(Step(step.summary, writes, Setting.of(self.model)))
        return self._changed(Report(f"{'Undone' if back else 'Redone'}: {step.summary}"))

    def move_to(self, device: Device) -> Report:
        old, new = self.placement.device, usable_device(device)
        if torch.device("meta") in (old, new) and old != new:
            raise TableError("The meta device holds no values, so nothing moves to or from it.")
        try:
            self.model.to(new)
        except (RuntimeError, TypeError) as error:  # Out of memory, or float64 on MPS.
            self.model.to(old)
            raise TableError(f"The model cannot move to {new}: {first_line(error)}") from error
        self._home = replace(self._home, device=new)
        report = Report(f"Moved the model to {new}.")
        self._notify(report)
        return report

    def _changed(self, report: Report) -> Report:
        if self.snapshot:
            self.snapshot = replace(self.snapshot, stale=True)
        self._notify(report)
        return report

    def _notify(self, report: Report | None) -> None:
        for listener in self.listeners:
            listener(report)
