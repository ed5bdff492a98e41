"""The controls of the Train button's loop."""

from collections.abc import Callable
from html import escape
from typing import Any

import ipywidgets as widgets

from workbench.errors import TableError
from workbench.session.session import Session
from workbench.session.view import TrainingStatus
from workbench.training.optimizers import OPTIMIZERS
from workbench.widgets.views import button, set_class

_OWN = "yours"
_HELD_OUT = [("none", 0.0), ("10%", 0.1), ("20%", 0.2)]


class TrainingBar:
    """The Train, Step and Stop buttons, the settings for the next run, and its progress."""

    def __init__(self, session: Session, command: Callable[..., object]) -> None:
        self._session, status = session, session.trainer.status
        self.buttons = {
            "train": button("train", command, "Train", "", "play"),
            "step": button("step", command, "", "Train one step", "step-forward"),
            "stop": button("stop", command, "", "Stop training", "stop"),
        }
        self._given_optimizer: object = None
        # The field's text for each earlier source of the learning rate, which an undo puts back.
        self._source, self._typed = status.lr_source, dict[object, str]()
        self._is_filling = False
        self._epochs = widgets.BoundedIntText(10, min=1, max=10**6, description="epochs")
        self._batch_size = widgets.BoundedIntText(64, min=1, max=10**9, description="batch")
        # Text, since a number field will not take 3e-4 as it is typed.
        self._rate = widgets.Text(f"{status.lr:g}", description="lr", continuous_update=False)
        self._rate.tooltip = "The learning rate. It can be changed while the model trains."
        self._rate.observe(lambda _: None if self._is_filling else command("rate"), "value")
        self._optimizer = widgets.Dropdown(description="optimiser")
        self._held_out = widgets.Dropdown(options=_HELD_OUT, description="held out")
        self._fixed = [self._epochs, self._batch_size, self._optimizer, self._held_out]
        self._progress = widgets.HTML().add_class("wb-progress")
        self.widget = widgets.HBox([self._rate, *self._fixed, self._progress])
        self.widget.add_class("wb-training")
        self.show()

    def close(self) -> None:
        """Let go of the user's optimiser, which holds the model's parameters."""
        self._given_optimizer, self._source, self._typed = None, None, {}

    @property
    def is_under_way(self) -> bool:
        return self._session.trainer.status.state != "ended"

    def perform(self, command: str) -> None:
        """Carry out "train", "step", "stop" or "rate"."""
        trainer, state = self._session.trainer, self._session.trainer.status.state
        if state == "ended" and command in ("train", "step"):
            length = {"epochs": self._epochs.value, "validation": self._held_out.value}
            trainer.start(length | self.settings(), paused=command == "step")
        if command == "train" and state != "ended":
            trainer.send("pause" if state == "running" else "resume")
        elif command in ("step", "stop"):
            trainer.send("step" if command == "step" else "stop")
        elif command == "rate" and state != "ended":
            trainer.set_running_lr(self._typed_rate())
        self.show()

    def show(self) -> None:
        state = (status := self._session.trainer.status).state
        label, icon, tooltip = {
            "running": ("Pause", "pause", "Pause after this step"),
            "paused": ("Resume", "play", "Go on training"),
            "ended": ("Train", "play", "Train on the data. You can edit the model meanwhile."),
        }[state]
        train = self.buttons["train"]
        train.description, train.icon, train.tooltip = label, icon, tooltip
        set_class(self.buttons["stop"], "wb-idle", state == "ended")
        for part in (self.buttons["step"], self.buttons["stop"], self.widget):
            set_class(part, "wb-hidden", not status.has_data and state == "ended")
        for control in self._fixed:
            control.disabled = state != "ended"
        self._progress.value = _progress_html(status)
        if (given := status.optimizer) is not self._given_optimizer:
            self._given_optimizer, is_named = given, isinstance(given, str)
            self._optimizer.options = list(OPTIMIZERS) if is_named else [_OWN]
            self._optimizer.value = str(given).lower() if is_named else _OWN
        if (source := status.lr_source) != self._source:
            self._typed[self._source] = self._rate.value
            self._source, self._is_filling = source, True
            self._rate.value = self._typed.get(source, f"{status.lr:g}")
            self._is_filling = False

    def settings(self) -> dict[str, Any]:
        """The settings that apply to a diagnosis as well as to training."""
        settings = {"batch_size": self._batch_size.value, "lr": self._typed_rate()}
        chosen = self._optimizer.value
        return settings if chosen == _OWN else settings | {"optimizer": chosen}

    def _typed_rate(self) -> float:
        try:
            return float(self._rate.value)
        except ValueError:
            cause = f"The learning rate is a number such as 3e-4, not {self._rate.value!r}."
            raise TableError(cause) from None


def _progress_html(status: TrainingStatus) -> str:
    if (progress := status.progress) is None:
        return ""
    ended = "Stopped" if progress.was_stopped or progress.error else "Done"
    state = {"running": "Training", "paused": "Paused", "ended": ended}[status.state]
    total = f" of {progress.total_steps:,}" if progress.total_steps else ""
    metrics = [f"{name} {value:.3g}" for name, value in progress.metrics.items() if name != "lr"]
    place = f"epoch {progress.epoch + 1}, {progress.steps:,}{total} steps"
    text = " · ".join([f"<b>{state}</b>", place, *metrics])
    return text + (f'<span role="alert">{escape(progress.error)}</span>' if progress.error else "")
