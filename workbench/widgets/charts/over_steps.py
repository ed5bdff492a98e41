"""The parts of a chart whose x axis is a run's steps. A dotted line marks each edit."""

from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from workbench.monitoring.columns import Array, steps_of
from workbench.monitoring.record import StepRecord
from workbench.monitoring.timeline import Timeline
from workbench.widgets.charts.colours import BLUE, GREY, RED, depth_colours
from workbench.widgets.charts.figures import (
    Plot,
    placeholder,
    plot,
    row_label,
    step_axis,
    text,
    tick,
    with_meta,
)

NO_STEPS = "No step has been recorded yet."
_MOST_EDITS = 40
# With more rows than this, a band replaces all lines but the highest and the lowest few.
_MOST_LINES = 12


def over_steps(run: Timeline, data: Sequence[Plot], *, panels: int = 1, **layout: Any) -> Plot:
    """A chart with `panels` step axes side by side, each with a mark at every edit."""
    suffixes = ["", *map(str, range(2, panels + 1))]
    texts: dict[int, list[str]] = {}
    for step, what in run.marks[-_MOST_EDITS:]:
        texts.setdefault(step, []).append(text(what))
    dots = {"color": GREY, "dash": "dot", "width": 1.5}
    pencil = {"text": "✎", "y": 1, "yanchor": "top", "xanchor": "left", "showarrow": False}
    pencil["bgcolor"] = "rgba(140,140,140,0.6)"  # It must show on a heat map too.
    shapes, annotations = [], []
    for (step, edits), suffix in product(texts.items(), suffixes):
        x, axes = step - 0.5, {"xref": f"x{suffix}", "yref": f"y{suffix} domain"}
        shapes.append({"type": "line", "x0": x, "x1": x, "y0": 0, "y1": 1, "line": dots, **axes})
        annotations.append({**pencil, "x": x, "hovertext": "<br>".join(edits), **axes})
    last = max(np.max(trace["x"], initial=0) for trace in data)
    steps = {f"xaxis{suffix}": step_axis(last) for suffix in suffixes}
    figure = plot(data, shapes=shapes, annotations=annotations, **steps, **layout)
    return with_meta(figure, overSteps=True)


def line(steps: Array, values: Array, name: str, style: Plot) -> Plot:
    mode = "lines+markers" if len(steps) < 30 else "lines"
    points = {"x": steps, "y": np.where(np.isfinite(values), values, np.nan), "marker": {"size": 4}}
    return {"type": "scatter", "mode": mode, "name": name, "line": style, **points}


def nonfinite_markers(steps: Array, heights: Any) -> list[Plot]:
    """A red cross at each of the steps where a value was NaN or infinite."""
    marker = {"color": RED, "symbol": "x", "size": 7}
    points = {"type": "scatter", "mode": "markers", "x": steps, "y": heights, "marker": marker}
    return [points | {"name": "NaN or inf", "hoverinfo": "x+name"}] if len(steps) else []


def lines_by_row(
    run: Timeline,
    against: Timeline | None,
    measure: Callable[[list[StepRecord], Mapping[str, str]], Mapping[str, Array]],
    why_empty: str,
) -> Plot:
    """A line for each row, coloured by depth. The other run appears as its median."""
    records = list(run.records)
    series, steps = measure(records, run.modules), steps_of(records)
    if not series:
        return placeholder(why_empty if records else NO_STEPS)
    data, names, values = [], list(series), np.array(list(series.values()))
    shown: Sequence[int] = range(len(names))
    if len(names) > _MOST_LINES:
        low, median, high = _quantiles(values, (0.05, 0.5, 0.95))
        edge, plain_line = {"width": 0}, {"mode": "lines", "hoverinfo": "skip"}
        data.append(line(steps, low, "", edge) | plain_line | {"showlegend": False})
        fill = {"fill": "tonexty", "fillcolor": "rgba(47,143,208,0.25)"}
        data.append(line(steps, high, f"90% of {len(names)} rows", edge) | plain_line | fill)
        data.append(line(steps, median, "median", {"color": BLUE, "width": 2}))
        typical = _quantiles(values.T, (0.5,))[0]
        order = np.argsort(typical)[: max(np.count_nonzero(~np.isnan(typical)), 1)]
        shown = sorted({*order[:2].tolist(), *order[-3:].tolist()})
    colours = depth_colours(len(names))
    for at in shown:
        style = {"color": colours[at], "width": 1.5}
        label = row_label(run.modules, names[at]).strip()
        hover = {
            "hovertext": label,
            "hovertemplate": "%{hovertext}<br>step %{x}: %{y}<extra></extra>",
        }
        data.append(line(steps, values[at], tick(run.modules, names[at]), style) | hover)
    if against and (others := measure(earlier := list(against.records), against.modules)):
        median = _quantiles(np.array(list(others.values())), (0.5,))[0]
        style = {"color": GREY, "dash": "dash", "width": 2}
        data.append(line(steps_of(earlier), median, "other run, median", style))
    legend = {
        "font": {"size": 10},
        "itemwidth": 30,
        "tracegroupgap": 0,
        "traceorder": "normal",
        "y": 0.5,
    }
    return over_steps(run, data, showlegend=True, legend=legend)


def _quantiles(values: Array, levels: Sequence[float]) -> list[Array]:
    """The quantiles of each column, ignoring NaNs. `np.nanquantile` loops in Python and is slow."""
    ordered, last = np.sort(values, 0), np.maximum((~np.isnan(values)).sum(0) - 1, 0)
    return [ordered[np.rint(level * last).astype(int), np.arange(len(last))] for level in levels]
