"""Diagnoses, and tries fixes on copies by the road that every edit takes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import pandas as pd
from torch.optim import Optimizer

from workbench.diagnostics import diagnosis
from workbench.diagnostics.finding import Finding, Fix
from workbench.diagnostics.trial import STEPS, Trial
from workbench.diagnostics.trial_training import train
from workbench.errors import TableError
from workbench.model.lock import model_lock
from workbench.model.read import unwrap
from workbench.rows.row import join
from workbench.session.report import Report
from workbench.session.session import Session
from workbench.session.trainer import Trainer

if TYPE_CHECKING:
    from workbench.api.workbench import Workbench

TRY_STEPS = 100
_CONFIRMING_STEPS = 5


def diagnose(trial: Trial) -> list[Finding]:
    """A fix stays only if it cures. A learning rate has been tried already."""
    return [
        finding
        if finding.rule in ("learning_rate", "redundant") or _cures(trial, finding)
        else finding._replace(fix=None)
        for finding in diagnosis.diagnose(trial)
    ]


def _cures(trial: Trial, finding: Finding) -> bool:
    if finding.fix is None:
        return False
    try:
        with _fixed(trial, finding.fix) as after:
            short = replace(after, steps=min(trial.steps, _CONFIRMING_STEPS))
            left = diagnosis.diagnose(short, finding.rule)
    except TableError:
        return False
    is_anywhere = finding.rule in ("vanishing", "exploding")
    # A fix may have put the row into a sequential of its name.
    paths = finding.path, join(finding.path, "0"), join(finding.path, "1")
    return not any(is_anywhere or f.path in paths for f in left)


@contextmanager
def _fixed(trial: Trial, fix: Fix) -> Iterator[Trial]:
    from workbench.api.workbench import Workbench

    with trial.copy() as sandbox:
        given = trial.settings.optimizer
        optimizer = trial.optimizer(sandbox, None) if isinstance(given, Optimizer) else given
        bench = Workbench(trial.model, trial.batches[0][0], optimizer=optimizer)
        bench._session.runs.latest = None  # A loop that is being watched must not hear of this.
        bench.apply(fix)
        lr = bench._trainer.defaults.lr or (trial.settings.lr if optimizer is given else None)
        settings = replace(trial.settings, optimizer=optimizer, lr=lr)
        yield replace(trial, model=bench.model, settings=settings)


def apply(bench: "Workbench", session: Session, fix: Fix) -> Report:
    _require_fix(fix)
    with session.one_step() as edit:
        for order in fix.orders:
            getattr(bench, order.verb)(*order.args, **order.named)
    return edit.report


def _require_fix(fix: Any) -> None:
    if not isinstance(fix, Fix):
        given = "This finding has none." if fix is None else f"This is a {type(fix).__name__}."
        raise TableError(f'Pass one cell of the findings\' column "fix". {given}')


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]
    # Whether it had no targets to go by.
    is_aimless: bool


class Doctor:
    """A Workbench's diagnoses, with its data, loss and optimiser."""

    def __init__(self, session: Session, trainer: Trainer) -> None:
        self._session, self._trainer = session, trainer
        self.listeners: list[Callable[[Diagnosis], None]] = []

    @model_lock()
    def diagnose(self, *, steps: int = STEPS, **settings: Any) -> list[Finding]:
        trial = self._trial(steps, settings)
        found = Diagnosis(diagnose(trial), trial.is_aimless)
        for listener in self.listeners:
            listener(found)
        return found.findings

    @model_lock()
    def try_fix(self, fix: Fix, *, steps: int = TRY_STEPS, **settings: Any) -> pd.DataFrame:
        _require_fix(fix)
        if (trial := self._trial(steps, settings)).is_aimless:
            raise TableError("There is nothing to train on. Give the Workbench data=.")
        with _fixed(trial, fix) as after:
            curves = {"after": pd.Series(train(after).losses)}
        curves["before"] = pd.Series(train(trial).losses)
        return pd.DataFrame(curves, columns=["before", "after"]).rename_axis("step")

    def _trial(self, steps: int, given: dict[str, Any]) -> Trial:
        session, (data, settings) = self._session, self._trainer.settled(given)
        if data is not None:
            return Trial.of(session.model, data, settings, steps)
        if session.batch.example is None:
            raise TableError("There is nothing to go by. Give the Workbench data= or an example.")
        batches = [(session.batch.example, None)]
        return Trial(unwrap(session.model), batches, settings, steps, is_aimless=True)
