"""Figures of attention weights and of Grad-CAM."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from workbench.analysis import cam
from workbench.analysis.attention.weights import attention_of, require_index
from workbench.analysis.capture import CapturedPass
from workbench.errors import TableError, suggest
from workbench.model.nested import tensors_in
from workbench.rows.row import is_within
from workbench.widgets.charts.figures import Plot, compact_plot, with_meta
from workbench.widgets.charts.pictures import downsample, picture_height, to_float
from workbench.widgets.charts.token_axes import token_axis, without_padding
from workbench.widgets.protocol.panels import Tiles

# A figure is downsampled to about this many values. The second is the inspector's limit.
_VALUES, _SMALL_VALUES = 2**22, 2**18
_SMALL_HEADS = 16
_PICTURE_SIDE, _SMALL_PICTURE_SIDE = 256, 96
_FULL_WIDTH = 720
_COLOUR_BAR = {"thickness": 10, "outlinewidth": 0, "exponentformat": "e"}


def attention(
    result: CapturedPass,
    path: str,
    sample: int,
    *,
    call: int = 0,
    head: int | None = None,
    window: int = 0,
    small: bool = False,
) -> Plot:
    """A heat map of the attention weights for each head. `small` is for the inspector."""
    _require_row(result, path)
    try:
        found, calls = attention_of(result.attentions, path, call)
    except TableError:
        for row in (row for row in result.left_out if is_within(row, path)):
            result.require_kept(row)
        raise
    batch = next((t.shape for t in tensors_in(result.input.value) if not t.is_nested), ())
    weights = found.heads(batch, sample, window)
    heads = list(range(len(weights)))[: _SMALL_HEADS if small else None]
    if head is not None:
        require_index("head", head, len(weights), path)
        heads = [heads[head]]
    whole, (samples, windows) = to_float(weights[heads]), found.counts(batch)
    queries = keys = None
    if result.tokens and windows == 1 and (samples,) == batch[:1]:
        along = partial(result.tokens.along, found.row, sample % samples)
        whole, queries = without_padding(whole, 1, along(whole.shape[1], "queries"))
        whole, keys = without_padding(whole, 2, along(whole.shape[2], "keys"))
    shown = _limit_size(whole, (_SMALL_VALUES if small else _VALUES) // len(heads))

    facts = ["Attention"] if small else [f"Attention in {found.row or 'root'}", f"sample {sample}"]
    facts += [f"call {call}"] * (calls > 1) + [f"window {window} of {windows}"] * (windows > 1)
    facts += [f"{len(heads)} of {len(weights)} heads"] * (small and len(heads) < len(weights))
    facts += ["shrunk"] * (shown.shape != whole.shape)
    traces = [
        {
            "type": "heatmap",
            **_placed(panel, *whole.shape[1:]),
            "name": f"head {number}",
            "coloraxis": "coloraxis",
            "hovertemplate": f"head {number}<br>query %{{y}}, key %{{x}}<br>%{{z:.3g}}"
            "<extra></extra>",
        }
        for number, panel in zip(heads, shown, strict=True)
    ]
    figure = _head_grid(traces, ", ".join(facts), small, queries, keys)
    scale = {
        "colorscale": "Viridis",
        "cmin": 0,
        "cmax": _colour_limit(shown),
        "showscale": not small,
    }
    figure["layout"]["coloraxis"] = {**scale, "colorbar": _COLOUR_BAR}
    return figure


def grad_cam(
    result: CapturedPass,
    path: str,
    sample: int,
    *,
    call: int = 0,
    target: int | None = None,
    small: bool = False,
) -> Plot:
    """A row's Grad-CAM map, drawn over the input if that is a picture."""
    _require_row(result, path)
    values, subject, picture = cam.grad_cam(result, path, sample, call, target)
    whole = torch.atleast_2d(to_float(values))
    shown = _limit_size(whole, _SMALL_VALUES if small else _VALUES)
    rows, columns = whole.shape if picture is None else picture.shape[1:]
    peak = shown.nan_to_num(0, 0, 0).max().item()
    heat = {
        "type": "heatmap",
        **_placed(shown, rows, columns),
        "colorscale": "Viridis",
        "zmin": 0,
        "zmax": peak or 1,
        "zsmooth": False if picture is None else "best",
        "opacity": 1 if picture is None else 0.6,
        "showscale": not small,
        "colorbar": _COLOUR_BAR,
        "hovertemplate": "%{z:.3g}<extra></extra>",
    }
    none = "no " * (peak == 0)
    title = f"Grad-CAM of {path or 'root'}, sample {sample}: {none}evidence for {subject}"
    if small:
        title = f"Grad-CAM{': none' * (peak == 0)} for {subject}"
    xaxis: dict[str, Any] = {"visible": rows == 1, "range": [-0.5, columns - 0.5]}
    yaxis: dict[str, Any] = {"visible": False, "range": [rows - 0.5, -0.5]}
    height = 70 if small else 130
    if rows > 1:
        xaxis["constrain"] = "domain"
        yaxis |= {"scaleanchor": "x", "constrain": "domain"}
        height = 28 + (picture_height(rows, columns) if small else 360)
    data = [heat]
    if picture is not None:  # Plotly draws images below heat maps, whatever their order.
        data.append(_grey_image(picture, _SMALL_PICTURE_SIDE if small else _PICTURE_SIDE))
    margin = {"b": 20 if rows == 1 else 4, "t": 24 if small else 30}
    return compact_plot(data, title, height, xaxis=xaxis, yaxis=yaxis, margin=margin)


def _require_row(result: CapturedPass, path: str) -> None:
    if path not in result.modules:
        raise TableError(f"There is no row {path!r}{suggest(str(path), result.modules)}")


def _limit_size(planes: Tensor, budget: int) -> Tensor:
    """Downsamples each plane to about `budget` values. A thin plane may stay long."""
    return downsample(planes, max(math.isqrt(budget), budget // min(planes.shape[-2:])))


def _placed(values: Tensor, rows: int, columns: int) -> dict[str, Any]:
    """A heat map's values and their places, so that they cover `rows` × `columns` units."""
    dy, dx = rows / values.shape[0], columns / values.shape[1]
    z = values.where(values.isfinite(), math.nan).numpy()
    return {"z": z, "x0": (dx - 1) / 2, "dx": dx, "y0": (dy - 1) / 2, "dy": dy}


def _colour_limit(weights: Tensor) -> float:
    """The 99th percentile. A causal mask's first weight is 1, which would leave the rest dark."""
    positive = weights[(weights > 0) & weights.isfinite()]
    return positive.kthvalue(math.ceil(0.99 * len(positive)))[0].item() if len(positive) else 1.0


def _head_grid(
    traces: list[Plot], title: str, small: bool, queries: list[str] | None, keys: list[str] | None
) -> Plot:
    """A grid of heat maps with queries down and keys across, each under its name."""
    columns = min(len(traces), 4)
    rows = math.ceil(len(traces) / columns)
    grid = {"rows": rows, "columns": columns, "pattern": "independent", "xgap": 0.06, "ygap": 0.12}
    layout: dict[str, Any] = {"grid": grid, "annotations": []}
    axis = {"showgrid": False, "zeroline": False, "nticks": 5, "tickformat": "d"}
    axis["hoverformat"] = "d"
    side = min(_FULL_WIDTH // columns, 400)
    across, down = (token_axis(tokens, side) if tokens else {} for tokens in (keys, queries))
    across |= {"tickangle": -90} if keys else {}
    for index, trace in enumerate(traces):
        suffix = str(index + 1) if index else ""
        trace.update(xaxis=f"x{suffix}", yaxis=f"y{suffix}")
        layout[f"xaxis{suffix}"] = (
            axis
            | across
            | {
                "visible": not small and index // columns == rows - 1,
                "title": {"text": "key", "standoff": 4},
            }
        )
        layout[f"yaxis{suffix}"] = (
            axis
            | down
            | {
                "autorange": "reversed",
                "visible": not small and index % columns == 0,
                "title": {"text": "query", "standoff": 4},
            }
        )
        place = {"x": 0, "y": 1, "xref": f"x{suffix} domain", "yref": f"y{suffix} domain"}
        anchors = {"xanchor": "left", "yanchor": "bottom", "borderpad": 0, "showarrow": False}
        layout["annotations"].append({"text": trace["name"], **place, **anchors})
    height = rows * (side + 20) + 66 + 40 * bool(keys)
    margin = {"t": 40} if small else {"l": 44, "b": 38, "t": 46}
    figure = compact_plot(traces, title, height, margin=margin, **layout)
    return with_meta(
        figure, tiles=Tiles(count=len(traces), leastWidth=115, height=None, gaps=(6, 20))
    )


def _grey_image(picture: Tensor, side: int) -> Plot:
    """The input picture in grey, so that the heat map over it stands out."""
    rows, columns = picture.shape[1:]
    grey = to_float(picture).nan_to_num(0, 0, 0).mean(0, keepdim=True)
    grey = F.adaptive_avg_pool2d(grey, (min(rows, side), min(columns, side)))[0]
    grey = (grey - grey.min()) / (grey.max() - grey.min()).clamp(min=1e-30)
    pixels = (grey * 255).to(torch.uint8)[..., None].expand(-1, -1, 3)
    return {
        "type": "image",
        **_placed(grey, rows, columns),
        "z": pixels.tolist(),
        "hoverinfo": "skip",
    }
