"""The chart of the versions' size against their quality."""

import math

import pandas as pd

from workbench.widgets.charts.colours import BLUE, ORANGE
from workbench.widgets.charts.figures import Plot, metric_axis, plot, text, value_axis, with_meta

_UNITS = {"parameters": "parameters", "flops": "FLOPs", "time": "seconds"}


def size_against_quality(versions: pd.DataFrame, size: str, quality: str) -> Plot | None:
    """A point for each version that has both figures. A click on one sends its number."""
    shown = versions.reindex(columns=[size, quality, "edit", "current"])
    shown = shown.replace([math.inf, -math.inf], math.nan).dropna()
    if shown.empty:
        return None
    numbers = [str(number) for number in shown.index]
    points = {
        "type": "scatter",
        "mode": "markers+text",
        "x": shown[size].tolist(),
        "y": shown[quality].tolist(),
        "ids": numbers,
        "text": numbers,
        "textposition": "top center",
        "textfont": {"color": "#8c8c8c"},
        "cliponaxis": False,
        "marker": {
            "size": 10,
            "color": [ORANGE if is_current else BLUE for is_current in shown["current"]],
            "symbol": ["diamond" if is_current else "circle" for is_current in shown["current"]],
        },
        "hovertext": [text(edit if len(edit) < 60 else f"{edit[:59]}…") for edit in shown["edit"]],
        "hovertemplate": "%{hovertext}<br>%{y:.4g}<br>Click to restore<extra></extra>",
    }
    xaxis = value_axis(_UNITS[size], exponentformat="SI", rangemode="tozero", nticks=5)
    yaxis = metric_axis(quality, shown[quality].to_numpy(float))
    figure = plot([points], xaxis=xaxis, yaxis=yaxis, height=210, showlegend=False)
    return with_meta(figure, name=f"{quality} against {_UNITS[size]}")
