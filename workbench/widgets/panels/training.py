"""The training bar: it shows the loop of a session's model, and the settings for the next one."""

import threading
from collections.abc import Callable
from html import escape
from numbers import Real
from typing import Any

from workbench.editing.learning_rate import require_lr
from workbench.errors import TableError
from workbench.session.session import Session
from workbench.session.view import Progress, TrainingStatus
from workbench.training.data import own_batch_size
from workbench.widgets import ui
from workbench.widgets.panels.indicator import show_indicators
from workbench.widgets.run_summary import figures_text, place_text
from workbench.widgets.views import button, set_class

_OWN = "yours"
_HELD_OUT = (0.0, 0.1, 0.2)
_STOPS_EARLY = "It stops once the loss no longer falls. Type a number to train for exactly so long."
_STATES = {
    "running": "Training",
    "held": "Waiting for the cell",
    "finishing": "Finishing the step",
    "paused": "Paused",
    "fitting": "Training in fit",
    "done": "Done",
    "stopped": "Stopped",
    "watching": "Watching your loop",
    "watched": "Your loop has ended",
}


class TrainingBar:
    """Each button has one meaning, so a click that arrives late cannot do the opposite."""

    def __init__(self, session: Session, command: Callable[..., object]) -> None:
        self._session, self._command = session, command
        tooltip = "Train on the data. You can edit the model meanwhile."
        self.buttons = {
            "train": button("train", command, "Train", tooltip, "play"),
            "pause": button("pause", command, "Pause", "Pause after this step", "pause"),
            "resume": button("resume", command, "Resume", "Go on training", "play"),
            "step": button("step", command, "", "Train one step", "step-forward"),
            "stop": button("stop", command, "", "Stop training", "stop"),
        }
        for name in ("train", "pause", "resume"):
            self.buttons[name].add_class("wb-train").add_class("wb-once")
        # The training thread draws too.
        self._lock, self._is_drawing = threading.RLock(), False
        self._drawn_rate: str | None = None
        # Text, since a number field will not take 3e-4 as it is typed.
        self._rate = ui.Text(description="lr", placeholder="its own", continuous_update=False)
        self._rate.tooltip = "The first parameter group's rate. You can change it while it trains."
        self._fields = {
            "lr": self._rate,
            "epochs": ui.BoundedIntText(min=1, max=10**15, description="epochs"),
            "batch_size": ui.BoundedIntText(min=1, max=10**15, description="batch"),
            "optimizer": ui.Dropdown(description="optimiser"),
            "validation": ui.Dropdown(description="held out"),
        }
        for name, control in self._fields.items():
            control.observe(lambda change, name=name: self._changed(name, change["new"]), "value")
        self._progress = ui.HTML().add_class("wb-progress")
        self.widget = ui.HBox([*self._fields.values(), self._progress])
        self.widget.add_class("wb-training")
        show_indicators()
        self.show()

    def start(self, *, paused: bool) -> None:
        _parse_rate(self._rate.value)  # The session has refused it, and still has another.
        self._session.trainer.start(paused=paused)

    def choose(self, name: Any, value: Any) -> None:
        """Send a field's new value to the session."""
        if name == "lr":
            rate, self._drawn_rate = _parse_rate(value), None
            self._session.trainer.choose_lr(rate)
        elif name == "optimizer":
            self._session.set_input(name, value)
        else:
            self._session.trainer.choose(name, value)

    def show(self) -> None:
        with self._lock:
            self._is_drawing = True
            try:
                self._draw(self._session.view.training)
            finally:
                self._is_drawing = False

    def _changed(self, name: str, value: Any) -> None:
        with self._lock:
            if self._is_drawing:
                return
        self._command("choose", {"name": name, "value": value})
        self.show()

    def _draw(self, status: TrainingStatus) -> None:
        state, has_data = status.progress and status.progress.state, status.data is not None
        is_in_cell = status.progress is not None and status.progress.is_in_cell
        shown = {
            "train": not status.is_under_way,
            "pause": state in ("running", "held", "fitting"),
            "resume": state in ("finishing", "paused"),
            "step": has_data,
            "stop": has_data,
        }
        for name, control in self.buttons.items():
            set_class(control, "wb-hidden", not shown[name])
        self.buttons["pause"].disabled = self.buttons["step"].disabled = state == "fitting"
        set_class(self.buttons["stop"], "wb-idle", not status.is_under_way)
        set_class(self.widget, "wb-hidden", not (has_data or status.progress))
        for control in self._fields.values():
            set_class(control, "wb-hidden", not has_data)
            control.disabled = status.is_under_way and (is_in_cell or control is not self._rate)
        if has_data:
            self._draw_fields(status)
        self._progress.value = _progress_html(status.progress) if status.progress else ""

    def _draw_fields(self, status: TrainingStatus) -> None:
        # Text that is no number stays until the user corrects it, or the rate changes.
        if (rate := "" if status.lr is None else f"{status.lr:g}") != self._drawn_rate:
            self._rate.value = self._drawn_rate = rate
        epochs = self._fields["epochs"]
        epochs.value, epochs.description = status.epochs, "max " * status.stops_early + "epochs"
        epochs.tooltip = _STOPS_EARLY if status.stops_early else "Passes through the data"

        batch, size = self._fields["batch_size"], own_batch_size(status.data)
        batch.value, batch.disabled = size or status.batch_size, batch.disabled or size is not None
        batch.tooltip = "The samples in a batch" if size is None else "The DataLoader's batch size"
        set_class(batch, "wb-hidden", size == 0)

        given = status.optimizer
        if not isinstance(given, str | None):
            _offer(self._fields["optimizer"], {_OWN: _OWN}, _OWN)
        else:
            names = [] if status.is_under_way else self._session.trainer.usable_optimizers()
            name = given.lower() if given else names[0]
            _offer(self._fields["optimizer"], {each: each for each in (*names, name)}, name)

        held_out: Any = 0.0 if status.validation is None else status.validation
        shares = sorted({*_HELD_OUT, float(held_out)}) if isinstance(held_out, Real) else []
        labels = {f"{100 * share:g}%" if share else "none": share for share in shares}
        _offer(self._fields["validation"], labels or {_OWN: _OWN}, held_out if shares else _OWN)


def _offer(dropdown: ui.Dropdown, options: dict[str, Any], value: Any) -> None:
    with dropdown.hold_sync():
        if dropdown.options != tuple(options.items()):
            dropdown.options = tuple(options.items())
        dropdown.value = value


def _parse_rate(text: str) -> float | None:
    if not text.strip():
        return None
    try:
        rate = float(text)
    except ValueError:
        raise TableError(f"The learning rate is a number such as 3e-4, not {text!r}.") from None
    require_lr(rate)
    return rate


def _progress_html(progress: Progress) -> str:
    marks = f'data-wb-loop="{progress.loop_id}"' + " data-wb-interrupt" * progress.is_in_cell
    figures, error = escape(figures_text(progress.timeline)), ""
    if progress.is_outdated and figures:
        figures = f'<span class="wb-earlier">before the last change, {figures}</span>'
    if progress.error:
        error = f'<span role="alert">{escape(progress.error)}</span>'
    parts = f"<b {marks}>{_STATES[progress.state]}</b>", place_text(progress), figures
    return " · ".join(filter(None, parts)) + error
