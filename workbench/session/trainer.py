"""A Workbench's training: blocking for `fit`, and in a thread for the Train button."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any
from weakref import proxy

from torch.optim import Optimizer

from workbench.api.run import Run
from workbench.api.watching import announce, finish
from workbench.errors import TableError, suggest
from workbench.execution.feeding import has_targets
from workbench.model.lock import model_lock
from workbench.model.writes import Swap, Write, perform
from workbench.session.inputs import Inputs
from workbench.session.report import Report
from workbench.session.session import Session
from workbench.training.background import Background
from workbench.training.loop import Training
from workbench.training.optimizers import LR, Rate
from workbench.training.settings import Settings, require_rate

# Whoever presses Train is watching, so even a short run must fill its charts.
_RECORDS = 50


@dataclass(frozen=True, eq=False)
class _ChosenRate:
    """One call of `set_lr`. Another with the same rate still overrides what was typed since."""

    lr: float | None


class Trainer:
    """Holds the data and the settings that the bench trains with, and the training under way."""

    def __init__(self, session: Session, inputs: Inputs) -> None:
        # A dict, so that a new learning rate is a write that can be undone.
        self._given: dict[str, Any] = {"rate": _ChosenRate(None)}
        self.background: Background | None = None
        self._session = session
        self._training: Training | None = None
        self.take(inputs)
        # Weakly, or the session and its model would wait for the garbage collector.
        session.listeners.insert(0, partial(Trainer._model_changed, proxy(self)))

    def take(self, inputs: Inputs) -> None:
        """For the next training. One that is under way goes on as it began."""
        self.data, optimizer = inputs.training_data, inputs.optimizer or Settings.optimizer
        self._settings = Settings(
            loss=inputs.loss, target_column=inputs.target_column, optimizer=optimizer
        )
        if not self._training:
            self._session.own_optimizer = self._own_optimizer

    @property
    def is_training(self) -> bool:
        return self._training is not None

    @property
    def _own_optimizer(self) -> Optimizer | None:
        given = self._settings.optimizer
        return given if isinstance(given, Optimizer) else None

    @property
    def defaults(self) -> Settings:
        return replace(self._settings, lr=None if self._own_optimizer else self._given["rate"].lr)

    @property
    def rate_source(self) -> object:
        """What decides the learning rate. It is equal to an earlier one after an undo."""
        return self._given["rate"], self._own_optimizer

    @property
    def samples(self) -> Any:
        """What there is to train on: the data, or else an example that has its targets in it."""
        example = self._session.batch.example
        return example if self.data is None and has_targets(example) else self.data

    @property
    def rate(self) -> float:
        if own := self._own_optimizer:
            return float(own.param_groups[0]["lr"])
        return LR if self.defaults.lr is None else self.defaults.lr

    def set_rate(self, lr: float) -> None:
        """Within an undo step. An optimiser that the user gave keeps the rate itself."""
        require_rate(lr)
        writes: list[Write] = [Swap(self._given, {"rate": _ChosenRate(lr)})]
        writes += [Rate(optimizer, lr)] if (optimizer := self._session.optimizer) else []
        self._session.adopt(perform(writes), Report(f"Set the learning rate to {lr:g}."))

    def settled(self, settings: dict[str, Any]) -> tuple[Any, Settings]:
        """The data and the settings, with the bench's own for those that are not given."""
        known = [field.name for field in fields(Settings)]
        for name in settings.keys() - {*known, "data"}:
            raise TableError(f"fit has no setting {name!r}{suggest(name, known)}")
        given = {n: v for n, v in settings.items() if n != "data" and (n != "lr" or v is not None)}
        return settings.get("data", self.data), replace(self.defaults, **given)

    def fit(self, **settings: Any) -> Run:
        training, run = self._begin(settings)
        try:
            return finish(training, run)
        finally:
            self._end()

    def start(self, changed: Callable[[], None], *, paused: bool, **settings: Any) -> Background:
        def tell() -> None:
            if background.state == "ended":
                self._end()
            changed()

        training = self._begin(settings)[0]
        training.record_at_least(_RECORDS)
        background = self.background = Background(training, tell, paused=paused)
        background.start()
        return background

    def _begin(self, settings: dict[str, Any]) -> tuple[Training, Run]:
        data, chosen = self.settled(settings)
        if (data := self.samples if data is None else data) is None:
            raise TableError("There is nothing to train on. Give the Workbench data=.")
        with model_lock():
            if self._training:
                raise TableError("The model is training already. Press Stop first.")
            training = Training(self._session.model, data, chosen)
            self._training, self._session.own_optimizer = training, training.optimizer
            return training, announce(training.watcher)

    def _end(self) -> None:
        with model_lock():
            self._session.own_optimizer, self._training = self._own_optimizer, None

    def _model_changed(self, report: Report | None) -> None:
        if report and self._training:
            self._training.follow(self._session.model)
        if report:
            self._session.runs.note_edit(report.summary)
