"""Pictures of tensors: feature maps, filters, weight heat maps and saliency."""

import math
from typing import Any

import plotly.graph_objects as go
import torch
from torch import Tensor
from torch.nn import functional as F

from workbench.rows.options import format_shape
from workbench.widgets.charts.distributions import small_figure

_MAPS = 16
_FILTERS = 64
_MAP_SIDE = 48
_MATRIX_SIDE = 96
WIDTH = 230


def feature_maps(tensor: Tensor, title: str) -> go.Figure | None:
    """The first sample's channels as tiles or, for a sequence, as one heat map."""
    if tensor.ndim < 3 or not tensor.numel():
        return None
    sample = plain(tensor[0])
    if sample.ndim == 2:
        return _heat_map(shrunk(sample, _MATRIX_SIDE), f"{title}, first sample")
    while sample.ndim > 3:  # The middle slice of a volume.
        sample = sample[:, sample.shape[1] // 2]
    if sample[0].numel() == 1:
        return None
    tiles = shrunk(sample[:_MAPS], _MAP_SIDE)
    return _heat_map(_mosaic(tiles), f"{title}, {len(tiles)} of {len(sample)}")


def weights(tensor: Tensor, name: str) -> go.Figure | None:
    """A convolution's filters, or any other weight of two or more axes as a heat map."""
    if tensor.ndim < 2 or not tensor.numel():
        return None
    if tensor.ndim != 4 or tensor[0, 0].numel() == 1:
        matrix = tensor.reshape(-1, tensor.shape[-1]) if len(tensor) == 1 else tensor.flatten(1)
        title = f"{name} {format_shape(tensor.shape)}"
        return _heat_map(plain(shrunk(matrix.detach(), _MATRIX_SIDE)), title)
    filters = shrunk(plain(tensor[:_FILTERS]), _MAP_SIDE)
    title = f"Filters, {len(filters)} of {len(tensor)}"
    if filters.shape[1] != 3:
        return _heat_map(_mosaic(filters[:, 0]), title + ", input 0" * (filters.shape[1] > 1))
    peaks = filters.nan_to_num(0, 0, 0).abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-30)
    channels = [_mosaic(channel) for channel in (filters / peaks).unbind(1)]
    pixels = (torch.stack(channels, -1).nan_to_num(0, 0, 0) * 127 + 128).to(torch.uint8)
    return _picture(go.Image(z=pixels.tolist(), hoverinfo="skip"), title, channels[0])


def saliency(gradient: Tensor) -> go.Figure | None:
    """How much each part of the first sample moves the loss."""
    if gradient.ndim < 2 or not gradient.numel():
        return None
    size = plain(gradient[0]).abs()
    while size.ndim > 2:
        size = size.amax(0)
    return _heat_map(shrunk(torch.atleast_2d(size), _MATRIX_SIDE), "Input saliency, first sample")


def plain(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().to_dense().cpu()
    return (tensor.abs() if tensor.is_complex() else tensor).float()


def shrunk(tensor: Tensor, side: int) -> Tensor:
    """At most `side` long on the last two axes. Each pixel is the largest value of its block."""
    height, width = tensor.shape[-2:]
    if max(height, width) <= side:
        return tensor
    # Averages would fade to nothing where signs are mixed.
    planes = tensor.reshape(-1, height, width).cpu().float()
    size = (min(height, side), min(width, side))
    picks = F.adaptive_max_pool2d(planes.abs(), size, return_indices=True)[1]
    return planes.flatten(1).gather(1, picks.flatten(1)).reshape(*tensor.shape[:-2], *size)


def picture_height(rows: int, columns: int) -> int:
    """In the inspector's pixels."""
    return min(max(WIDTH * rows // columns, 24), 190)


def _mosaic(tiles: Tensor) -> Tensor:
    """Tiles in a grid, with NaN between them, which plotly leaves blank."""
    columns = math.ceil(math.sqrt(len(tiles)))
    padded = F.pad(tiles, (0, 1, 0, 1, 0, -len(tiles) % columns), value=math.nan)
    rows = [torch.cat(row.unbind(), 1) for row in padded.split(columns)]
    return torch.cat(rows)[:-1, :-1]


def _heat_map(values: Tensor, title: str) -> go.Figure:
    values = values.where(values.isfinite(), math.nan)
    signed = bool((values < 0).any())
    trace = go.Heatmap(
        z=values.numpy(),
        colorscale="RdBu_r" if signed else "Viridis",
        zmid=0 if signed else None,
        showscale=False,
        hoverongaps=False,
        hovertemplate="%{z:.3g}<extra></extra>",
    )
    return _picture(trace, title, values)


def _picture(trace: Any, title: str, values: Tensor) -> go.Figure:
    rows, columns = values.shape
    height = picture_height(rows, columns)
    yaxis: dict[str, Any] = {"visible": False, "autorange": "reversed"}
    if 1 / 3 <= rows / columns <= 3:  # A long, thin matrix is better stretched.
        yaxis["scaleanchor"] = "x"
    return small_figure(trace, title, height + 26, xaxis_visible=False, yaxis=yaxis)
