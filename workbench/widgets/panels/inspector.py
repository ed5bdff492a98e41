"""The panel for the selected row: its key figures, histograms, pictures and options."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from html import escape
from typing import Any

import pandas as pd
from torch.nn.parameter import is_lazy

from workbench.analysis.capture import CapturedPass
from workbench.editing.initialise import SCHEMES
from workbench.errors import TableError
from workbench.execution.operations import Operation
from workbench.execution.statistics import Figures, Summary, summarise
from workbench.model import interrupts, progress
from workbench.model.nested import tensors_in
from workbench.monitoring.record import WHATS, StepFigures
from workbench.monitoring.timeline import Timeline
from workbench.rows.options import format_shape
from workbench.rows.row import Row, join, parent_path
from workbench.session.labels import short_name
from workbench.widgets import ui
from workbench.widgets.charts import maps, pictures, run_charts
from workbench.widgets.charts.colours import BLUE, GREEN, ORANGE
from workbench.widgets.charts.distributions import histogram, pooled_rms
from workbench.widgets.charts.figures import Plot, as_thumbnail
from workbench.widgets.grid.records import (
    format_count,
    format_quantity,
    format_size,
    has_parameters,
)
from workbench.widgets.panels.form import Command, Form
from workbench.widgets.panels.origin import Origin
from workbench.widgets.views import Chart, button, hide_label, set_class

# These two need a setting, which only `bench.init` takes.
_SCHEMES = [scheme for scheme in SCHEMES if scheme not in ("constant", "sparse")]
# An operation has no tensors of its own.
_NO_ROW = Row("")


class Inspector:
    """Shows what was measured at the selected row and, in a pane of their own, its options."""

    def __init__(self, command: Command, named: Callable[[str], str], origin: Origin) -> None:
        """`named` gives a call in a note the bench's real name."""
        self._named, self.origin = named, origin
        self._title = ui.HTML().add_class("wb-title")
        self._key_figures = ui.HTML().add_class("wb-key-figures")
        self._chart = Chart()
        self._form = Form(command)
        # Choosing a scheme does not apply it, since arrow keys choose each one on their way.
        scheme = ui.Dropdown(options=_SCHEMES, tooltip="The scheme for new weights")
        below = "the selected rows and all below them"
        actions = [
            button("freeze", command, "Freeze", f"Stop training {below}"),
            button("unfreeze", command, "Unfreeze", f"Train {below} again"),
            hide_label(scheme),
            button("init", lambda n: command(n, scheme=scheme.value), "Init", f"Renew {below}"),
        ]
        self._weights = ui.Box(actions).add_class("wb-weights")
        measured = ui.VBox([origin.widget, self._key_figures, self._chart])
        measured.add_class("wb-measured")
        self._options = ui.VBox([self._form.widget, self._weights]).add_class("wb-settings")
        self.widget = ui.Box([self._title, measured, self._options]).add_class("wb-inspector")
        self._first: tuple[str, Row] | None = None
        self.clear()

    def clear(self) -> None:
        self.show({}, pd.DataFrame())
        self.show_measured(None, None, 0)

    def show(self, selected: Mapping[str, Row | Operation], shapes: pd.DataFrame) -> None:
        """The selected rows by path. The first is shown, and edits are for them all."""
        rows = {path: row for path, row in selected.items() if isinstance(row, Row)}
        path, first = next(iter(selected.items()), ("", None))
        operation = first if isinstance(first, Operation) else None
        self._first = None if first is None else (path, rows.get(path, _NO_ROW))
        self.origin.show_source(operation)
        has_weights = any(map(has_parameters, rows.values()))
        set_class(self._weights, "wb-hidden", not has_weights)
        if self._first is None:
            self._title.value = ""
            self._form.show(None)
        else:
            about = "operation" if operation else short_name(rows[path].module)
            about = about if len(selected) == 1 else f"and {len(selected) - 1} more"
            title = f"<b>{escape(path or 'root')}</b> <span>{escape(about)}</span>"
            self._title.value = f"{title}<div>{escape(_sizes(shapes, path))}</div>"
            self._form.show(rows.get(path), list(rows))
        set_class(self._options, "wb-hidden", self._form.is_empty and not has_weights)

    def show_measured(self, result: Figures | None, run: Timeline | None, step: int) -> None:
        """This is separate from `show`, since a run redraws charts while the user is typing."""
        if self._first is None:
            self._key_figures.value = ""
            self._chart.show([], "Select a row to see its statistics, pictures and options.")
            return
        path, row = self._first
        self._key_figures.value = _key_figures(path, row, result) if result else ""
        note = "" if result else "Press Run batch to see this row's activations and gradients."
        calls = len(result.calls.get(path, ())) if result else 1
        if calls != 1:
            note = f"The first of {calls} calls." if calls else "The pass never calls this row."
        if run and isinstance(result, StepFigures):
            figures, source = list(_over_time(path, result, run)), id(run)
            self._chart.cursor = step
        else:
            captured = result if isinstance(result, CapturedPass) else None
            if captured and path in captured.left_out:
                call = self._named(f"bench.run_batch(keep={path!r})")
                note = f"To save memory, it has no pictures: {call}."
            figures, source = [figure for figure in _figures(path, row, captured) if figure], 0
        for meta in (figure["layout"]["meta"] for figure in figures):
            meta["name"] = f"{path or 'root'} · {meta['name']}"
        self._chart.show(figures, note, subject=f"{source} {len(figures)} {path}")

    def close(self) -> None:
        self._first = None
        self._form.close()


def _sizes(shapes: pd.DataFrame, path: str) -> str:
    known: dict[Hashable, Any] = {name: shapes.at[path, name] for name in shapes}
    output, parameters, flops = known["output"], known["parameters"], known["flops"]
    sizes = [
        output is not None and f"→ {format_shape(output)}",
        parameters and f"{format_count(parameters)} parameters",
        output is not None and flops and format_quantity(flops, "FLOP"),
    ]
    return " · ".join(size.replace(" ", "\u00a0") for size in sizes if size)


def _key_figures(path: str, row: Row, result: Figures) -> str:
    """The root mean squares of the row's tensors, and the share of zeros in its output."""
    weights = (result.summaries.get((join(path, n), 0, "weight_gradient")) for n in row.parms or ())
    output, gradient = (result.summaries.get((path, 0, w)) for w in ("activation", "gradient"))
    figures = {
        "output rms": _rms([output]),
        "zeros": f"{output.zeros:.0%}" if output and output.count > output.nonfinite else "",
        "grad rms": _rms([gradient]),
        "weight grad rms": _rms(weights),
    }
    entries = (
        f"<div><small>{name}</small><b>{text}</b></div>" for name, text in figures.items() if text
    )
    return "".join(entries)


def _rms(summaries: Iterable[Summary | None]) -> str:
    found = [summary for summary in summaries if summary and summary.count]
    if any(summary.nonfinite for summary in found):
        return "⚠ NaN/inf"
    if not found:
        return ""
    size = pooled_rms(found)
    return f"{size:.3g}" if 0.1 <= size < 1000 else format_size(size)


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


def _grad_cam(result: CapturedPass, path: str) -> Plot | None:
    """It may take another pass."""
    with suppress(TableError), interrupts.skippable(), progress.task("Computing Grad-CAM"):
        return maps.grad_cam(result, path, 0, small=True)
    return None


def _figures(path: str, row: Row, result: CapturedPass | None) -> Iterator[Plot | None]:
    summaries = result.summaries if result else {}
    if result and path in result.calls:
        with suppress(TableError):
            yield maps.attention(result, path, 0, small=True)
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
        yield _grad_cam(result, path)
        record = result.calls[path][0]
        tokens = partial(result.tokens.along, path, 0) if result.tokens else None
        for value, title in ((record.value, "Feature maps"), (record.gradient, "Their gradients")):
            yield from (pictures.feature_maps(t, title, tokens) for t in tensors_in(value)[:1])
    if name is not None:
        yield pictures.weights(stored[name], name)
    if result:
        yield from map(pictures.saliency, tensors_in(result.input.gradient)[:1])
