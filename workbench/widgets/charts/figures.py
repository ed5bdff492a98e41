"""What all charts share. They are built as plain dicts, since a live one is redrawn often and
plotly's own objects take many times as long to check as to draw."""

import base64
import json
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import numpy as np
import plotly.graph_objects as go
from numpy.typing import ArrayLike, NDArray

from workbench.session.labels import short_name

Plot = dict[str, Any]

# Okabe and Ito's colours, which people with any kind of colour blindness can tell apart.
BLUE, ORANGE, GREEN, RED, GREY = "#3d9bd9", "#e69f00", "#009e73", "#d55e00", "#8c8c8c"
HEIGHT = 250


def text(value: str) -> str:
    """Plotly reads its labels as HTML, and hands what lies between dollar signs to MathJax."""
    return escape(value, quote=False).replace("$", "&#36;")


def plot(data: Sequence[Plot], **layout: Any) -> Plot:
    usual = {
        "height": HEIGHT,
        "font": {"size": 11},
        "margin": {"l": 56, "r": 12, "t": 26, "b": 24},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
    }
    return {"data": list(data), "layout": usual | layout}


def placeholder(why: str) -> Plot:
    note = {"text": text(why), "showarrow": False, "xref": "paper", "yref": "paper"}
    return plot([], annotations=[note], xaxis={"visible": False}, yaxis={"visible": False})


def with_title(made: Plot, title: str) -> Plot:
    layout = made["layout"]
    heading = {"text": f"<b>{text(title)}</b>", "x": 0.01, "y": 1, "yanchor": "top"}
    layout["title"] = heading | {"pad": {"t": 8}, "font": {"size": 12}}
    is_above = layout.get("showlegend") and layout["legend"].get("orientation") == "h"
    layout["margin"] = layout["margin"] | {"t": 48 if is_above else 30}
    return made


def as_thumbnail(made: Plot, title: str) -> Plot:
    """For the inspector, where the title says what the axes would."""
    layout = with_title(made, title)["layout"]
    layout |= {"height": 112, "font": {"size": 10}, "margin": {"l": 6, "r": 6, "t": 22, "b": 4}}
    layout["title"] |= {"text": text(title), "font": {"size": 11}}
    for name in ("xaxis", "yaxis"):
        layout[name] = layout[name] | {"title": None, "nticks": 4}
    return made


def value_axis(title: str, **more: Any) -> Plot:
    usual = {"hoverformat": ".3g", "automargin": True, "nticks": 6, "exponentformat": "e"}
    return {"title": {"text": title}, **usual, **more}


def log_axis(title: str, values: ArrayLike) -> Plot:
    """Left to itself, plotly labels every digit of a short one, and they overlap."""
    shown = np.array(values, float)
    shown = shown[np.isfinite(shown) & (shown > 0)]
    powers = np.ptp(np.log10(shown)) if len(shown) else 0
    ticks = {"dtick": "D2"} if 0.6 < powers < 2.5 else {"dtick": 1} if 2.5 <= powers < 6 else {}
    return value_axis(title, type="log", tickformat=".1~e", **ticks)


def metric_axis(title: str, values: NDArray[Any]) -> Plot:
    """Logarithmic if the values, which must be finite, are positive and far apart."""
    is_wide = len(values) and values.min() > 0 and values.max() > 50 * values.min()
    return log_axis(title, values) if is_wide else value_axis(title)


def step_axis() -> Plot:
    return {"title": {"text": "step", "standoff": 4}, "automargin": True, "zeroline": False}


def row_label(modules: Mapping[str, str], path: str) -> str:
    module = short_name(modules.get(path, ""))
    return text(f"{path} {module}" if path else f"{module} (root)")


def row_axis(modules: Mapping[str, str], paths: Sequence[str], most_ticks: int) -> Plot:
    """The layout's `meta` must list the same paths, for a click to find its row."""
    labels = [row_label(modules, path) for path in paths]
    every = max(-(-len(paths) // most_ticks), 1)
    return {
        "type": "category",
        "categoryorder": "array",
        "categoryarray": labels,
        "range": [-0.5, len(labels) - 0.5],
        "tickvals": labels[::every],
        "ticktext": [tick(modules, path) for path in paths[::every]],
        "automargin": True,
        "showgrid": False,
    }


def tick(modules: Mapping[str, str], path: str) -> str:
    name = path if path.strip("0123456789") else f"{path} {short_name(modules.get(path, ''))}"
    return text(name.strip() if len(name) <= 18 else f"…{name[-17:]}")


def as_figure(made: Plot) -> go.Figure:
    return go.Figure(made).update_layout(template="none")


def as_json(figure: Plot | go.Figure) -> str:
    return json.dumps(figure, default=_typed) if isinstance(figure, dict) else figure.to_json()


def _typed(array: Any) -> Any:
    """plotly.js takes numbers as bytes, which is far quicker to write than digits."""
    kind = "f4" if array.dtype == np.float32 else "f8"
    data = base64.b64encode(array.astype(f"<{kind}").tobytes()).decode()
    return {"dtype": kind, "bdata": data, "shape": ",".join(map(str, array.shape))}
