"""Reduces a tensor's values to the five sums that all statistics are computed from.

A float32 tensor on the CPU goes through NumPy, unless torch's threads would be faster. In a hook
the caches are cold, and there a call of torch, even for a view, takes as long as a small sum.
"""

import ctypes
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workbench.model.subclasses import values_of

Array = NDArray[np.floating[Any]]
# The number of non-finite values, and the sum, sum of squares, minimum and maximum of the others.
# They are floats on the host, and one float64 tensor on a device.
Sums = Sequence[float] | Tensor

# So many values fit into the cache of one core, so only the first pass over them waits for memory.
_CACHED, _ROW = 2**17, 2**12
# Up to this size, starting torch's threads takes longer than NumPy takes on one.
_SERIAL = 2**18
# Float32 sums of this many values stay accurate, and the later passes find them in the cache.
CHUNK = 2**20
# On a device each chunk is copied to float64, and that copy must stay small.
_DEVICE_CHUNK = 2**23
# Float32 holds a sum of squares in this range with all its digits.
_MIN_SQUARES, _MAX_SQUARES = 1e-24, 1e37
_ONES = np.ones(_CACHED, np.float32)
_memory_at: Any = (ctypes.c_float * 2**40).from_address


def numpy_view(tensor: Tensor) -> Array | None:
    """A contiguous float32 CPU tensor's memory as a flat array, which must not outlive it.

    It returns None for any other tensor. `Tensor.numpy` takes several times as long, and forbids
    resizing the storage ever after.
    """
    if not (tensor.dtype is torch.float32 and tensor.is_cpu and tensor.layout is torch.strided):
        return None
    size, address = tensor.numel(), tensor.data_ptr()
    if not (address and size) or address % 4 or not tensor.is_contiguous() or tensor.is_neg():
        return None
    return _array_at(address, size)


@lru_cache(maxsize=4096)
def _array_at(address: int, size: int) -> Array:
    """It owns no memory, so it serves for whichever tensor is there. Addresses recur each step."""
    return np.frombuffer(_memory_at(address), np.float32, size)


def flatten(tensor: Tensor) -> Tensor:
    """The values in memory order, which needs no copy of a channels-last or transposed tensor."""
    tensor = values_of(tensor).detach()
    if type(tensor) is not Tensor:
        tensor = tensor.as_subclass(Tensor)
    if tensor.is_complex():
        tensor = tensor.abs()
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return tensor.reshape(-1)


def host_sums(tensor: Tensor) -> Sequence[float]:
    """The sums of a dense tensor that is not empty. This waits for its device."""
    if (array := numpy_view(tensor)) is not None and suits_numpy(len(array)):
        return array_sums(array)
    return cast(Sequence[float], tensor_sums(flatten(tensor), on_device=False))


def suits_numpy(size: int) -> bool:
    """Whether NumPy sums so many values as fast as torch, which may have several threads."""
    return size <= _SERIAL or torch.get_num_threads() == 1


def array_sums(values: Array) -> Sequence[float]:
    if (size := len(values)) > _CACHED:
        nonfinite, total, squares, low, high = array_sums(values[-_CACHED:])
        # From the end, which is still in the cache if the tensor has just been written.
        for end in range(size - _CACHED, 0, -_CACHED):
            part = array_sums(values[max(end - _CACHED, 0) : end])
            nonfinite, total, squares = nonfinite + part[0], total + part[1], squares + part[2]
            low, high = min(low, part[3]), max(high, part[4])
        return nonfinite, total, squares, low, high
    squares = float(np.vdot(values, values))  # Unlike `dot`, it does not warn of an overflow.
    if not _MIN_SQUARES < squares < _MAX_SQUARES:
        return _float64_sums(values)
    if size < _CACHED:  # These calls start sooner, and the others run faster.
        low, high = values.item(values.argmin()), values.item(values.argmax())
        total = float(np.vdot(values, _ONES[:size]))
    else:
        low, high = float(np.minimum.reduce(values)), float(np.maximum.reduce(values))
        # Row by row, since as many ones as values would push the values out of the cache.
        total = sum((values.reshape(-1, 1, _ROW) @ _ONES[:_ROW]).ravel().tolist())
    if not _are_accurate(total, squares, size):
        return _float64_sums(values)
    return 0, total, squares, low, high


def is_finite(values: Array) -> bool:
    """It takes one pass and no memory, unless the values' squares overflow."""
    return math.isfinite(np.vdot(values, values)) or bool(np.isfinite(values).all())


def tensor_sums(values: Tensor, *, on_device: bool) -> Sums:
    """The sums of a flat tensor. With `on_device` they stay there, and nothing waits."""
    size, chunk = len(values), _DEVICE_CHUNK if on_device else CHUNK
    if not on_device and suits_numpy(size) and (array := numpy_view(values)) is not None:
        return array_sums(array)
    if size > chunk:
        parts = values.split(chunk)
        return combined([tensor_sums(part, on_device=on_device) for part in parts])
    if on_device:
        return _device_sums(values)
    if values.dtype is not torch.float64:
        values = values.float()
    squares, total = values.dot(values).item(), values.sum().item()
    if not _are_accurate(total, squares, size):
        return _float64_sums(values.clone().numpy(force=True))
    return 0, total, squares, *(end.item() for end in values.aminmax())


def combined(parts: Sequence[Sums]) -> Sums:
    """The sums of several parts' values together."""
    if isinstance(parts[0], Tensor):
        table = torch.stack([part for part in parts if isinstance(part, Tensor)])
        return torch.cat([table[:, :3].sum(0), table[:, 3:4].amin(0), table[:, 4:].amax(0)])
    nonfinite, total, squares, low, high = zip(*parts, strict=True)
    return sum(nonfinite), sum(total), sum(squares), min(low), max(high)


def _are_accurate(total: float, squares: float, size: int) -> bool:
    """Whether float32 sums will do.

    They will not for exploding or vanishing values, or a deviation far below the mean. NaN and
    infinity fail this test too, so counting them costs nothing while there are none.
    """
    return _MIN_SQUARES < squares < _MAX_SQUARES and total * total < 0.999 * squares * size


@np.errstate(all="ignore")
def _float64_sums(values: Array) -> Sequence[float]:
    size, low, high = len(values), float(values.min()), float(values.max())
    if low == high and math.isfinite(low):
        return 0, low * size, low * low * size, low, high
    if not (math.isfinite(low) and math.isfinite(high)):
        values = values[np.isfinite(values)]
        low, high = float(values.min(initial=math.inf)), float(values.max(initial=-math.inf))
    wide = values.astype(np.float64)
    return size - len(wide), float(wide.sum()), float(np.einsum("i,i", wide, wide)), low, high


def _device_sums(values: Tensor) -> Tensor:
    """Sums that are right for any values, since a branch on a value would wait for the device."""
    values = values if values.is_floating_point() else values.float()
    clean = values.nan_to_num(0, 0, 0)
    nonfinite = (clean != values).sum(dtype=torch.float64)
    low = values.nan_to_num(math.inf, math.inf, math.inf).amin()
    high = values.nan_to_num(-math.inf, -math.inf, -math.inf).amax()
    wide = clean.double()
    return torch.stack([nonfinite, wide.sum(), wide.dot(wide), low.double(), high.double()])
