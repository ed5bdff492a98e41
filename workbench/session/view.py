"""The read-only state that widgets draw from. They change it only through the session."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import pandas as pd
from torch import nn

from workbench.diagnostics.finding import Finding
from workbench.editing.model_index import ModelIndex
from workbench.execution.statistics import Figures
from workbench.monitoring.timeline import Timeline
from workbench.session.inputs import Inputs
from workbench.session.runs import Recording, position_of
from workbench.training.optimizers import OptimizerLike

# The first four are a background loop's, which is "held" while a cell runs, and "finishing" in a
# step after which it will halt. "fitting" is that of `fit`.
# The last two are of the user's own loop, with and without a watch that still records.
State = Literal[
    "running", "held", "finishing", "paused", "fitting", "done", "stopped", "watching", "watched"
]


@dataclass(frozen=True)
class Snapshot:
    """The statistics of one pass or one training step."""

    result: Figures
    # By a row's key, the path that the row had at the time.
    paths: dict[str, str]
    # Whether the model has changed since.
    stale: bool = False
    # For a pass: the `position_of` the latest run at the time.
    run_position: object = None


class Progress(NamedTuple):
    """How far a loop has come. The timeline has its steps and its figures."""

    state: State
    timeline: Timeline
    loop_id: str = ""
    # It counts from 1. The epochs of the user's own loop are not known.
    epoch: int | None = None
    total_steps: int | None = None
    # The error that paused or ended it.
    error: str = ""
    # Whether it runs in a cell, so that no message reaches it, and only an interrupt stops it.
    is_in_cell: bool = False
    # Whether the model has changed since its latest step.
    is_outdated: bool = False

    @property
    def is_under_way(self) -> bool:
        return self.state in ("running", "held", "finishing", "paused", "fitting")


class TrainingStatus(NamedTuple):
    """The settings of the model's loop or, if it has none, those that Train would start with."""

    # Of that loop, or else of the latest.
    progress: Progress | None
    data: Any
    # None stands for the first of `Trainer.usable_optimizers`.
    optimizer: OptimizerLike | None
    # That of the first parameter group. It is None if a function will make the optimiser.
    lr: float | None
    epochs: int
    batch_size: int
    validation: Any
    # Whether `epochs` is only a limit, since it stops once the loss no longer falls.
    stops_early: bool = False

    @property
    def is_under_way(self) -> bool:
        return self.progress is not None and self.progress.is_under_way


@dataclass(frozen=True)
class ListedFinding:
    """A finding of Diagnose, or of the latest run's figures."""

    finding: Finding
    # What a command names it by. The same finding gets another after an edit.
    id: Hashable
    # The key of its row, or "".
    key: str
    is_of_run: bool
    # Whether there has been an edit since.
    is_stale: bool = False


@dataclass(frozen=True)
class Diagnosis:
    """The circumstances of the last diagnosis."""

    # Without targets, the rules on the loss and the learning rate were left out.
    has_targets: bool
    seconds: float
    # Whether training or the user's code has changed the model since, but kept its modules.
    has_aged: bool = False
    is_stale: bool = False


@dataclass(frozen=True)
class Verdicts:
    """The result of the last gradient or parity check since an edit."""

    title: str
    # By path: the status, the error and the reason.
    frame: pd.DataFrame
    keys: Mapping[str, str]
    has_aged: bool = False


@dataclass(frozen=True)
class CheckResults:
    """All that is known to be wrong with the model."""

    # The current ones come first, by severity.
    found: tuple[ListedFinding, ...] = ()
    diagnosis: Diagnosis | None = None
    # Whether a run's figures have been diagnosed since the last edit.
    has_run: bool = False
    verdicts: Verdicts | None = None
    # By a finding's id, the losses with and without its fix.
    trials: Mapping[Hashable, pd.DataFrame] = field(default_factory=dict)
    # What a check that is under way is doing.
    running: str = ""

    @property
    def findings(self) -> list[ListedFinding]:
        """Those to show. A fault that both sources have found is listed once."""
        sources: dict[tuple[str, str], bool] = {}
        return [
            listed
            for listed in self.found
            if sources.setdefault((listed.finding.rule, listed.key), listed.is_of_run)
            == listed.is_of_run
        ]


@dataclass(frozen=True)
class Measurement:
    """Figures by path, such as a profile, which the grid shows as columns."""

    frame: pd.DataFrame
    # The keys of its rows and operations, by the paths that they had then.
    keys: Mapping[str, str]
    # What it is of, if its name does not tell.
    about: str = ""
    # Whether the model, its weights or the inputs have changed since.
    is_stale: bool = False
    # All that was found, for a panel that shows more than the frame.
    details: Any = None


@dataclass(frozen=True)
class View:
    """A session at one moment. It is cheap to make, so read `session.view` again after an event."""

    model: nn.Module
    inputs: Inputs
    # The input that gives the shapes, or None.
    example: Any
    # Whether there is a batch for `run_batch`.
    has_batch: bool
    can_undo: bool
    can_redo: bool
    # Identifies the step of the history that the model is at.
    step: int
    # The rows and shapes as of the last `reindex`, with the later edits that stayed in a few rows.
    index: ModelIndex | None
    # The result of the last `run_batch`.
    snapshot: Snapshot | None
    run: Recording | None
    previous_run: Recording | None
    # The first step of `run` that came after the last change of the model.
    edited_at: int
    training: TrainingStatus
    checks: CheckResults
    measurements: Mapping[str, Measurement]

    @property
    def is_batch_latest(self) -> bool:
        """Whether `run_batch` has run since the latest training step."""
        return self.snapshot is not None and self.snapshot.run_position == position_of(self.run)

    @property
    def is_in_train_mode(self) -> bool:
        """A loop takes its steps in train mode, and puts the model's own mode back between them."""
        progress = self.training.progress
        is_stepping = progress is not None and progress.state in ("running", "fitting")
        return is_stepping or self.model.training
