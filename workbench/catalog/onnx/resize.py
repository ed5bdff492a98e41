"""Resize, one axis at a time: each output is a weighted sum of a few inputs."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workbench.catalog.onnx.operator import LATEST, operator
from workbench.catalog.onnx.types import Floats, Ints, axis_of, invalid, scaled, wrong_shape

Array = NDArray[Any]
Mode = Literal["nearest", "linear", "cubic"]
Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@operator("Resize")
def resize(
    X: Tensor,
    roi: Floats | None = None,
    scales: Floats | None = None,
    sizes: Ints | None = None,
    *,
    mode: Mode = "nearest",
    coordinate_transformation_mode: Coordinates = "half_pixel",
    nearest_mode: Rounding = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Ints | None = None,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    factors: Floats | None = None,
    opset: int = LATEST,
) -> Tensor:
    axes = tuple(axis_of(axis, X.ndim, "axes") for axis in axes or range(X.ndim))
    olds = [X.shape[axis] for axis in axes]
    way = "asymmetric" if opset < 11 else coordinate_transformation_mode
    scales, sizes = _targets(
        olds, scales, sizes and scaled(sizes, factors), keep_aspect_ratio_policy
    )
    is_crop = way == "tf_crop_and_resize"
    if is_crop and len(roi or ()) != 2 * len(axes):
        raise wrong_shape("roi", f"it needs a start and an end for each of {len(axes)} axes")
    Y, beyond = X if mode == "nearest" or X.is_floating_point() else X.float(), []
    for at, (axis, old, scale, size) in enumerate(zip(axes, olds, scales, sizes, strict=True)):
        span = roi[at :: len(axes)] if roi and is_crop else (0, 1)
        if (size, scale, *span) == (old, 1, 0, 1):
            continue
        places = _places(way, old, size, scale, *span)
        along = partial(_along, axis=axis, like=Y)
        if mode == "nearest":
            rounding = nearest_mode if opset > 10 else "ceil" if scale < 1 else "floor"
            picks = _ROUNDINGS[rounding](places.round(5)).clip(0, old - 1).astype(int)
            Y = Y.index_select(axis, along(picks).flatten())
        else:
            picks, weights = _taps(places, mode, min(scale, 1) if antialias else 1, cubic_coeff_a)
            weights *= (picks >= 0) & (picks < old) if exclude_outside else 1
            weights /= weights.sum(1, keepdims=True)
            taps = zip(picks.clip(0, old - 1).T, weights.T, strict=True)
            terms = [Y.index_select(axis, along(p).flatten()) * along(w).to(Y) for p, w in taps]
            Y = reduce(torch.add, terms)
        beyond += [along((places < 0) | (places > old - 1))] if is_crop else []
    for mask in beyond:
        Y = Y.masked_fill(mask, extrapolation_value)
    if Y.dtype == X.dtype:
        return Y
    return Y.round().clamp(torch.iinfo(X.dtype).min, torch.iinfo(X.dtype).max).to(X.dtype)


@operator("Upsample")
def upsample(X: Tensor, scales: Floats, *, mode: Mode = "nearest") -> Tensor:
    return resize(X, scales=scales, mode=mode, opset=10)


def _along(values: Array, axis: int, like: Tensor) -> Tensor:
    # Not every GPU has float64.
    is_real = values.dtype.kind == "f" and like.dtype is not torch.float64
    made = torch.tensor(values.astype("f4") if is_real else values, device=like.device)
    return made.view(-1, *[1] * (like.ndim - 1 - axis))


def _targets(
    olds: list[int], scales: Floats | None, sizes: Ints | None, policy: str
) -> tuple[Floats, Ints]:
    name, given = ("sizes", sizes) if sizes else ("scales", scales)
    if not given or (scales and sizes):
        raise invalid("scales", "either scales or sizes must be given")
    if len(given) != len(olds):
        raise wrong_shape(name, f"it has {len(given)} values for {len(olds)} axes")
    if min(given) <= 0:
        raise invalid(name, f"each must be above 0, not {given}")
    if not sizes:
        return given, tuple(map(int, np.array(given, "f4") * np.array(olds, "f4")))
    scales = tuple(size / old for size, old in zip(sizes, olds, strict=True))
    if policy == "stretch":
        return scales, sizes
    scale = min(scales) if policy == "not_larger" else max(scales)
    return (scale,) * len(olds), tuple(int(scale * old + 0.5) for old in olds)


def _places(way: str, old: int, size: int, scale: float, start: float, end: float) -> Array:
    """Where each output lies among the inputs."""
    x = np.arange(size, dtype=float)
    if way == "asymmetric":
        return x / scale
    if way == "tf_half_pixel_for_nn":
        return (x + 0.5) / scale
    if way in ("align_corners", "tf_crop_and_resize"):
        lone = (start + end) / 2 if way == "tf_crop_and_resize" else 0
        shares = start + x * (end - start) / (size - 1) if size > 1 else x + lone
        return (shares * (old - 1)).round(9)
    if way == "pytorch_half_pixel" and size == 1:
        return x
    offset = old / 2 * (1 - size / (scale * old)) if way == "half_pixel_symmetric" else 0
    return offset + (x + 0.5) / scale - 0.5


def _taps(places: Array, mode: str, scale: float, a: float) -> tuple[Array, Array]:
    """For each output, its inputs and their weights. A `scale` under 1 widens the filter."""
    reach = math.ceil((1 if mode == "linear" else 2) / scale)
    picks = np.floor(places)[:, None].astype(int) + np.arange(1 - reach, reach + 1)
    d = np.abs(picks - places[:, None]) * scale
    if mode == "linear":
        return picks, (1 - d).clip(0)
    near, far = ((a + 2) * d - (a + 3)) * d**2 + 1, a * (((d - 5) * d + 8) * d - 4)
    return picks, np.where(d <= 1, near, np.where(d < 2, far, 0))
