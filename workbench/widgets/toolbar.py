"""The row of controls above the grid."""

from collections.abc import Callable

import ipywidgets as widgets
import pandas as pd

from workbench.api.session import Session
from workbench.engine.devices import available_devices
from workbench.widgets.records import brief_count

# Command, icon, label and tooltip.
_BUTTONS = (
    ("undo", "undo", "", "Undo (Ctrl+Z)"),
    ("redo", "redo", "", "Redo (Ctrl+Shift+Z)"),
    ("add", "plus", "Row", "Add a row (Insert or Alt+Enter)"),
    ("duplicate", "clone", "", "Duplicate (Ctrl+D)"),
    ("outdent", "outdent", "", "Outdent (Alt+Left)"),
    ("indent", "indent", "", "Indent (Alt+Right)"),
    ("remove", "trash", "", "Delete (Delete)"),
    ("run", "play", "Run batch", "One forward and backward pass (Ctrl+Enter)"),
    ("problem", "exclamation-triangle", "Problem", ""),
)


class Toolbar:
    def __init__(self, command: Callable[..., object]) -> None:
        self._command = command
        self._buttons = {}
        for name, icon, label, tooltip in _BUTTONS:
            button = widgets.Button(icon=icon, description=label, tooltip=tooltip)
            button.on_click(lambda _, name=name: command(name))
            self._buttons[name] = button.add_class(f"wb-{name}")
        self._device = widgets.Dropdown(tooltip="The model's device").add_class("wb-device")
        self._device.observe(self._device_chosen, "value")
        self._filling = False
        self.filter = widgets.Text(placeholder="filter…", tooltip="Filter rows (Ctrl+F)")
        self.filter.add_class("wb-filter")
        self._totals = widgets.HTML().add_class("wb-totals")
        parts = [*self._buttons.values(), self._device, self.filter, self._totals]
        self.widget = widgets.HBox(parts).add_class("wb-toolbar")

    def show(self, session: Session, shapes: pd.DataFrame) -> None:
        _set_class(self._buttons["undo"], "wb-idle", not session.history.undoable)
        _set_class(self._buttons["redo"], "wb-idle", not session.history.redoable)
        problems = shapes["problem"].dropna()
        _set_class(self._buttons["problem"], "wb-hidden", problems.empty)
        self._buttons["problem"].tooltip = "".join(
            f"{p}: {text}" for p, text in problems[:1].items()
        )
        self.show_device(session)
        root = shapes.iloc[0]
        totals = [f"{brief_count(root['parameters'])} parameters"]
        if root["output"] is not None and root["flops"]:
            flops = brief_count(root["flops"])
            totals.append(f"{flops}FLOP" if flops[-1].isalpha() else f"{flops} FLOP")
        totals.append("train mode" if session.model.training else "eval mode")
        self._totals.value = " · ".join(totals)

    def show_device(self, session: Session) -> None:
        device = str(session.placement.device or "cpu")
        self._filling = True
        self._device.options = list(dict.fromkeys([*available_devices(), device]))
        self._device.value = device
        self._filling = False

    def _device_chosen(self, change: dict[str, str]) -> None:
        if not self._filling:
            self._command("device", {"device": change["new"]})


def _set_class(button: widgets.Button, name: str, on: bool) -> None:
    """Undo is dimmed by a class, since a button that is disabled drops the keyboard's focus."""
    (button.add_class if on else button.remove_class)(name)
