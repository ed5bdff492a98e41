"""Diagnoses a training set-up, and tries the findings' fixes on copies of the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import pandas as pd
from torch.optim import Optimizer

from workbench.diagnostics import diagnosis
from workbench.diagnostics.finding import Finding, Fix
from workbench.diagnostics.trial import Trial
from workbench.diagnostics.trial_training import train
from workbench.editing.edits.plan import ModelHolder, State
from workbench.errors import TableError
from workbench.model.read import unwrap
from workbench.rows.row import join
from workbench.session.inputs import Setup
from workbench.training.settings import Settings

_CONFIRMING_STEPS = 5


def trial_of(setup: Setup, data: Any, settings: Settings, steps: int) -> Trial:
    """A trial on the data or, if there is none, on the session's batch without a target."""
    if data is not None:
        return Trial.of(setup.model, data, settings, steps)
    if setup.batch.example is None:
        raise TableError(
            "There is no data or example to go by.", hint="Give the Workbench data= or an example."
        )
    batches = [(setup.batch.example, None)]
    return Trial(unwrap(setup.model), batches, settings, steps, is_example_only=True)


def diagnose(trial: Trial) -> list[Finding]:
    """The findings, each with its fix only if that is seen to work on a copy."""
    return [
        finding
        # These two rules have checked their fixes themselves.
        if finding.rule in ("learning_rate", "redundant") or _is_fixed(trial, finding)
        else finding._replace(fix=None)
        for finding in diagnosis.diagnose(trial)
    ]


def try_fix(trial: Trial, fix: Fix) -> pd.DataFrame:
    """The loss by step of two copies, one without the fix and one with it."""
    if trial.is_example_only:
        raise TableError("There is no data to train on.", hint="Give the Workbench data=.")
    with _with_fix(trial, fix) as after:
        curves = {"after": pd.Series(train(after).losses)}
    curves["before"] = pd.Series(train(trial).losses)
    return pd.DataFrame(curves, columns=["before", "after"]).rename_axis("step")


def _is_fixed(trial: Trial, finding: Finding) -> bool:
    if finding.fix is None:
        return False
    try:
        with _with_fix(trial, finding.fix) as after:
            short = replace(after, steps=min(trial.steps, _CONFIRMING_STEPS))
            left = diagnosis.diagnose(short, finding.rule)
    except TableError:
        return False
    is_anywhere = finding.rule in ("vanishing", "exploding")
    # A fix may have wrapped the row in a sequential of the same name.
    paths = finding.path, join(finding.path, "0"), join(finding.path, "1")
    return not any(is_anywhere or f.path in paths for f in left)


@contextmanager
def _with_fix(trial: Trial, fix: Fix) -> Iterator[Trial]:
    """The trial with the fix applied to its copy of the model."""
    with trial.copy() as sandbox:
        given = trial.settings.optimizer
        copied = trial.optimizer(sandbox, None) if isinstance(given, Optimizer) else None
        state = State(ModelHolder(trial.model, trial.batches[0][0]), optimizer=copied)
        fix.plan(state).perform()
        lr = None if copied else state.settings["lr"] or trial.settings.lr
        settings = replace(trial.settings, optimizer=copied or given, lr=lr)
        yield replace(trial, model=state.holder.model, settings=settings)
