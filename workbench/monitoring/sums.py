"""Exact sums over a flat run of values, in as few passes as their size allows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[np.floating[Any]]
# The count of non-finite values; the sum, sum of squares, least and greatest of the others.
# They are floats on the host, and one float64 tensor on a device.
Sums = Sequence[float] | Tensor

# Up to this size, starting torch's threads takes longer than numpy takes on one.
SMALL = 2**17
# Float32 sums of this many values stay accurate, and the later passes find them in the cache.
CHUNK = 2**20
# On a device a chunk is copied as float64, which must not be what runs out of memory.
_DEVICE_CHUNK = 2**23
_ONES = np.ones(SMALL, np.float32)


def array_sums(values: Array) -> Sums:
    size = len(values)
    # Unlike `dot`, this does not warn of an overflow.
    squares, total = float(np.vdot(values, values)), float(np.vdot(values, _ONES[:size]))
    if not _are_accurate(total, squares, size):
        return _careful_sums(values)
    return 0, total, squares, float(values[values.argmin()]), float(values[values.argmax()])


def tensor_sums(values: Tensor, *, on_device: bool) -> Sums:
    size, chunk = len(values), _DEVICE_CHUNK if on_device else CHUNK
    if size > chunk:
        parts = values.split(chunk)
        return combined([tensor_sums(part, on_device=on_device) for part in parts])
    if on_device:
        return _blind_sums(values)
    if values.dtype is not torch.float64:
        values = values.float()
    squares, total = values.dot(values).item(), values.sum().item()
    if not _are_accurate(total, squares, size):
        return _careful_sums(values.clone().numpy(force=True))
    return 0, total, squares, *(end.item() for end in values.aminmax())


def combined(parts: Sequence[Sums]) -> Sums:
    if isinstance(parts[0], Tensor):
        table = torch.stack([part for part in parts if isinstance(part, Tensor)])
        return torch.cat([table[:, :3].sum(0), table[:, 3:4].amin(0), table[:, 4:].amax(0)])
    bad, total, squares, low, high = zip(*parts, strict=True)
    return sum(bad), sum(total), sum(squares), min(low), max(high)


def _are_accurate(total: float, squares: float, size: int) -> bool:
    """Float32 loses the squares of exploding and vanishing values, and a spread far below the mean.

    NaN and inf fail this too, so that counting them costs nothing while there are none.
    """
    return 1e-24 < squares < 1e37 and total * total < 0.999 * squares * size


@np.errstate(all="ignore")
def _careful_sums(values: Array) -> Sequence[float]:
    size, low, high = len(values), float(values.min()), float(values.max())
    if low == high and math.isfinite(low):
        return 0, low * size, low * low * size, low, high
    if not (math.isfinite(low) and math.isfinite(high)):
        values = values[np.isfinite(values)]
        low, high = float(values.min(initial=math.inf)), float(values.max(initial=-math.inf))
    wide = values.astype(np.float64)
    return size - len(wide), float(wide.sum()), float(np.einsum("i,i", wide, wide)), low, high


def _blind_sums(values: Tensor) -> Tensor:
    """Right for any values, without a look at one of them."""
    values = values if values.is_floating_point() else values.float()
    clean = values.nan_to_num(0, 0, 0)
    bad = (clean != values).sum(dtype=torch.float64)
    low = values.nan_to_num(math.inf, math.inf, math.inf).amin()
    high = values.nan_to_num(-math.inf, -math.inf, -math.inf).amax()
    wide = clean.double()
    return torch.stack([bad, wide.sum(), wide.dot(wide), low.double(), high.double()])
