"""Plotly figures of a whole pass, and of one tensor's distribution."""

from html import escape
from typing import Any

import plotly.graph_objects as go

from workbench.api.labels import short_name
from workbench.probe.batch import Pass
from workbench.probe.stats import Summary
from workbench.rows.row import parent_path

# Okabe and Ito's colours, which people with any kind of colour blindness can tell apart.
BLUE, ORANGE, GREEN, RED = "#3d9bd9", "#e69f00", "#009e73", "#d55e00"


def text(value: str) -> str:
    """Plotly reads its labels as HTML, and hands what lies between dollar signs to MathJax."""
    return escape(value, quote=False).replace("$", "&#36;")


def gradient_flow(result: Pass) -> go.Figure:
    """The root mean square of the gradient at each row's output, and of its own weights'."""
    outputs = _by_row(result, "gradient")
    weights: dict[str, list[Summary]] = {}
    for (path, _, what), summary in result.summaries.items():
        if what == "weight_gradient" and parent_path(path) in result.calls:
            weights.setdefault(parent_path(path), []).append(summary)
    sizes = {path: summary.rms for path, summary in outputs.items() if summary.rms > 0}
    weight_sizes = {path: size for path, parts in weights.items() if (size := _pooled(parts)) > 0}
    figure = _over_rows(result, {"type": "log", "title": "root mean square", "tickformat": ".0e"})
    figure.add_scatter(
        **_points(result, sizes), name="output gradient", mode="lines+markers", marker_color=BLUE
    )
    figure.add_scatter(
        **_points(result, weight_sizes),
        name="weight gradient",
        mode="markers",
        marker={"color": ORANGE, "symbol": "diamond", "size": 8},
    )
    # A logarithmic axis has no place for these, and they are the rows that matter most.
    floor = min([*sizes.values(), *weight_sizes.values()], default=1.0) / 3
    _flag(figure, result, "zero", floor, [path for path, s in outputs.items() if s.rms == 0])
    _flag(figure, result, "NaN or inf", floor, [path for path, s in outputs.items() if s.nonfinite])
    return figure


def activation_spread(result: Pass) -> go.Figure:
    """Each row's quartiles, with whiskers around the middle 99% of its output."""
    outputs = _by_row(result, "activation")
    finite = {path: summary for path, summary in outputs.items() if summary.quantiles}
    low, q1, median, q3, high = ([s.quantiles[i] for s in finite.values()] for i in range(5))
    figure = _over_rows(result, {"title": "output"})
    figure.add_box(
        x=[_label(result, path) for path in finite],
        lowerfence=low,
        q1=q1,
        median=median,
        q3=q3,
        upperfence=high,
        name="quartiles and middle 99%",
        line={"color": BLUE, "width": 1},
        hoverinfo="skip",
    )
    figure.add_scatter(
        **_points(result, {path: summary.mean for path, summary in finite.items()}),
        name="mean",
        mode="markers",
        marker={"color": ORANGE, "size": 5},
        hovertext=[f"std {s.std:.3g}, {s.zeros:.0%} zeros" for s in finite.values()],
    )
    _flag(figure, result, "NaN or inf", 0, [path for path, s in outputs.items() if s.nonfinite])
    return figure


def histogram(summary: Summary, title: str, colour: str) -> go.Figure:
    centres, shares = summary.histogram(40)
    facts = f"{summary.mean:.2g} ± {summary.std:.2g}"
    if summary.min == summary.max:
        facts = f"all {summary.min:.3g}"
    if summary.nonfinite:
        facts = f"{summary.nonfinite:,} NaN or inf"
    bars = go.Bar(
        x=centres,
        y=bar_heights(shares),
        customdata=shares,
        marker_color=colour,
        hovertemplate="%{x:.3g}: %{customdata:.1%}<extra></extra>",
    )
    return small_figure(
        bars, f"{title}: {facts}", 92, bargap=0.05, yaxis_visible=False
    ).update_layout(margin_b=20, xaxis={"exponentformat": "e", "nticks": 5, "zeroline": False})


def bar_heights(shares: list[float]) -> list[float]:
    """From 0 to 1. The square root keeps the rest visible beside a ReLU's spike at zero."""
    tallest = max(shares, default=1.0)
    return [round((share / tallest) ** 0.5, 3) for share in shares]


def small_figure(trace: Any, title: str, height: int, **layout: Any) -> go.Figure:
    figure = go.Figure(trace, {"template": "none", "height": height, "font_size": 10})
    heading = {
        "text": text(title),
        "x": 0.02,
        "font_size": 11,
        "y": 1,
        "yanchor": "top",
        "pad_t": 6,
    }
    return figure.update_layout(title=heading, margin={"l": 6, "r": 6, "t": 22, "b": 4}, **layout)


def _by_row(result: Pass, what: str) -> dict[str, Summary]:
    found = ((path, result.summaries.get((path, 0, what))) for path in result.calls)
    return {path: summary for path, summary in found if summary}


def _pooled(parts: list[Summary]) -> float:
    return float((sum(p.norm * p.norm for p in parts) / max(sum(p.count for p in parts), 1)) ** 0.5)


def _label(result: Pass, path: str) -> str:
    module = short_name(result.modules[path])
    return text(f"{path} {module}" if path else f"{module} (root)")


def _points(result: Pass, values: dict[str, float]) -> dict[str, Any]:
    labels = [_label(result, path) for path in values]
    return {"x": labels, "y": list(values.values()), "customdata": list(values)}


def _flag(figure: go.Figure, result: Pass, name: str, height: float, paths: list[str]) -> None:
    if paths:
        figure.add_scatter(
            **_points(result, dict.fromkeys(paths, height)),
            name=name,
            mode="markers",
            marker={"color": RED, "symbol": "x" if name == "zero" else "triangle-up", "size": 9},
            hoverinfo="x+name",
        )


def _over_rows(result: Pass, yaxis: dict[str, Any]) -> go.Figure:
    paths = list(result.calls)
    labels = [_label(result, path) for path in paths]
    named = [
        path if path.strip("0123456789") else f"{path} {short_name(result.modules[path])}"
        for path in paths
    ]
    ticks = [text(name.strip() if len(name) <= 18 else f"…{name[-17:]}") for name in named]
    layout = {
        "template": "none",
        "height": 250,
        "font_size": 11,
        "margin": {"l": 56, "r": 12, "t": 26, "b": 24},
        "hovermode": "x unified",
        "showlegend": True,
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        "xaxis": {
            "type": "category",
            "categoryorder": "array",
            "categoryarray": labels,
            "range": [-0.5, len(labels) - 0.5],
            "tickvals": labels,
            "ticktext": ticks,
            "automargin": True,
            "showgrid": False,
        },
        "yaxis": {"hoverformat": ".3g", "automargin": True, "nticks": 6, **yaxis},
    }
    return go.Figure(layout=layout)
