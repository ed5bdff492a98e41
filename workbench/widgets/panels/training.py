"""The controls of the Train button's loop."""

from collections.abc import Callable
from html import escape
from typing import Any

import ipywidgets as widgets

from workbench.errors import TableError
from workbench.session.trainer import Trainer
from workbench.training.optimizers import OPTIMIZERS
from workbench.widgets.views import button, set_class

_OWN = "yours"
_HELD_OUT = [("none", 0.0), ("10%", 0.1), ("20%", 0.2)]


class TrainingBar:
    def __init__(
        self, trainer: Trainer, command: Callable[..., object], changed: Callable[[], None]
    ) -> None:
        """`changed` is called from the loop's thread when it has paused or ended."""
        self._trainer, self._changed = trainer, changed
        self.buttons = {
            "train": button("train", command, "Train", "", "play"),
            "step": button("step", command, "", "Train one step", "step-forward"),
            "stop": button("stop", command, "", "Stop training", "stop"),
        }
        self._given_optimizer: object = None
        # What the field said under each of the bench's earlier rates, for an undo to put back.
        self._source, self._typed = trainer.rate_source, dict[object, str]()
        self._is_filling = False
        self._epochs = widgets.BoundedIntText(10, min=1, max=10**6, description="epochs")
        self._batch_size = widgets.BoundedIntText(64, min=1, max=10**9, description="batch")
        # Text, since a number field will not take 3e-4 as it is typed.
        self._rate = widgets.Text(f"{trainer.rate:g}", description="lr", continuous_update=False)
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
        return bool(self._trainer.background and self._trainer.background.state != "ended")

    def perform(self, name: str) -> None:
        was_under_way = self.is_under_way
        if name in ("train", "step") and not was_under_way:
            self._start(paused=name == "step")
        if (loop := self._trainer.background) and self.is_under_way:
            orders: dict[str, Callable[[], None]] = {
                "train": loop.pause if was_under_way and loop.state == "running" else loop.resume,
                "step": loop.step,
                "stop": loop.stop,
                "rate": lambda: loop.training.set_rate(self._typed_rate()),
            }
            orders[name]()
        self.show()

    def show(self) -> None:
        loop = self._trainer.background
        state = loop.state if loop else "ended"
        label, icon, tooltip = {
            "running": ("Pause", "pause", "Pause after this step"),
            "paused": ("Resume", "play", "Go on training"),
            "ended": ("Train", "play", "Train on the data. You can edit the model meanwhile."),
        }[state]
        train = self.buttons["train"]
        train.description, train.icon, train.tooltip = label, icon, tooltip
        set_class(self.buttons["stop"], "wb-idle", state == "ended")
        for part in (self.buttons["step"], self.buttons["stop"], self.widget):
            set_class(part, "wb-hidden", self._trainer.samples is None and state == "ended")
        for control in self._fixed:
            control.disabled = state != "ended"
        self._progress.value = self._report()
        if (given := self._trainer.defaults.optimizer) is not self._given_optimizer:
            self._given_optimizer, is_named = given, isinstance(given, str)
            self._optimizer.options = list(OPTIMIZERS) if is_named else [_OWN]
            self._optimizer.value = str(given).lower() if is_named else _OWN
        if (source := self._trainer.rate_source) != self._source:
            self._typed[self._source] = self._rate.value
            self._source, self._is_filling = source, True
            self._rate.value = self._typed.get(source, f"{self._trainer.rate:g}")
            self._is_filling = False

    def _report(self) -> str:
        if (loop := self._trainer.background) is None:
            return ""
        training = loop.training
        ended = "Stopped" if loop.was_stopped or loop.fault else "Done"
        state = {"running": "Training", "paused": "Paused", "ended": ended}[loop.state]
        total = f" of {training.total:,}" if training.total else ""
        figures = [f"{name} {value:.3g}" for name, value in training.latest.items() if name != "lr"]
        place = f"epoch {training.epoch + 1}, {training.steps:,}{total} steps"
        said = " · ".join([f"<b>{state}</b>", place, *figures])
        return said + (f'<span role="alert">{escape(loop.fault)}</span>' if loop.fault else "")

    def settings(self) -> dict[str, Any]:
        """Those that a trial takes too."""
        settings = {"batch_size": self._batch_size.value, "lr": self._typed_rate()}
        chosen = self._optimizer.value
        return settings if chosen == _OWN else settings | {"optimizer": chosen}

    def _start(self, *, paused: bool) -> None:
        plan = {"epochs": self._epochs.value, "validation": self._held_out.value}
        self._trainer.start(self._changed, paused=paused, **plan, **self.settings())

    def _typed_rate(self) -> float:
        try:
            return float(self._rate.value)
        except ValueError:
            cause = f"The learning rate is a number such as 3e-4, not {self._rate.value!r}."
            raise TableError(cause) from None
