"""Decides what a session trains with, and controls the loop of its model."""

from collections.abc import Mapping
from dataclasses import fields, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

from torch.optim import Optimizer

from workbench.editing.learning_rate import lr_of, require_lr, set_lr
from workbench.errors import TableError, suggest
from workbench.execution.feeding import has_targets
from workbench.model.lock import model_lock
from workbench.session import loops
from workbench.session.events import Events, RunStarted, TrainingChanged
from workbench.session.inputs import Setup
from workbench.session.loops import BackgroundLoop, Loop
from workbench.session.runs import RunTracker
from workbench.session.view import Progress, State, TrainingStatus
from workbench.training.data import TargetColumn
from workbench.training.early_stopping import MAX_EPOCHS
from workbench.training.encoded import origin
from workbench.training.loop import Training
from workbench.training.objects import holds_out_nodes
from workbench.training.optimizers import default_lr, usable_optimizers
from workbench.training.settings import Settings
from workbench.training.validation import ValidationData

if TYPE_CHECKING:
    from workbench.session.data import SessionData

_EPOCHS = 10
# Whoever presses Train is watching, so even a short run records enough steps to fill its charts.
_RECORDED_STEPS = 50
_STEPPING = ("running", "held", "finishing", "fitting")


class Trainer:
    """A session's side of training. The loop that it shows may have been started elsewhere."""

    # The session sets it, once it has both parts.
    data: "SessionData"

    def __init__(self, setup: Setup, events: Events) -> None:
        self._setup, self._events = setup, events
        self.runs = RunTracker(setup, lambda recording: events.emit(RunStarted(recording)))
        # What edits write to. See `State.settings`.
        self.settings: dict[str, Any] = {"lr": None, "data": None}
        # The Train button's settings that `fit` does not share. None is the usual for the data.
        self._choices: dict[str, Any] = {"epochs": None, "batch_size": None, "validation": None}
        self._root, self._started_id = setup.model, ""
        # How the last loop ended, and which run was then the latest.
        self._ended: tuple[Progress, object] | None = None
        # The data that was last trained on, and the least share of it that was ever held out.
        self._trained_on: tuple[Any, float] = None, 0.0
        # What was last chosen to validate on, with the session's data at the time.
        self._held_out: tuple[Any, ValidationData] | None = None
        loops.gate.follow_cells()
        with loops.lock:
            self._loop = loops.loop_of(setup.model)
            loops.observe(self)

    @property
    def optimizer(self) -> Optimizer | None:
        """The session's optimiser: the one in use, or else the user's, or else the last run's."""
        if loop := self._loop:
            return loop.training.optimizer
        return self._given_optimizer or self.runs.optimizer

    @property
    def is_training(self) -> bool:
        return self._loop is not None

    @property
    def has_own_loop(self) -> bool:
        """Whether a loop was started here, and no other session shows it."""
        shown = [each._loop for each in loops.observers() if isinstance(each, Trainer)]
        return bool((loop := self._loop) and loop.id == self._started_id and shown.count(loop) == 1)

    @property
    def status(self) -> TrainingStatus:
        if loop := self._loop:
            training, used = loop.training, loop.training.settings
            chosen = (
                used.optimizer,
                lr_of(training.optimizer),
                training.epochs,
                used.samples_in_a_batch,
            )
            return TrainingStatus(
                self._progress, training.data, *chosen, used.validation, training.stops_early
            )
        optimizer, lr = self._setup.inputs.optimizer, self.settings["lr"]
        if isinstance(optimizer, Optimizer):
            lr = lr_of(optimizer)
        elif lr is None:
            lr = default_lr(optimizer or Settings.optimizer)
        choices = self._button_settings
        choices |= {"epochs": choices["epochs"] or MAX_EPOCHS, "stops_early": not choices["epochs"]}
        return TrainingStatus(self._progress, self._data, optimizer, lr, **choices)

    @property
    def chosen_validation(self) -> float | None:
        """The share that the user has chosen for the Train button to hold out."""
        share: float | None = self._choices["validation"]
        return share

    @property
    def _button_settings(self) -> dict[str, Any]:
        epochs, share, data = self._choices["epochs"], self.chosen_validation, self._setup.encoded
        validation, size = self.data.usual_settings(stops_early=epochs is None)
        return {
            "epochs": epochs or (None if data and data.encoding else _EPOCHS),
            "batch_size": self._choices["batch_size"] or size,
            "validation": (validation or 0.0) if share is None else share,
        }

    @property
    def validation_data(self) -> ValidationData | None:
        """That of the latest training or of the Train button, or else all there is to train on."""
        inputs, (trained, least) = self._setup.inputs, self._trained_on
        if self._held_out and self._held_out[0] is inputs.data:
            held = self._held_out[1]
            if origin(held.data) is origin(self._setup.encoded):
                held = held._replace(data=self._setup.encoded)
            is_seen = held.is_share and trained is origin(held.data) and least < held.validation
            return held._replace(label=held.label + ", trained on before" * is_seen)
        if (data := self._data) is None:
            return None
        label = "the training data" if trained is origin(data) else "the bench's data"
        label = "the example" if inputs.data is None else label
        label = "the held-out nodes" if holds_out_nodes(data) else label
        return ValidationData(data, data, inputs.target_column, label)

    def usable_optimizers(self) -> list[str]:
        """The names of those that can train the model. The first is the default."""
        return usable_optimizers(self._setup.model)

    def resolve(self, settings: Mapping[str, Any]) -> tuple[Any, Settings]:
        """The data and the settings for a call, with the session's own for those left out."""
        known, inputs = [field.name for field in fields(Settings)], self._setup.inputs
        for name in settings.keys() - {*known, "data"}:
            raise TableError(f"fit has no setting {name!r}{suggest(name, known)}")
        defaults = Settings(
            loss=inputs.loss,
            target_column=inputs.target_column,
            optimizer=inputs.optimizer or self.usable_optimizers()[0],
            # An optimiser that the user gave keeps its learning rate itself.
            lr=None if self._given_optimizer else self.settings["lr"],
        )
        given = {n: v for n, v in settings.items() if n != "data" and (n != "lr" or v is not None)}
        return settings.get("data", self._setup.training_data), replace(defaults, **given)

    @model_lock()
    def begin(self, settings: Mapping[str, Any], state: State = "fitting") -> Loop:
        """Set a loop up, as `loops.begin` does."""
        data, chosen = self.resolve(settings)
        if (data := self._data if data is None else data) is None:
            raise TableError("There is no data to train on.", hint="Give the Workbench data=.")
        loops.require_idle(self._setup.model)
        data, chosen = self.data.for_training(data, chosen)
        loop = loops.begin(self._setup.model, data, chosen, state)
        self._started_id = loop.id
        self._note_held_out(loop.training)
        self._hold_out(data, chosen.validation, chosen.target_column)
        self._events.emit(TrainingChanged())  # `has_own_loop` was not yet true at its start.
        return loop

    @model_lock()
    def start(self, *, paused: bool) -> None:
        """Start to train in a background thread, unless the model is training already."""
        if not self._loop:
            training = self.begin(self._button_settings, "paused" if paused else "running").training
            training.record_at_least(_RECORDED_STEPS)

    def send(self, command: Literal["pause", "resume", "step", "stop"]) -> None:
        """Control the model's loop, if it has one. One of `fit` can only be stopped."""
        if (loop := self._loop) and (command == "stop" or isinstance(loop, BackgroundLoop)):
            getattr(loop, command)()

    def stop_own_loop(self) -> None:
        if (loop := self._loop) and self.has_own_loop:
            loop.stop()

    def stop_and_wait(self) -> None:
        if loop := self._loop:
            loop.stop_and_wait()

    def choose(
        self, name: Literal["epochs", "batch_size", "validation"], value: float | None
    ) -> None:
        self._choices[name] = value
        if name == "validation":
            self._hold_out(self._data, value, self._setup.inputs.target_column)
        self._events.emit(TrainingChanged())

    @model_lock()
    def choose_lr(self, lr: float | None) -> None:
        """Set the rate now and for later runs, or go back to the default. This is not an edit."""
        if lr is not None:
            require_lr(lr)
            if loop := self._loop:
                loop.training.set_rate(lr)
                loop.announce()
            elif given := self._given_optimizer:
                set_lr(given, lr)
        self.settings["lr"] = lr
        self._events.emit(TrainingChanged())

    def check_for_changes(self) -> None:
        """The user's code may have set its optimiser's rate, or have run a watched loop."""
        self.runs.check_for_steps()
        self._check_age()
        self._events.emit(TrainingChanged())

    def follow_edit(self, summary: str) -> None:
        old, self._root = self._root, self._setup.model
        loops.follow_edit(old, self._root, summary)
        self.runs.note_edit(summary)
        if self._ended:
            self._ended = self._ended[0]._replace(error=""), self._ended[1]

    def follow_model(self) -> None:
        """The session has given its model up, or has it back."""
        self._trained_on, self._held_out = (None, 0.0), None
        with loops.lock:
            self._root, self._loop = self._setup.model, loops.loop_of(self._setup.model)

    def loop_changed(self, loop: Loop, *, has_halted: bool) -> None:
        with loops.lock:
            before, self._loop = self._loop, loops.loop_of(self._setup.model)
            if before and not before.progress.is_under_way:
                self._ended = before.progress, self.runs.latest and self.runs.latest.timeline
                self.runs.note_end()
        if loop in (before, self._loop):
            if has_halted:
                self._check_age()
            elif loop.progress.state == "running" and self.runs.latest is not loop.recording:
                self.runs.offer(loop.recording)  # A cell has watched a loop of its own meanwhile.
            self._events.emit(TrainingChanged(has_halted))

    def _check_age(self) -> None:
        if (progress := self._progress) and progress.state not in _STEPPING:
            self.runs.check_weights()

    def _hold_out(self, data: Any, validation: Any, target_column: TargetColumn) -> None:
        """Without validation, a share that was held out is so no longer. Other data still is."""
        is_share = isinstance(validation, Real)
        if validation is not None and (validation if is_share else True):
            label = f"the held-out {100 * validation:g}%" if is_share else "the validation data"
            held = ValidationData(data, validation, target_column, label)
            self._held_out = self._setup.inputs.data, held
        elif self._held_out and self._held_out[1].is_share:
            self._held_out = None

    def _note_held_out(self, training: Training) -> None:
        """Samples that an earlier loop has trained on give too good a figure."""
        validation, (data, least) = training.settings.validation, self._trained_on
        share = float(validation) if isinstance(validation, Real) else 0.0
        least = min(least, share) if data is origin(training.data) else share
        self._trained_on = origin(training.data), least
        if least < share:
            training.held_out_label = "held out, but trained on before"

    @property
    def _progress(self) -> Progress | None:
        progress = loop.progress if (loop := self._loop) else self._last_progress
        if progress and progress.state not in _STEPPING:
            return progress._replace(is_outdated=self.runs.is_outdated(progress.timeline))
        return progress

    @property
    def _last_progress(self) -> Progress | None:
        timeline = self.runs.latest and self.runs.latest.timeline
        if self._ended and self._ended[1] is timeline:
            return self._ended[0]
        if timeline and timeline.steps:
            return Progress("watching" if timeline.is_live else "watched", timeline)
        return None

    @property
    def _given_optimizer(self) -> Optimizer | None:
        given = self._setup.inputs.optimizer
        return given if isinstance(given, Optimizer) else None

    @property
    def _data(self) -> Any:
        """What there is to train on: the data, or else an example that includes its targets."""
        data, example = self._setup.training_data, self._setup.batch.example
        return example if data is None and has_targets(example) else data
