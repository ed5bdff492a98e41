"""The panel for the selected row: its options, histograms and pictures."""

from collections.abc import Iterator, Mapping
from html import escape

import ipywidgets as widgets
from torch.nn.parameter import is_lazy

from workbench.analysis.capture import CapturedPass
from workbench.editing.initialise import SCHEMES
from workbench.execution.statistics import Figures, summarise
from workbench.model.nested import tensors_in
from workbench.monitoring.record import WHATS, StepFigures
from workbench.monitoring.timeline import Timeline
from workbench.rows.row import Row, join, parent_path
from workbench.widgets.charts import maps, pictures, run_charts
from workbench.widgets.charts.distributions import histogram
from workbench.widgets.charts.figures import BLUE, GREEN, ORANGE, Plot, as_thumbnail
from workbench.widgets.grid.records import has_parameters
from workbench.widgets.panels.form import Command, Form
from workbench.widgets.views import Chart, button, hide_label, set_class

# These two need a setting, which only `bench.init` takes.
_SCHEMES = [scheme for scheme in SCHEMES if scheme not in ("constant", "sparse")]


class Inspector:
    """Shows the selected row's form, the buttons for its weights, and its charts."""

    def __init__(self, command: Command) -> None:
        self._title = widgets.HTML().add_class("wb-title")
        self._form = Form(command)
        # Choosing a scheme does not apply it, since arrow keys choose each one on their way.
        scheme = widgets.Dropdown(options=_SCHEMES, tooltip="The scheme for new weights")
        below = "the selected rows and all below them"
        actions = [
            button("freeze", command, "Freeze", f"Stop training {below}"),
            button("unfreeze", command, "Unfreeze", f"Train {below} again"),
            hide_label(scheme),
            button("init", lambda n: command(n, scheme=scheme.value), "Init", f"Renew {below}"),
        ]
        self._weights = widgets.Box(actions).add_class("wb-weights")
        self._chart = Chart()
        parts = [self._title, self._weights, self._form.widget, self._chart]
        self.widget = widgets.VBox(parts).add_class("wb-inspector")
        self._first: tuple[str, Row] | None = None
        self.show({})
        self.show_charts(None, None)

    def show(self, rows: Mapping[str, Row]) -> None:
        """The selected rows by path. The first is shown, and edits are for them all."""
        self._first = next(iter(rows.items()), None)
        set_class(self._weights, "wb-hidden", not any(map(has_parameters, rows.values())))
        if self._first is None:
            self._title.value = ""
            self._form.show(None)
            return
        path, row = self._first
        about = row.module if len(rows) == 1 else f"and {len(rows) - 1} more"
        self._title.value = f"<b>{escape(path or 'root')}</b> <span>{escape(about)}</span>"
        self._form.show(row, list(rows))

    def show_charts(self, result: Figures | None, run: Timeline | None) -> None:
        """This is separate from `show`, since a run redraws charts while the user is typing."""
        if self._first is None:
            self._chart.show([], "Select a row to see its options, histograms and pictures.")
            return
        path, row = self._first
        note = "" if result else "Press Run batch to see this row's activations and gradients."
        calls = len(result.calls.get(path, ())) if result else 1
        if calls != 1:
            note = f"The first of {calls} calls." if calls else "The pass never calls this row."
        if run and isinstance(result, StepFigures):
            self._chart.show(list(_over_time(path, result, run)), note)
        else:
            captured = result if isinstance(result, CapturedPass) else None
            if captured and path in captured.left_out:
                note = f"To save memory, it has no pictures: bench.run_batch(keep={path!r})."
            self._chart.show([figure for figure in _figures(path, row, captured) if figure], note)

    def close(self) -> None:
        self._first = None
        self._form.close()


def _over_time(path: str, now: StepFigures, run: Timeline) -> Iterator[Plot]:
    sizes = {
        name: summary.count
        for (name, _, what), summary in now.summaries.items()
        if what == "weight" and parent_path(name) == path
    }
    weight = max(sizes, key=sizes.__getitem__, default="")
    for what in WHATS:
        key = (path if what in ("activation", "gradient") else weight, 0, what)
        if key in now.summaries:
            made = run_charts.histograms(run, key[0], what)
            yield as_thumbnail(made, f"{what.replace('_', ' ').capitalize()}s by step")


def _figures(path: str, row: Row, result: CapturedPass | None) -> Iterator[Plot | None]:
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
        yield from maps.inspector_figures(result, path)
        record = result.calls[path][0]
        for value, title in ((record.value, "Feature maps"), (record.gradient, "Their gradients")):
            yield from (pictures.feature_maps(t, title) for t in tensors_in(value)[:1])
    if name is not None:
        yield pictures.weights(stored[name], name)
    if result:
        yield from map(pictures.saliency, tensors_in(result.input.gradient)[:1])
