"""The row of controls above the grid."""

from collections.abc import Callable, Iterable

import ipywidgets as widgets
import pandas as pd

from workbench.model.devices import Placement, available_devices
from workbench.session.view import View
from workbench.widgets.views import button, hide_label, set_class

# Command, icon, label and tooltip.
_BUTTONS = (
    ("undo", "undo", "", "Undo (Ctrl+Z)"),
    ("redo", "redo", "", "Redo (Ctrl+Shift+Z)"),
    ("add", "plus", "Row", "Add a row (Insert or Alt+Enter)"),
    ("kinds", "th-list", "", "Find a kind to add (Ctrl+K)"),
    ("duplicate", "clone", "", "Duplicate (Ctrl+D)"),
    ("outdent", "outdent", "", "Outdent (Alt+Left)"),
    ("indent", "indent", "", "Indent (Alt+Right)"),
    ("remove", "trash", "", "Delete (Delete)"),
    ("run", "play", "Run batch", "One forward and backward pass (Ctrl+Enter)"),
    ("code", "code", "Code", "Show or hide the edits and the model as Python"),
    ("problem", "exclamation-triangle", "Problem", ""),
)


def filter_box() -> widgets.Text:
    box = widgets.Text(placeholder="filter…", tooltip="Filter rows (Ctrl+F)")
    return hide_label(box).add_class("wb-filter")


class Toolbar:
    """The buttons for editing, the device menu, the filter and the choice of columns."""

    def __init__(self, command: Callable[..., object], training: Iterable[widgets.Button]) -> None:
        self._command = command
        self._buttons = {
            name: button(name, command, label, tooltip, icon)
            for name, icon, label, tooltip in _BUTTONS
        }
        self._device = hide_label(widgets.Dropdown(tooltip="The model's device")).add_class(
            "wb-device"
        )
        self._device.observe(self._device_chosen, "value")
        self._filling = False
        self.filter = filter_box()
        self.figures = widgets.ToggleButtons(
            options=[("Shapes", "shapes"), ("Gradients", "gradients")],
            tooltips=["Show shapes, FLOPs and memory", "Show activations and gradients"],
        )
        self.figures.add_class("wb-tabs").add_class("wb-figures")
        *edits, code, problem = self._buttons.values()
        parts = [*edits, *training, code, problem, self._device, self.filter, self.figures]
        self.widget = widgets.HBox(parts).add_class("wb-toolbar")

    def show(self, view: View, shapes: pd.DataFrame) -> None:
        # Dimmed by a class, since a button that is disabled drops the keyboard's focus.
        set_class(self._buttons["undo"], "wb-idle", not view.can_undo)
        set_class(self._buttons["redo"], "wb-idle", not view.can_redo)
        problems = shapes["problem"].dropna()
        set_class(self._buttons["problem"], "wb-hidden", problems.empty)
        self._buttons["problem"].tooltip = "".join(
            f"{p}: {text}" for p, text in problems[:1].items()
        )

    def show_code_is_open(self, is_open: bool) -> None:
        set_class(self._buttons["code"], "wb-pressed", is_open)

    def show_device(self, placement: Placement) -> None:
        device = str(placement.device or "cpu")
        self._filling = True
        self._device.options = list(dict.fromkeys([*available_devices(), device]))
        self._device.value = device
        self._filling = False

    def _device_chosen(self, change: dict[str, str]) -> None:
        if not self._filling:
            self._command("device", {"device": change["new"]})
