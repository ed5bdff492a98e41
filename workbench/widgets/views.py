"""The custom widgets, whose views are built from extension/src into `static/`, and helpers."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import anywidget
import ipywidgets as widgets
import traitlets
from plotly.graph_objects import Figure

from workbench.widgets.charts.figures import Plot, as_json
from workbench.widgets.grid.catalogue import catalogue


def _static(name: str) -> str:
    """Given a path instead, anywidget would keep each widget alive, and with it a model."""
    return (Path(__file__).parent / "static" / name).read_text(encoding="utf-8")


class _Library(anywidget.AnyWidget):
    _esm = traitlets.Unicode().tag(sync=True)


class _Borrower(anywidget.AnyWidget):
    """A widget with megabytes of code, which one library widget holds for the whole kernel.

    A page that loads asks for every widget's state at once, and gives up after four seconds.
    """

    _esm = _static("borrower.js")
    _bundle: ClassVar[str]
    _libraries: ClassVar[dict[str, _Library]] = {}
    library = anywidget.WidgetTrait().tag(sync=True)

    def __init__(self, **traits: Any) -> None:
        library = self._libraries.get(self._bundle)
        if library is None or library.comm is None:
            library = self._libraries[self._bundle] = _Library(_esm=_static(self._bundle))
        super().__init__(library=library, **traits)


class Grid(_Borrower):
    """Rows travel as messages, not as a trait, so that an edit sends only what it changed."""

    _bundle = "grid.js"
    _css = _static("screen.css")
    kinds: Any = traitlets.List().tag(sync=True)
    filter = traitlets.Unicode().tag(sync=True)
    # Which columns of figures show, where there is no room for all: "shapes" or "gradients".
    figures = traitlets.Unicode("shapes").tag(sync=True)
    # Whether the model has changed since the activations and gradients were measured.
    stale = traitlets.Bool().tag(sync=True)
    # For rows that are no model: the only columns to show, with their titles.
    headers: Any = traitlets.Dict().tag(sync=True)
    editable = traitlets.Bool(True).tag(sync=True)

    def __init__(self, **traits: Any) -> None:
        super().__init__(**traits)
        self._records: dict[str, dict[str, Any]] = {}

    @property
    def records(self) -> list[dict[str, Any]]:
        return list(self._records.values())

    def record(self, key: str) -> dict[str, Any] | None:
        return self._records.get(key)

    def show(self, records: Sequence[dict[str, Any]]) -> None:
        self.kinds = catalogue()
        old, self._records = self._records, {record["key"]: record for record in records}
        changed = [record for record in records if old.get(record["key"]) != record]
        order = None if list(old) == list(self._records) else list(self._records)
        if changed or order:
            self.send({"type": "rows", "changed": changed, "order": order})

    def patch(self, cells: Mapping[str, Mapping[str, Any]]) -> None:
        """Change some of the rows' cells, by key."""
        old = self._records
        merged = ({**old[key], **new} for key, new in cells.items() if key in old)
        if changed := [record for record in merged if record != old[record["key"]]]:
            old.update((record["key"], record) for record in changed)
            self.send({"type": "rows", "changed": changed, "order": None})

    def resend(self) -> None:
        records, self._records = list(self._records.values()), {}
        self.show(records)


class Chart(_Borrower):
    """Draws plotly figures. Plotly's own FigureWidget is heavy, and stale after a page reload."""

    _bundle = "charts.js"
    figures: Any = traitlets.List(traitlets.Unicode()).tag(sync=True)
    # Shown above the figures, or in their place.
    note = traitlets.Unicode().tag(sync=True)
    # The path of the row to highlight.
    marked = traitlets.Unicode(None, allow_none=True).tag(sync=True)

    def show(self, figures: Sequence[Figure | Plot], note: str = "") -> None:
        with self.hold_sync():
            self.figures = list(map(as_json, figures))
            self.note = note


class Styles(anywidget.AnyWidget):
    """For a view that may have no grid, which is what brings the styles to a screen."""

    _esm = "export default { render({ el }) { el.hidden = true; } };"
    _css = _static("screen.css")


class CodeListings(anywidget.AnyWidget):
    """Pieces of source, each with a button that copies it."""

    _esm = _static("code.js")
    listings: Any = traitlets.List().tag(sync=True)


def button(
    name: str, command: Callable[[str], object], label: str, tooltip: str, icon: str = ""
) -> widgets.Button:
    made = widgets.Button(icon=icon, description=label, tooltip=tooltip)
    made.on_click(lambda _: command(name))
    return made.add_class(f"wb-{name}")


def hide_label(control: widgets.DOMWidget) -> Any:
    """Its tooltip becomes a label that only a screen reader meets."""
    control.description = control.tooltip
    return control.add_class("wb-unlabelled")


def set_class(widget: widgets.DOMWidget, name: str, on: bool) -> None:
    (widget.add_class if on else widget.remove_class)(name)


def close_all(widget: widgets.Widget) -> None:
    """ipywidgets closes neither a box's children nor a widget's layout and style."""
    parts = [
        *getattr(widget, "children", ()),
        *(getattr(widget, n, None) for n in ("layout", "style")),
    ]
    widget.close()
    for part in filter(None, parts):
        close_all(part)
