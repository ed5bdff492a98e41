"""The options of one row, as a form."""

from collections.abc import Callable
from html import escape
from typing import Any

import ipywidgets as widgets

from workbench.api.labels import typeable_options
from workbench.catalog.option import Option
from workbench.catalog.registry import KINDS
from workbench.rows.errors import TableError
from workbench.rows.options import format_value, is_literal, parse_value
from workbench.rows.row import Row
from workbench.widgets.views import close_all


class Form:
    def __init__(self, set_option: Callable[[str, Any], object]) -> None:
        self._set_option = set_option
        self._defaults: dict[str, Any] = {}
        self._filling = False
        # Controls are reused from row to row, so one that has the focus keeps it over an edit.
        self._controls: dict[tuple[str, tuple[str, ...] | type], widgets.Widget] = {}
        self._error = widgets.HTML().add_class("wb-form-error")
        self.widget = widgets.VBox().add_class("wb-form")

    def show(self, row: Row | None) -> None:
        kind = KINDS.get(row.module) if row else None
        values = typeable_options(row) if row else {}
        if kind and row and row.live is not None:
            options = kind.read_options(row.live, defaults=True)
            values = {name: value for name, value in options.items() if is_literal(value)}
        self._defaults = kind.defaults if kind else {}
        self._filling = True
        controls = [
            self._control(name, value, kind.options.get(name) if kind else None)
            for name, value in values.items()
        ]
        self._filling = False
        self._error.value = ""
        self.widget.children = [*controls, self._error]

    def close(self) -> None:
        for widget in (*self._controls.values(), self._error):
            close_all(widget)

    def _control(self, name: str, value: Any, option: Option | None) -> widgets.Widget:
        choices = option.choices if option and value in option.choices and not option.types else ()
        form = choices or (bool if isinstance(value, bool) else str)
        if (name, form) not in self._controls:
            if choices:
                control = widgets.Dropdown(options=choices)
            else:
                control = (
                    widgets.Checkbox() if form is bool else widgets.Text(continuous_update=False)
                )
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
            if isinstance(control, widgets.Text):
                value = parse_value(value) if value.strip() else self._defaults.get(name)
            self._error.value = ""
            self._set_option(name, value)
        except TableError as error:
            self._error.value = escape(error.cause)
