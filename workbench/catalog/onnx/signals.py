"""Operators that sample signals and pictures."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from workbench.catalog.onnx.operator import operator
from workbench.catalog.onnx.types import Fixed, Float, Int, invalid, unsupported, wrong_shape


@operator("STFT")
def stft(
    signal: Float,
    frame_step: Int,
    window: Fixed | None = None,
    frame_length: Int | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    signal = signal[..., None] if signal.ndim == 2 else signal
    if signal.ndim != 3 or signal.shape[2] not in (1, 2):
        raise wrong_shape("signal", "it is batch×length×1, or ×2 for complex values")
    if frame_step < 1:
        raise invalid("frame_step", f"it must be above 0, not {frame_step}")
    wide = signal if signal.dtype is torch.float64 else signal.float()
    values = torch.complex(*wide.unbind(2)) if signal.shape[2] == 2 else wide[..., 0]
    length = frame_length or (values.shape[1] if window is None else len(window))
    frames = values.unfold(1, length, frame_step) * (1 if window is None else window)
    spectrum = torch.fft.fft(frames)[..., : length // 2 + 1 if onesided else None]
    return torch.view_as_real(spectrum).to(signal.dtype)


@operator("GridSample")
def grid_sample(
    X: Tensor,
    grid: Float,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "nearest", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:
    way = mode if mode == "nearest" else f"bi{mode.removeprefix('bi')}"
    if X.ndim > 5 or (X.ndim == 5 and way == "bicubic"):
        raise unsupported("X", f"torch has no {mode} sampling on {X.ndim - 2} spatial axes")
    x, places = X if X.is_floating_point() else X.to(grid), grid
    if X.ndim == 3:
        x, places = x[:, :, None], F.pad(grid[:, None], (0, 1))
    sampled = F.grid_sample(x, places.to(x), way, padding_mode, bool(align_corners))
    return (sampled[:, :, 0] if X.ndim == 3 else sampled).to(X.dtype)
