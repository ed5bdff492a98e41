"""The layouts and axes that all charts share.

Charts are built as plain dicts, because a live chart is redrawn often and plotly's own classes
take much longer to validate a figure than the browser takes to draw it.
"""

import base64
import json
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from workbench.session.labels import short_name
from workbench.widgets.protocol.panels import ChartMeta

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

Plot = dict[str, Any]

_HEIGHT = 250
_SCORE = re.compile("acc|precision|recall|f1|auc|iou|dice", re.IGNORECASE)
_SIZE = ("height", "margin")


def text(value: str) -> str:
    """Escapes a label. Plotly would read it as HTML, and text between dollar signs as LaTeX."""
    return escape(value, quote=False).replace("$", "&#36;")


def plot(data: Sequence[Plot], **layout: Any) -> Plot:
    defaults = {
        "height": _HEIGHT,
        "font": {"size": 11},
        "margin": {"l": 56, "r": 12, "t": 28, "b": 24},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
    }
    return {"data": list(data), "layout": defaults | layout}


def placeholder(why: str) -> Plot:
    """An empty chart that says why there is nothing to show."""
    note = {"text": text(why), "showarrow": False, "xref": "paper", "yref": "paper"}
    return plot([], annotations=[note], xaxis={"visible": False}, yaxis={"visible": False})


def with_meta(figure: Plot, **meta: Unpack[ChartMeta]) -> Plot:
    figure["layout"]["meta"] = figure["layout"].get("meta", {}) | meta
    return figure


def with_title(figure: Plot, title: str) -> Plot:
    layout = figure["layout"]
    heading = {"text": f"<b>{text(title)}</b>", "x": 0, "y": 1, "yanchor": "top"}
    layout["title"] = heading | {"pad": {"t": 8, "l": 8}, "font": {"size": 12}}
    is_above = layout.get("showlegend") and layout["legend"].get("orientation") == "h"
    layout["margin"] = layout["margin"] | {"t": 48 if is_above else 30}
    return with_meta(figure, name=title)


def compact_plot(data: Sequence[Plot], title: str, height: int, **layout: Any) -> Plot:
    """A chart with small type and narrow margins, as the inspector needs."""
    heading = {"text": text(title), "x": 0, "y": 1, "yanchor": "top"}
    compact = {
        "height": height,
        "font": {"size": 10},
        "title": heading | {"pad": {"t": 7, "l": 8}, "font": {"size": 11}},
        "margin": {"l": 8, "r": 8, "t": 24, "b": 4} | layout.pop("margin", {}),
    }
    return with_meta({"data": list(data), "layout": layout | compact}, name=title)


def as_thumbnail(figure: Plot, title: str) -> Plot:
    """Shrinks a full-size chart for the inspector. Its title replaces those of the axes."""
    layout = {key: value for key, value in figure["layout"].items() if key not in _SIZE}
    for name in ("xaxis", "yaxis"):
        layout[name] = layout[name] | {"title": None, "nticks": 4}
    # A fixed margin lines up the steps of charts that are one above the other.
    return compact_plot(figure["data"], title, 116, margin={"l": 44}, **layout)


def value_axis(title: str, **more: Any) -> Plot:
    defaults = {"hoverformat": ".3g", "automargin": True, "nticks": 6, "exponentformat": "e"}
    return {"title": _axis_title(title), "ticklabelstandoff": 3, **defaults, **more}


def log_axis(title: str, values: ArrayLike, tickformat: str = ".1~e") -> Plot:
    """A log axis with few ticks. By default, plotly's labels overlap when the range is short."""
    shown = np.array(values, float)
    shown = shown[np.isfinite(shown) & (shown > 0)]
    powers = np.ptp(np.log10(shown)) if len(shown) else 0
    ticks = {"dtick": "D2"} if 0.6 < powers < 2.5 else {"dtick": 1} if 2.5 <= powers < 6 else {}
    return value_axis(title, type="log", tickformat=tickformat, **ticks)


def metric_axis(title: str, values: NDArray[Any]) -> Plot:
    """An axis for finite values, logarithmic if they are far apart and are not scores."""
    if not len(values) or values.min() < 0:
        return value_axis(title)
    if _SCORE.search(title) and values.max() <= 1:
        return value_axis(title, autorangeoptions={"clipmin": -0.02, "clipmax": 1.02})
    is_wide = values.min() > 0 and values.max() > 50 * values.min()
    return (
        log_axis(title, values, ".3~g") if is_wide else value_axis(title, rangemode="nonnegative")
    )


def step_axis(last: float = math.inf) -> Plot:
    """`last` is the last step. Plotly would put ticks between the steps of a short run."""
    axis = {"title": _axis_title("step"), "automargin": True, "zeroline": False}
    axis["autorangeoptions"] = {"clipmin": -0.5}  # A heat map's first cell would reach further.
    return axis | {"dtick": 1} if last < 10 else axis


def _axis_title(title: str) -> Plot:
    return {"text": title, "standoff": 6, "font": {"size": 11}}


def row_label(modules: Mapping[str, str], path: str) -> str:
    module = short_name(modules.get(path, ""))
    return text(f"{path} {module}" if path else f"{module} (root)")


def row_axis(modules: Mapping[str, str], paths: Sequence[str], most_ticks: int) -> Plot:
    """An axis of rows. For clicks to work, the layout's `meta` must have their paths."""
    labels = [row_label(modules, path) for path in paths]
    named = _outermost(paths, max(-(-len(paths) // most_ticks), 1))
    # A crowded axis leaves out a parent that nearly all rows have, such as `transformer`.
    parents = Counter(path.partition(".")[0] for path in paths if len(named) < len(paths))
    shared = next((f"{name}." for name, count in parents.items() if count > 0.8 * len(paths)), "")
    return {
        "type": "category",
        "categoryorder": "array",
        "categoryarray": labels,
        "range": [-0.5, len(labels) - 0.5],
        "tickvals": [labels[at] for at in named],
        "ticktext": [tick(modules, paths[at], shared) for at in named],
        "automargin": True,
        "showgrid": False,
    }


def _outermost(paths: Sequence[str], gap: int) -> list[int]:
    """Positions that are at least `gap` apart. A block says more than a layer deep inside it."""
    chosen, is_free = [], np.ones(len(paths), bool)
    depths = [(":" in path, path.count(".")) for path in paths]  # Operations come last.
    for at in sorted(range(len(paths)), key=depths.__getitem__):
        if is_free[at]:
            chosen.append(at)
            is_free[max(at - gap + 1, 0) : at + gap] = False
    return sorted(chosen)


def tick(modules: Mapping[str, str], path: str, prefix: str = "") -> str:
    """A row's short label. A path that is only a number also gets the module's name."""
    name = path if path.strip("0123456789") else f"{path} {short_name(modules.get(path, ''))}"
    if prefix and name.startswith(prefix):
        name = f"…{name.removeprefix(prefix)}"
    return text(name.strip() if len(name) <= 18 else f"…{name[-17:]}")


def as_figure(figure: Plot) -> "Figure":
    """Converts a chart to the plotly object that the public interface returns."""
    from plotly.graph_objects import Figure  # A still picture needs no plotly.

    return Figure(figure).update_layout(template="none")


def as_json(figure: Plot) -> str:
    return json.dumps(figure, default=_typed_array)


def _typed_array(array: Any) -> Any:
    """Encodes a numpy array as plotly.js's typed array, which is much faster than digits."""
    kind = "f4" if array.dtype == np.float32 else "f8"
    data = base64.b64encode(array.astype(f"<{kind}").tobytes()).decode()
    return {"dtype": kind, "bdata": data, "shape": ",".join(map(str, array.shape))}
