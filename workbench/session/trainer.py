"""Trains a session's model: in the caller's thread for `fit`, or in a background thread."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, Literal

from torch.optim import Optimizer

from workbench.editing.edits.plan import ChosenLR
from workbench.editing.report import Report
from workbench.errors import TableError, suggest
from workbench.execution.feeding import has_targets
from workbench.model.lock import model_lock
from workbench.session.events import Events, RunStarted, TrainingHalted
from workbench.session.inputs import Setup
from workbench.session.runs import Recording, RunTracker, start_recording
from workbench.session.view import Progress, TrainingStatus
from workbench.training.background import TrainingThread
from workbench.training.loop import Training
from workbench.training.optimizers import LR
from workbench.training.settings import Settings

# Whoever presses Train is watching, so even a short run records enough steps to fill its charts.
_RECORDED_STEPS = 50


class Trainer:
    """Decides which data, settings and optimiser a session trains with, and runs the training."""

    def __init__(self, setup: Setup, events: Events) -> None:
        self._setup, self._events = setup, events
        self.runs = RunTracker(setup, lambda recording: events.emit(RunStarted(recording)))
        # What edits write to. See `State.settings`.
        self.settings: dict[str, Any] = {"lr": ChosenLR()}
        self._training: Training | None = None
        self._background: TrainingThread | None = None

    @property
    def optimizer(self) -> Optimizer | None:
        """The session's optimiser: the one in use, or else the user's, or else the last run's."""
        if training := self._training:
            return training.optimizer
        return self._given_optimizer or self.runs.optimizer

    @property
    def is_training(self) -> bool:
        return self._training is not None

    @property
    def status(self) -> TrainingStatus:
        defaults, given, progress = self._defaults, self._given_optimizer, None
        if loop := self._background:
            training = loop.training
            place = training.epoch, training.steps, training.total
            progress = Progress(*place, dict(training.latest), loop.was_stopped, loop.fault)
        lr = float(given.param_groups[0]["lr"]) if given else defaults.lr
        return TrainingStatus(
            state=loop.state if loop else "ended",
            has_data=self._data is not None,
            optimizer=defaults.optimizer,
            lr=LR if lr is None else lr,
            lr_source=(self.settings["lr"], given),
            progress=progress,
        )

    def resolve(self, settings: Mapping[str, Any]) -> tuple[Any, Settings]:
        """The data and the settings for a call, with the session's own for those left out."""
        known = [field.name for field in fields(Settings)]
        for name in settings.keys() - {*known, "data"}:
            raise TableError(f"fit has no setting {name!r}{suggest(name, known)}")
        given = {n: v for n, v in settings.items() if n != "data" and (n != "lr" or v is not None)}
        data = settings.get("data", self._setup.inputs.training_data)
        return data, replace(self._defaults, **given)

    def begin(self, settings: Mapping[str, Any]) -> tuple[Training, Recording]:
        """Set a training up. The caller runs it, and then calls `end`."""
        data, chosen = self.resolve(settings)
        if (data := self._data if data is None else data) is None:
            raise TableError("There is nothing to train on. Give the Workbench data=.")
        with model_lock():
            if self._training:
                raise TableError("The model is training already. Press Stop first.")
            training = self._training = Training(self._setup.model, data, chosen)
            return training, start_recording(training.watcher)

    @model_lock()
    def end(self) -> None:
        self._training = None

    def start(self, settings: Mapping[str, Any], *, paused: bool) -> None:
        """Start to train in a background thread."""
        training = self.begin(settings)[0]
        training.record_at_least(_RECORDED_STEPS)
        events = self._events

        def halted() -> None:
            if background.state == "ended":
                self.end()
            events.emit(TrainingHalted())

        background = self._background = TrainingThread(training, halted, paused=paused)
        background.start()

    def send(self, command: Literal["pause", "resume", "step", "stop"]) -> None:
        """Control the background training, if there is one."""
        if self._background:
            getattr(self._background, command)()

    def set_running_lr(self, lr: float) -> None:
        """Change the learning rate of the background training. This is not an edit."""
        if self._background:
            self._background.training.set_rate(lr)

    def follow_edit(self, report: Report) -> None:
        """Let the training under way go on with the model as an edit has left it."""
        if self._training:
            self._training.follow(self._setup.model)
        self.runs.note_edit(report.summary)

    @property
    def _given_optimizer(self) -> Optimizer | None:
        given = self._setup.inputs.optimizer
        return given if isinstance(given, Optimizer) else None

    @property
    def _defaults(self) -> Settings:
        inputs = self._setup.inputs
        return Settings(
            loss=inputs.loss,
            target_column=inputs.target_column,
            optimizer=inputs.optimizer or Settings.optimizer,
            # An optimiser that the user gave keeps its learning rate itself.
            lr=None if self._given_optimizer else self.settings["lr"].lr,
        )

    @property
    def _data(self) -> Any:
        """What there is to train on: the data, or else an example that includes its targets."""
        data, example = self._setup.inputs.training_data, self._setup.batch.example
        return example if data is None and has_targets(example) else data
