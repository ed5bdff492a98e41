"""The charts of a profile: an icicle of the rows' shares, and the memory along the step."""

from collections import Counter
from itertools import groupby
from operator import attrgetter

import numpy as np

from workbench.analysis.profiling.memory import PARTS
from workbench.analysis.profiling.profile import ProfiledStep
from workbench.errors import TableError
from workbench.memory import format_bytes
from workbench.session.labels import short_name
from workbench.widgets.charts.colours import BLUE, GREEN, GREY, ORANGE, PINK, RED, VIOLET
from workbench.widgets.charts.figures import (
    Plot,
    placeholder,
    plot,
    row_label,
    text,
    value_axis,
    with_title,
)

# By what an icicle can be of, its title and the columns that it adds up.
SHARES = {
    "time": ("Time of both passes", ["forward", "backward"]),
    "forward": ("Time of the forward pass", ["forward"]),
    "backward": ("Time of the backward pass", ["backward"]),
    "saved": ("Memory saved for the backward pass", ["saved"]),
}
# A bar with a smaller share of the whole is left out.
_LEAST_SHARE = 2e-4
_MOST_POINTS = 1000
_LEVEL_HEIGHT = 22
_LEAF_COLOURS = (BLUE, ORANGE, GREEN, PINK, VIOLET, RED)
_NO_HOVER = {"hoverinfo": "skip"}
_PARTS = {
    "weights": ("weights", GREY),
    "optimizer": ("optimiser state", VIOLET),
    "gradients": ("gradients", ORANGE),
    "activations": ("activations", BLUE),
}


def format_seconds(seconds: float) -> str:
    """A duration as text, such as `1.25 ms`."""
    for unit, size in (("µs", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * size:
            return f"{seconds / size:.3g} {unit}" if seconds else "0"
    return f"{seconds:.3g} s" if seconds < 999.5 else f"{seconds:,.0f} s"


def icicle(step: ProfiledStep, of: str | None = None) -> Plot:
    """It is drawn as bars, since the part of plotly that a screen loads has no icicles."""
    of = of or ("saved" if step.is_predicted else "time")
    if of not in SHARES:
        raise TableError(f"An icicle is of {', '.join(map(repr, SHARES))}, not of {of!r}.")
    title, columns = SHARES[of]
    values = dict(zip(step.frame.index, step.frame[columns].sum(axis=1).tolist(), strict=True))
    if not (total := values[""]):
        return with_title(placeholder("The profile has none."), title)
    paths = [path for path, value in values.items() if value >= _LEAST_SHARE * total]
    starts, depths, ends = {"": 0.0}, {"": 0}, {"": 0.0}
    for path in list(values)[1:]:
        parent = step.parents[path]
        starts[path] = ends[path] = ends[parent]
        ends[parent] += values[path]
        depths[path] = depths[parent] + 1
    describe = format_bytes if of == "saved" else format_seconds
    bars = {
        "type": "bar",
        "orientation": "h",
        "ids": paths,
        "base": [starts[path] for path in paths],
        "x": [values[path] for path in paths],
        "y": [depths[path] for path in paths],
        "text": [text(_own_name(step, path)) for path in paths],
        "hovertext": [
            f"{row_label(step.modules, path)}<br>{describe(values[path])}, "
            f"{values[path] / total:.1%}"
            for path in paths
        ],
        "hoverinfo": "text",
        "textposition": "inside",
        "insidetextanchor": "start",
        "textangle": 0,
        "insidetextfont": {"color": "#fff"},
        "width": 0.94,
        "marker": {"color": _colours(step, values, paths), "line": {"color": "#fff", "width": 0.4}},
    }
    levels = max(depths[path] for path in paths) + 1
    unit = {"ticksuffix": "B" if of == "saved" else "s", "exponentformat": "SI", "minexponent": 1}
    figure = plot(
        [bars],
        height=levels * _LEVEL_HEIGHT + 60,
        margin={"l": 12, "r": 12, "t": 28, "b": 24},
        xaxis=value_axis("", range=[0, total], showgrid=False, zeroline=False, **unit),
        yaxis={"range": [levels - 0.5, -0.5], "visible": False, "fixedrange": True},
        uniformtext={"minsize": 10, "mode": "hide"},
    )
    return with_title(figure, f"{title}: {describe(total)}")


def _own_name(step: ProfiledStep, path: str) -> str:
    name = path.removeprefix(step.parents[path]).lstrip(".:")
    return name if name.strip("0123456789") else f"{name} {short_name(step.modules[path])}".strip()


def _colours(step: ProfiledStep, values: dict[str, float], paths: list[str]) -> list[str]:
    """The kinds that cost most have a colour each. Rows with others below them are grey."""
    containers, costs = set(step.parents.values()), Counter[str]()
    for path in values.keys() - containers:
        costs.update({step.modules[path]: values[path]})
    colours = dict(zip((kind for kind, _ in costs.most_common()), _LEAF_COLOURS, strict=False))
    return ["#667585" if p in containers else colours.get(step.modules[p], GREY) for p in paths]


def memory_timeline(step: ProfiledStep) -> Plot:
    """Each phase has its share of the axis, which goes from row to row and not by the clock."""
    moments, places, labels, shapes, start = [], list[float](), [], [], 0.0
    for phase, group in groupby(step.moments, attrgetter("phase")):
        # Of neighbours that share a point, the highest is drawn, so that no peak is lost.
        size = -(-len(found := list(group)) // _MOST_POINTS)
        parts = (found[at : at + size] for at in range(0, len(found), size))
        found = [max(part, key=attrgetter("total")) for part in parts]
        width = 0.2 if phase == "optimizer" else 1.0
        moments += [*found, found[-1]]
        places += np.linspace(start, start + width, len(found) + 1).tolist()
        labels.append((start + width / 2, "optimiser" if phase == "optimizer" else phase))
        line = {"color": GREY, "width": 1, "dash": "dot"}
        shapes.append({"type": "line", "x0": start, "x1": start, "line": line})
        start += width
    hints = [f"{row_label(step.modules, m.path)}<br>{format_bytes(m.total)}" for m in moments]
    shown = [part for part in PARTS if any(getattr(moment, part) for moment in moments)]
    areas = [
        {
            "type": "scatter",
            "name": _PARTS[part][0],
            "ids": [moment.path for moment in moments],
            "x": places,
            "y": [getattr(moment, part) for moment in moments],
            "mode": "lines",
            "stackgroup": "memory",
            "line": {"color": _PARTS[part][1], "width": 1, "shape": "hv"},
            **({"hovertext": hints, "hoverinfo": "text"} if part == shown[-1] else _NO_HOVER),
        }
        for part in shown
    ]
    middles, names = zip(*labels, strict=True)
    figure = plot(
        areas,
        height=220,
        showlegend=True,
        hovermode="x",
        shapes=[shape | {"y0": 0, "y1": 1, "yref": "paper"} for shape in shapes[1:]],
        xaxis={"tickvals": middles, "ticktext": names, "showgrid": False, "zeroline": False},
        yaxis=value_axis("", ticksuffix="B", exponentformat="SI", rangemode="tozero"),
    )
    figure["layout"]["legend"]["traceorder"] = "normal"
    title = f"{'Predicted memory' if step.is_predicted else 'Memory'}: "
    return with_title(figure, f"{title}{format_bytes(step.peak.total)} at the peak")
