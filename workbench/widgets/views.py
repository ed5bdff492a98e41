"""The two custom widgets. Their views are built from extension/src into `static/`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets as widgets
import traitlets
from plotly.graph_objects import Figure

from workbench.catalog.registry import KINDS

_STATIC = Path(__file__).parent / "static"


class Grid(anywidget.AnyWidget):
    """Rows travel as messages, not as a trait, so that an edit sends only what it changed."""

    _esm = _STATIC / "grid.js"
    _css = _STATIC / "screen.css"
    kinds: Any = traitlets.List().tag(sync=True)
    filter = traitlets.Unicode().tag(sync=True)

    def __init__(self) -> None:
        super().__init__()
        self._records: dict[str, dict[str, Any]] = {}

    def show(self, records: Sequence[dict[str, Any]]) -> None:
        self.kinds = [
            {
                "name": kind.name,
                "detail": kind.cls.__name__,
                "options": list(kind.options),
                "rank": len(kind.inputs[0]) if kind.inputs else 0,
            }
            for _, kind in sorted(KINDS.items())
        ]
        old, self._records = self._records, {record["key"]: record for record in records}
        changed = [record for record in records if old.get(record["key"]) != record]
        order = None if list(old) == list(self._records) else list(self._records)
        if changed or order:
            self.send({"type": "rows", "changed": changed, "order": order})

    def resend(self) -> None:
        records, self._records = list(self._records.values()), {}
        self.show(records)


class Chart(anywidget.AnyWidget):
    """Draws plotly figures. Plotly's own FigureWidget is heavy, and stale after a page reload."""

    _esm = _STATIC / "charts.js"
    figures: Any = traitlets.List(traitlets.Unicode()).tag(sync=True)
    # Shown above the figures, or in their place.
    note = traitlets.Unicode().tag(sync=True)
    # The path of the row to highlight.
    marked = traitlets.Unicode(None, allow_none=True).tag(sync=True)

    def show(self, figures: Sequence[Figure], note: str = "") -> None:
        with self.hold_sync():
            self.figures = [figure.to_json() for figure in figures]
            self.note = note


def close_all(widget: widgets.Widget) -> None:
    """ipywidgets closes neither a box's children nor a widget's layout and style."""
    parts = [
        *getattr(widget, "children", ()),
        *(getattr(widget, n, None) for n in ("layout", "style")),
    ]
    widget.close()
    for part in filter(None, parts):
        close_all(part)
