"""The read-only state that widgets draw from. They change it only through the session."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from workbench.editing.model_index import ModelIndex
from workbench.execution.statistics import Figures
from workbench.session.inputs import Inputs
from workbench.session.runs import Recording
from workbench.training.background import State
from workbench.training.optimizers import OptimizerLike


@dataclass(frozen=True)
class Snapshot:
    """The statistics of one pass or one training step."""

    result: Figures
    # By a row's key, the path that the row had at the time.
    paths: dict[str, str]
    # Whether the model has changed since.
    stale: bool = False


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
    # The rows and shapes as of the last `reindex`, with later edits of submodels.
    index: ModelIndex | None
    # The result of the last `run_batch`.
    snapshot: Snapshot | None
    run: Recording | None
    previous_run: Recording | None
    # The first step of `run` that came after the last edit.
    edited_at: int


@dataclass(frozen=True)
class Progress:
    """How far the background training has come."""

    epoch: int
    steps: int
    total_steps: int | None
    metrics: Mapping[str, float]
    was_stopped: bool
    # The error that paused or ended it.
    error: str | None


@dataclass(frozen=True)
class TrainingStatus:
    """The state of the background training, and the settings that the next one starts with."""

    state: State
    has_data: bool
    optimizer: OptimizerLike
    lr: float
    # What decides `lr`. After an undo, it is equal to what it was before the edit.
    lr_source: object
    # None until a background training has been started.
    progress: Progress | None
