"""A Workbench's training: blocking for `fit`, and in a thread for the Train button."""

from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from torch.optim import Optimizer

from workbench.api.report import Report
from workbench.api.run import Run
from workbench.api.session import Session
from workbench.api.watching import announce, finish
from workbench.engine.turns import turn
from workbench.rows.errors import TableError, suggest
from workbench.training.background import Background
from workbench.training.loop import Training
from workbench.training.settings import Settings

# Whoever presses Train is watching, so even a short run must fill its charts.
_RECORDS = 50


class Trainer:
    def __init__(self, session: Session, data: Any, defaults: Settings) -> None:
        self.data, self.defaults = data, defaults
        self.background: Background | None = None
        self._session = session
        self._training: Training | None = None
        session.listeners.insert(0, self._model_changed)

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
        known = [field.name for field in fields(Settings)]
        for name in settings.keys() - {*known, "data"}:
            raise TableError(f"fit has no setting {name!r}{suggest(name, known)}")
        data = settings.pop("data", self.data)
        if data is None:
            raise TableError("There is nothing to train on. Give the Workbench data=.")
        with turn():
            if self._training:
                raise TableError("The model is training already. Press Stop first.")
            training = Training(self._session.model, data, replace(self.defaults, **settings))
            self._training, self._session.own_optimizer = training, training.optimizer
            return training, announce(training.watcher)

    def _end(self) -> None:
        with turn():
            own = self.defaults.optimizer
            self._session.own_optimizer = own if isinstance(own, Optimizer) else None
            self._training = None

    def _model_changed(self, report: Report | None) -> None:
        if report and self._training:
            self._training.follow(self._session.model)
        if report:
            self._session.runs.note_edit(report.summary)
