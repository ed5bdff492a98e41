"""The panel for the selected row: its options, histograms and pictures."""

from collections.abc import Callable, Iterator
from html import escape
from typing import Any

import ipywidgets as widgets
from plotly.graph_objects import Figure
from torch.nn.parameter import is_lazy

from workbench.engine.nested import tensors_in
from workbench.probe.batch import Pass
from workbench.probe.stats import summarise
from workbench.rows.row import Row, join
from workbench.widgets import pictures
from workbench.widgets.charts import BLUE, GREEN, ORANGE, histogram
from workbench.widgets.form import Form
from workbench.widgets.views import Chart


class Inspector:
    def __init__(self, set_option: Callable[[str, Any], object]) -> None:
        self._title = widgets.HTML().add_class("wb-title")
        self._form = Form(set_option)
        self._chart = Chart()
        parts = [self._title, self._form.widget, self._chart]
        self.widget = widgets.VBox(parts).add_class("wb-inspector")
        self.clear()

    def clear(self) -> None:
        self._title.value = ""
        self._form.show(None)
        self._chart.show([], "Select a row to see its options, histograms and pictures.")

    def show(self, path: str, row: Row, result: Pass | None) -> None:
        self._title.value = f"<b>{escape(path or 'root')}</b> <span>{escape(row.module)}</span>"
        self._form.show(row)
        note = "" if result else "Press Run batch to see this row's activations and gradients."
        calls = len(result.calls.get(path, ())) if result else 1
        if calls != 1:
            note = f"The first of {calls} calls." if calls else "The pass never calls this row."
        self._chart.show([figure for figure in _figures(path, row, result) if figure], note)

    def close(self) -> None:
        self._form.close()


def _figures(path: str, row: Row, result: Pass | None) -> Iterator[Figure | None]:
    summaries = result.summaries if result else {}
    for what, title, colour in (
        ("activation", "Activations", BLUE),
        ("gradient", "Gradients", ORANGE),
    ):
        if summary := summaries.get((path, 0, what)):
            yield histogram(summary, title, colour)
    stored = {n: t for n, t in (row.parms or {}).items() if not (is_lazy(t) or t.is_meta)}
    # The main weight stands for the row; a bias has too few values to make a histogram.
    name = max(stored, key=lambda key: stored[key].numel(), default=None)
    if name is not None:
        yield histogram(summarise([stored[name]]), name, GREEN)
        if summary := summaries.get((join(path, name), 0, "weight_gradient")):
            yield histogram(summary, f"{name} gradient", ORANGE)
    if result and path in result.calls:
        record = result.calls[path][0]
        for value, title in ((record.value, "Feature maps"), (record.gradient, "Their gradients")):
            yield from (pictures.feature_maps(t, title) for t in tensors_in(value)[:1])
    if name is not None:
        yield pictures.weights(stored[name], name)
    if result:
        yield from map(pictures.saliency, tensors_in(result.input.gradient)[:1])
