"""Keeps a screen's still picture current in the browser, which saves it with the notebook.

`update_display_data` cannot do that: it draws the widget anew, and a cell's result has no id.
"""

from collections.abc import Mapping
from typing import Any

import ipywidgets as widgets

from workbench.widgets.charts.figures import Plot
from workbench.widgets.still import markup
from workbench.widgets.views import StillCarrier, close_all

# extension/src/lab/stills.ts renders this type: as the widget while that lives, else as the HTML.
_MIME_TYPE = "application/vnd.torch-workbench.screen+json"


class StillPicture:
    """The still picture of one widget."""

    def __init__(self, widget: widgets.DOMWidget) -> None:
        self._widget = widget
        self._carrier = StillCarrier(screen=widget.model_id)
        self._figures: dict[str, Plot] = {}

    def show(self, text: str, figures: Mapping[str, Plot]) -> None:
        """`text` is HTML. The charts are drawn again only if a figure is a new object."""
        with self._carrier.hold_sync():
            self._carrier.text = text
            if list(map(id, figures.values())) != list(map(id, self._figures.values())):
                self._figures = dict(figures)
                self._carrier.charts = markup.charts(figures)

    def mimebundle(self) -> dict[str, Any]:
        return dict(self._widget._repr_mimebundle_()) | {
            _MIME_TYPE: {"version": 1, "model_id": self._widget.model_id},
            "text/html": self._carrier.text + self._carrier.charts,
        }

    def close(self) -> None:
        close_all(self._carrier)
