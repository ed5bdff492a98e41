"""Figures of attention weights and of Grad-CAM."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import plotly.graph_objects as go
import torch
from torch import Tensor
from torch.nn import functional as F

from workbench.analysis import cam
from workbench.analysis.attention.weights import attention_of, require_index
from workbench.analysis.capture import CapturedPass
from workbench.errors import TableError, suggest
from workbench.model.nested import tensors_in
from workbench.rows.row import is_within
from workbench.widgets.charts.distributions import small_figure
from workbench.widgets.charts.pictures import WIDTH, picture_height, plain, shrunk

# A figure is cut down to about this many values, and the inspector's to fewer.
_VALUES, _SMALL_VALUES = 2**22, 2**16
_SMALL_HEADS = 16
_PICTURE_SIDE, _SMALL_PICTURE_SIDE = 256, 96
_FULL_WIDTH = 720
_COLOUR_BAR = {"thickness": 10, "outlinewidth": 0, "exponentformat": "e"}


def inspector_figures(result: CapturedPass, path: str) -> Iterator[go.Figure]:
    """The inspector's figures: those of the two that the row has, for the first sample."""
    for draw in (attention, grad_cam):
        with suppress(TableError):
            yield draw(result, path, 0, small=True)


def attention(
    result: CapturedPass,
    path: str,
    sample: int,
    *,
    call: int = 0,
    head: int | None = None,
    window: int = 0,
    small: bool = False,
) -> go.Figure:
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
    whole = plain(weights[heads])
    shown = _within(whole, (_SMALL_VALUES if small else _VALUES) // len(heads))

    windows = found.counts(batch)[1]
    facts = ["Attention"] if small else [f"Attention in {found.row or 'root'}", f"sample {sample}"]
    facts += [f"call {call}"] * (calls > 1) + [f"window {window} of {windows}"] * (windows > 1)
    facts += [f"{len(heads)} of {len(weights)} heads"] * (small and len(heads) < len(weights))
    facts += ["shrunk"] * (shown.shape != whole.shape)
    traces = [
        go.Heatmap(
            **_spread(panel, *whole.shape[1:]),
            name=f"head {number}",
            coloraxis="coloraxis",
            hovertemplate=f"head {number}<br>query %{{y:.0f}}, key %{{x:.0f}}<br>%{{z:.3g}}"
            "<extra></extra>",
        )
        for number, panel in zip(heads, shown, strict=True)
    ]
    figure = _panels(traces, ", ".join(facts), small)
    scale = {"colorscale": "Viridis", "cmin": 0, "cmax": _ceiling(shown), "showscale": not small}
    return figure.update_layout(coloraxis={**scale, "colorbar": _COLOUR_BAR})


def grad_cam(
    result: CapturedPass,
    path: str,
    sample: int,
    *,
    call: int = 0,
    target: int | None = None,
    small: bool = False,
) -> go.Figure:
    _require_row(result, path)
    values, subject, picture = cam.grad_cam(result, path, sample, call, target)
    whole = torch.atleast_2d(plain(values))
    shown = _within(whole, _SMALL_VALUES if small else _VALUES)
    rows, columns = whole.shape if picture is None else picture.shape[1:]
    peak = shown.nan_to_num(0, 0, 0).max().item()
    heat = go.Heatmap(
        **_spread(shown, rows, columns),
        colorscale="Viridis",
        zmin=0,
        zmax=peak or 1,
        zsmooth=False if picture is None else "best",
        opacity=1 if picture is None else 0.6,
        showscale=not small,
        colorbar=_COLOUR_BAR,
        hovertemplate="%{z:.3g}<extra></extra>",
    )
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
        height = 26 + (picture_height(rows, columns) if small else 360)
    figure = small_figure(heat, title, height, xaxis=xaxis, yaxis=yaxis)
    if picture is not None:  # Plotly draws images below heat maps, whatever their order.
        figure.add_trace(_grey(picture, _SMALL_PICTURE_SIDE if small else _PICTURE_SIDE))
    return figure.update_layout(margin_b=20 if rows == 1 else 4, margin_t=22 if small else 30)


def _require_row(result: CapturedPass, path: str) -> None:
    if path not in result.modules:
        raise TableError(f"There is no row {path!r}{suggest(str(path), result.modules)}")


def _within(planes: Tensor, budget: int) -> Tensor:
    """With about `budget` values in each plane at most. A thin one may stay long."""
    return shrunk(planes, max(math.isqrt(budget), budget // min(planes.shape[-2:])))


def _spread(values: Tensor, rows: int, columns: int) -> dict[str, Any]:
    """A heat map's values and their places, so that they cover `rows` × `columns` units."""
    dy, dx = rows / values.shape[0], columns / values.shape[1]
    z = values.where(values.isfinite(), math.nan).numpy()
    return {"z": z, "x0": (dx - 1) / 2, "dx": dx, "y0": (dy - 1) / 2, "dy": dy}


def _ceiling(weights: Tensor) -> float:
    """A causal mask's first query has a weight of 1, which would leave all the others dark."""
    positive = weights[weights > 0]
    return positive.kthvalue(math.ceil(0.99 * len(positive)))[0].item() if len(positive) else 1.0


def _panels(traces: list[go.Heatmap], title: str, small: bool) -> go.Figure:
    """A grid of heat maps with queries down and keys across, each under its name."""
    columns = min(len(traces), 4, math.ceil(math.sqrt(len(traces))) if small else 4)
    rows = math.ceil(len(traces) / columns)
    pitch = min(WIDTH // columns, 190) + 12 if small else min(_FULL_WIDTH // columns, 400) + 20
    label, gap = (14 if small else 20) / (pitch * rows), 0.015
    layout: dict[str, Any] = {"annotations": []}
    for index, trace in enumerate(traces):
        row, column = divmod(index, columns)
        suffix = str(index + 1) if index else ""
        left, top = column / columns, 1 - row / rows - label
        trace.update(xaxis=f"x{suffix}", yaxis=f"y{suffix}")
        bare = {"showgrid": False, "zeroline": False, "nticks": 5, "tickformat": "d"}
        layout[f"xaxis{suffix}"] = bare | {
            "domain": [left, left + 1 / columns - gap],
            "anchor": f"y{suffix}",
            "visible": not small and index >= len(traces) - columns and row == rows - 1,
            "title": {"text": "key", "standoff": 4},
        }
        layout[f"yaxis{suffix}"] = bare | {
            "domain": [1 - (row + 1) / rows, top],
            "anchor": f"x{suffix}",
            "autorange": "reversed",
            "visible": not small and column == 0,
            "title": {"text": "query", "standoff": 4},
        }
        place = {"x": left, "y": top, "xref": "paper", "yref": "paper"}
        anchors = {"xanchor": "left", "yanchor": "bottom", "borderpad": 0, "showarrow": False}
        layout["annotations"].append({"text": trace.name, **place, **anchors})
    figure = small_figure(traces, title, rows * pitch + (26 if small else 66), **layout)
    return figure if small else figure.update_layout(margin={"l": 44, "b": 38, "t": 28})


def _grey(picture: Tensor, side: int) -> go.Image:
    """In colour, the picture could not be told from the map over it."""
    rows, columns = picture.shape[1:]
    grey = plain(picture).nan_to_num(0, 0, 0).mean(0, keepdim=True)
    grey = F.adaptive_avg_pool2d(grey, (min(rows, side), min(columns, side)))[0]
    grey = (grey - grey.min()) / (grey.max() - grey.min()).clamp(min=1e-30)
    pixels = (grey * 255).to(torch.uint8)[..., None].expand(-1, -1, 3)
    return go.Image(_spread(grey, rows, columns) | {"z": pixels.tolist()}, hoverinfo="skip")
