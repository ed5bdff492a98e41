"""The options of one row, as a form."""

from collections.abc import Callable, Sequence
from html import escape
from typing import Any

import ipywidgets as widgets

from workbench.catalog.option import Option
from workbench.catalog.registry import KINDS
from workbench.errors import TableError
from workbench.rows.options import format_value, is_literal, parse_value
from workbench.rows.row import Row
from workbench.rows.wires import wires_in
from workbench.session.labels import typeable_options
from workbench.widgets import ui
from workbench.widgets.grid.refusals import Refusal, alone_label
from workbench.widgets.views import button, close_all, set_class

# Carries out a command on the selected rows, and returns its refusal if there is one.
Command = Callable[..., Refusal | None]


class Form:
    """A control for each option. Changing one sets that option on all the selected rows."""

    def __init__(self, command: Command) -> None:
        self._command = command
        self._path: str | None = None
        self._refused: dict[str, Any] = {}
        self._defaults: dict[str, Any] = {}
        self._filling = False
        # Controls are reused from row to row, so one that has the focus keeps it over an edit.
        self._controls: dict[tuple[str, tuple[str, ...] | type], widgets.Widget] = {}
        self._error = ui.HTML().add_class("wb-form-error")
        tooltip = "Set it, and leave the sizes that are tied to it as they are"
        self._alone = button("alone", lambda _: self._set(self._refused, False), "", tooltip)
        self._alone.add_class("wb-offer")
        self.widget = ui.VBox().add_class("wb-form")

    def show(self, row: Row | None, paths: Sequence[str] = ()) -> None:
        """`row` is at the first of `paths`, all of which an edit is for."""
        self._path = paths[0] if paths else None
        self._alone.description = alone_label(len(paths))
        kind = KINDS.get(row.module) if row else None
        values = typeable_options(row) if row else {}
        if kind and row and row.live is not None:
            options = kind.read_options(row.live, defaults=True)
            values = {name: value for name, value in options.items() if is_literal(value)}
            values = wires_in(row.options) | values
        self._defaults = kind.defaults if kind else {}
        self._filling = True
        controls = [
            self._control(name, value, kind.options.get(name) if kind else None)
            for name, value in values.items()
        ]
        self._filling = False
        self._show_refusal(None)
        # Below a long form, a refusal would be out of sight.
        self.widget.children = [self._error, self._alone, *controls]

    @property
    def is_empty(self) -> bool:
        return self.widget.children[-1] is self._alone

    def close(self) -> None:
        for widget in (*self._controls.values(), self._error, self._alone):
            close_all(widget)

    def _control(self, name: str, value: Any, option: Option | None) -> widgets.Widget:
        choices = option.choices if option and value in option.choices and not option.types else ()
        form = choices or (bool if isinstance(value, bool) else str)
        if (name, form) not in self._controls:
            if choices:
                control = ui.Dropdown(options=choices)
            else:
                control = ui.Checkbox() if form is bool else ui.Text(continuous_update=False)
            control.description = control.tooltip = name
            control.observe(self._changed, "value")
            self._controls[name, form] = control
        control = self._controls[name, form]
        control.value = format_value(value) if form is str else value
        return control

    def _changed(self, change: dict[str, Any]) -> None:
        if self._filling:
            return
        control, value = change["owner"], change["new"]
        name = control.description
        try:
            if isinstance(control, ui.Text):
                value = parse_value(value) if value.strip() else self._defaults.get(name)
        except TableError as error:
            self._show_refusal(Refusal.of(error))
        else:
            self._set({name: value}, True)

    def _set(self, options: dict[str, Any], follow: bool) -> None:
        self._refused = options
        self._show_refusal(self._command("set", options=options, follow=follow))

    def _show_refusal(self, refusal: Refusal | None) -> None:
        self._error.value = escape(refusal.message_at(self._path)) if refusal else ""
        set_class(self._alone, "wb-hidden", not (refusal and refusal.is_tied))
