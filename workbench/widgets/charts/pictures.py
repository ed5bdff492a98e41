"""Pictures of tensors: feature maps, filters, weight heat maps and saliency."""

import math
from collections.abc import Callable
from typing import Any

import torch
from plotly.colors import get_colorscale
from torch import Tensor
from torch.nn import functional as F

from workbench.analysis.token_labels import Labels
from workbench.rows.options import format_shape
from workbench.widgets.charts.figures import Plot, compact_plot
from workbench.widgets.charts.token_axes import LABEL_SIZE, token_axis, without_padding

_MAPS = 16
_FILTERS = 64
_MAP_SIDE = 48
_MATRIX_SIDE = 96
_SIGNED_COLOURS = {"colorscale": get_colorscale("RdBu_r"), "zmid": 0}
# The least width of a picture in the inspector, in pixels.
_WIDTH = 260
_TALLEST = 360


def feature_maps(
    tensor: Tensor, title: str, tokens: Callable[[int], Labels | None] | None = None
) -> Plot | None:
    """The first sample's channels as tiles or, for a sequence, as one heat map.

    `tokens` gives the labels for an axis of some length, if that is the text's.
    """
    if tensor.ndim < 3 or not tensor.numel():
        return None
    sample = to_float(tensor[0])
    if sample.ndim == 2:
        for planes in (sample, sample.T):
            shown, labels = without_padding(planes, 0, tokens(len(planes)) if tokens else None)
            if labels:
                return _by_token(shown, labels, f"{title}, first sample")
        return _heat_map(downsample(sample, _MATRIX_SIDE), f"{title}, first sample")
    while sample.ndim > 3:  # The middle slice of a volume.
        sample = sample[:, sample.shape[1] // 2]
    if sample[0].numel() == 1:
        return None
    tiles = downsample(sample[:_MAPS], _MAP_SIDE)
    return _heat_map(_mosaic(tiles), f"{title}, {len(tiles)} of {len(sample)}")


def _by_token(values: Tensor, tokens: list[str], title: str) -> Plot:
    """A heat map with a line for each token."""
    figure = _heat_map(downsample(values[:, None], _MATRIX_SIDE)[:, 0], title)
    height = min(max((LABEL_SIZE + 3) * len(tokens), 24), _TALLEST)
    figure["data"][0]["hovertemplate"] = "%{y}: %{z:.3g}<extra></extra>"
    yaxis = {"autorange": "reversed", "showgrid": False, "zeroline": False}
    figure["layout"] |= {"height": height + 28, "yaxis": yaxis | token_axis(tokens, height)}
    return figure


def weights(tensor: Tensor, name: str) -> Plot | None:
    """A convolution's filters, or any other weight of two or more axes as a heat map."""
    if tensor.ndim < 2 or not tensor.numel():
        return None
    if tensor.ndim != 4 or tensor[0, 0].numel() == 1:
        matrix = tensor.reshape(-1, tensor.shape[-1]) if len(tensor) == 1 else tensor.flatten(1)
        title = f"{name} {format_shape(tensor.shape)}"
        return _heat_map(to_float(downsample(matrix.detach(), _MATRIX_SIDE)), title)
    filters = downsample(to_float(tensor[:_FILTERS]), _MAP_SIDE)
    title = f"Filters, {len(filters)} of {len(tensor)}"
    if filters.shape[1] != 3:
        return _heat_map(_mosaic(filters[:, 0]), title + ", input 0" * (filters.shape[1] > 1))
    peaks = filters.nan_to_num(0, 0, 0).abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-30)
    channels = [_mosaic(channel) for channel in (filters / peaks).unbind(1)]
    pixels = (torch.stack(channels, -1).nan_to_num(0, 0, 0) * 127 + 128).to(torch.uint8)
    return _picture(
        {"type": "image", "z": pixels.tolist(), "hoverinfo": "skip"}, title, channels[0]
    )


def saliency(gradient: Tensor) -> Plot | None:
    """The size of the loss's gradient at each position of the first sample."""
    if gradient.ndim < 2 or not gradient.numel():
        return None
    size = to_float(gradient[0]).abs()
    while size.ndim > 2:
        size = size.amax(0)
    return _heat_map(
        downsample(torch.atleast_2d(size), _MATRIX_SIDE), "Input saliency, first sample"
    )


def to_float(tensor: Tensor) -> Tensor:
    """A dense float32 tensor on the CPU. Complex values become their magnitudes."""
    tensor = tensor.detach().to_dense().cpu()
    return (tensor.abs() if tensor.is_complex() else tensor).float()


def downsample(tensor: Tensor, side: int) -> Tensor:
    """Reduces the last two axes to at most `side`, keeping the largest magnitude of each block."""
    height, width = tensor.shape[-2:]
    if max(height, width) <= side:
        return tensor
    # Averaging would cancel positive and negative values.
    planes = tensor.reshape(-1, height, width).cpu().float()
    size = (min(height, side), min(width, side))
    picks = F.adaptive_max_pool2d(planes.abs(), size, return_indices=True)[1]
    return planes.flatten(1).gather(1, picks.flatten(1)).reshape(*tensor.shape[:-2], *size)


def picture_height(rows: int, columns: int) -> int:
    """The height in pixels of a picture that fills the inspector's width."""
    return min(max(_WIDTH * rows // columns, 24), 220)


def _mosaic(tiles: Tensor) -> Tensor:
    """Lays the tiles out in a grid, with NaN between them, which plotly leaves blank."""
    columns = math.ceil(math.sqrt(len(tiles)))
    padded = F.pad(tiles, (0, 1, 0, 1, 0, -len(tiles) % columns), value=math.nan)
    rows = [torch.cat(row.unbind(), 1) for row in padded.split(columns)]
    return torch.cat(rows)[:-1, :-1]


def _heat_map(values: Tensor, title: str) -> Plot:
    values = values.where(values.isfinite(), math.nan)
    trace = {
        "type": "heatmap",
        "z": values.numpy(),
        **(_SIGNED_COLOURS if (values < 0).any() else {"colorscale": "Viridis"}),
        "showscale": False,
        "hoverongaps": False,
        "hovertemplate": "%{z:.3g}<extra></extra>",
    }
    return _picture(trace, title, values)


def _picture(trace: Plot, title: str, values: Tensor) -> Plot:
    rows, columns = values.shape
    height = picture_height(rows, columns)
    yaxis: dict[str, Any] = {"visible": False, "autorange": "reversed"}
    if 1 / 3 <= rows / columns <= 3:  # A long, thin matrix is better stretched.
        yaxis["scaleanchor"] = "x"
    return compact_plot([trace], title, height + 28, xaxis={"visible": False}, yaxis=yaxis)
