"""The Versions tab: the rows of `bench.versions`, and a button that restores one."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import ipywidgets as widgets

from workbench.session.session import Session
from workbench.widgets.grid.records import format_count
from workbench.widgets.views import button, hide_label

_ABOUT = "★ marks saved weights. Other versions keep the current weights, as undo does."


class VersionList:
    """The list is filled only while it shows, since that reads all the weights."""

    def __init__(self, session: Session, command: Callable[..., object]) -> None:
        self._session, self._is_open = session, False
        self.choice = hide_label(widgets.Select(rows=7, tooltip="Versions of the model"))
        self.restore = button(
            "restore",
            lambda name: command(name, {"version": self.choice.value}),
            "Restore",
            "Go to the chosen version",
        ).add_class("wb-offer")
        self.restore.add_class("wb-once")
        footer = widgets.HBox([self.restore, widgets.HTML(_ABOUT)])
        self.widget = widgets.VBox([self.choice, footer]).add_class("wb-versions")

    def set_open(self, is_open: bool) -> None:
        self._is_open = is_open
        self.refresh()

    def refresh(self) -> None:
        if not self._is_open:
            return
        versions = self._session.versions()
        rows = reversed(versions.to_dict("index").items())
        self.choice.options = [(_label(number, row), number) for number, row in rows]
        self.choice.value = versions["current"].idxmax()


def _label(number: Hashable, row: Mapping[Hashable, Any]) -> str:
    parts = [f"{number} ★" if row["saved"] else str(number), row["edit"].removesuffix(".")]
    parts.append(f"{format_count(row['parameters'])} parameters")
    return " · ".join([*parts, "current"] if row["current"] else parts)
