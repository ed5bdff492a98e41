"""Takes the cheap reading of a tensor that a hook needs: exact sums, and a sample.

On the host these are floats and an array. On a GPU they are tensors, and nothing here waits for
their values.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from workbench.catalog.dtypes import has_float64
from workbench.execution.statistics import sample_positions
from workbench.execution.sums import (
    CHUNK,
    Array,
    Sums,
    array_sums,
    combined,
    flatten,
    is_finite,
    numpy_view,
    suits_numpy,
    tensor_sums,
)
from workbench.memory import CPU, is_gpu

SAMPLE_SIZE = 1024
# An update's norm may be estimated from a weight's sample, which is therefore larger. The start of
# a sample is a fair sample too.
WEIGHT_SAMPLE_SIZE = 2048

Values = Array | Tensor

_PLAIN_TYPES = (Tensor, nn.Parameter)


class Reading(NamedTuple):
    """A tensor's number of values, their sums, and a sample of them."""

    size: int
    # None if they are to be computed from the sample, which has all values or suffices.
    sums: Sums | None
    sample: Values


def stays_on_device(tensor: Tensor) -> bool:
    """Whether asking for one of its values would make the host wait for the device."""
    return not tensor.is_cpu and keeps_readings(tensor.device)


def keeps_readings(device: torch.device) -> bool:
    """Sums on a device need float64. Without it, each reading goes to the host at once."""
    return is_gpu(device) and has_float64(device)


def is_readable(tensor: Tensor) -> bool:
    """Whether all its values are at hand, as those of a fake tensor or a DTensor are not."""
    cls = type(tensor)
    if cls not in _PLAIN_TYPES and (
        is_lazy(tensor) or cls.__torch_dispatch__ is not Tensor.__torch_dispatch__
    ):
        return False
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.numel() == 0:
        return False
    # FSDP frees the memory of a gathered weight and keeps its shape. Reading it would crash.
    if cls is Tensor or not issubclass(cls, nn.Parameter) or tensor.layout is not torch.strided:
        return True
    return tensor.untyped_storage().nbytes() > 0


def plain_values(tensor: Tensor) -> Array | None:
    """The `numpy_view` of a tensor that is readable. It spares most tensors the slower question."""
    if (cls := type(tensor)) is Tensor:
        return None if tensor.is_nested else numpy_view(tensor)
    # A weight whose memory has been freed has no address, unless it lay further in.
    if cls is nn.Parameter and (array := numpy_view(tensor)) is not None:
        return array if not tensor.storage_offset() or is_readable(tensor) else None
    return None


def try_read(tensor: Tensor, count: int = SAMPLE_SIZE) -> Reading | None:
    """It is None for a tensor that is not readable."""
    array = plain_values(tensor)
    return read(tensor, count, array) if array is not None or is_readable(tensor) else None


def read(tensor: Tensor, count: int = SAMPLE_SIZE, array: Array | None = None) -> Reading:
    """Read a readable tensor. `array` has its `plain_values`, if the caller has them."""
    if array is not None or (array := numpy_view(tensor)) is not None:
        if (size := len(array)) <= SAMPLE_SIZE:
            return Reading(size, None, array.copy())
        exact = array_sums(array) if suits_numpy(size) else _sums(flatten(tensor))
        return Reading(size, exact, array.take(_host_positions(size, count)))
    if tensor.layout is not torch.strided:
        return _read_sparse(tensor)
    values = flatten(tensor)
    sums = _sums(values) if len(values) > SAMPLE_SIZE else None
    return Reading(len(values), sums, _sample(values, count))


def sample(tensor: Tensor, count: int) -> Values:
    """A copy of some of a dense tensor's values, from the same positions each time."""
    if (array := numpy_view(tensor)) is not None:
        return _draw(array, count) if len(array) > SAMPLE_SIZE else array.copy()
    return _sample(flatten(tensor), count)


def copy_scalar(tensor: Tensor) -> float | Tensor:
    """The value of a tensor that has one. No device is waited for."""
    array = numpy_view(tensor)
    return tensor.detach().reshape(()).clone() if array is None else array.item()


def finite_marks(tensors: Iterable[Tensor]) -> list[float | Tensor]:
    """A few numbers that are all finite if the readable tensors among these are."""
    marks: list[float | Tensor] = []
    others = []
    for tensor in tensors:
        if (array := plain_values(tensor)) is not None:
            marks.append(0.0 if is_finite(array) else math.nan)
        elif is_readable(tensor) and not (tensor.is_complex() or tensor.is_sparse):
            others.append(tensor)
    if others:
        with torch.no_grad():
            if stays_on_device(others[0]):  # A GPU needs few launches, and a CPU fast sums.
                marks.append(nn.utils.get_total_norm(others, math.inf))
            else:
                marks.append(torch.stack([t.sum(dtype=torch.float32).cpu() for t in others]).sum())
    return marks


def copy_values(tensor: Tensor, *, to_host: bool) -> Tensor:
    """A flat copy, for `read_change`."""
    if (array := numpy_view(tensor)) is not None:
        return torch.from_numpy(array.copy())
    device = "cpu" if to_host else tensor.device
    return flatten(tensor).to(device, non_blocking=is_gpu(tensor.device), copy=True)


def read_change(tensor: Tensor, before: Tensor) -> Reading:
    """How a tensor has changed since `copy_values`. This uses up the copy."""
    if (new := numpy_view(tensor)) is not None and (old := numpy_view(before)) is not None:
        np.subtract(new, old, out=old)
        return read(before)
    # Chunks keep the extra memory small.
    parts = zip(flatten(tensor).split(CHUNK), before.split(CHUNK), strict=True)
    is_async = is_gpu(tensor.device)
    return pool([read(_widened(a) - b.to(a.device, non_blocking=is_async)) for a, b in parts])


def estimate_change(tensor: Tensor, before: Reading) -> Reading:
    """How a tensor has changed since it was read, at the positions that were sampled then."""
    array, count = numpy_view(tensor), len(before.sample)
    now: Values
    if array is None:
        now = _sample(flatten(tensor), count)
    else:
        now = array if len(array) <= SAMPLE_SIZE else array.take(_host_positions(len(array), count))
    return Reading(before.size, None, now - before.sample)


def pool(readings: Sequence[Reading]) -> Reading:
    """One reading of all their values, which must all be on one device."""
    if len(readings) == 1:
        return readings[0]
    size = sum(reading.size for reading in readings)
    sums = combined([_sums(r.sample) if r.sums is None else r.sums for r in readings])
    samples: list[Any] = [_draw(r.sample, SAMPLE_SIZE * r.size // size or 1) for r in readings]
    join = torch.cat if isinstance(samples[0], Tensor) else np.concatenate
    return Reading(size, sums, join(samples))


def _widened(values: Tensor) -> Tensor:
    """In float32 at least, since sums in half precision miscount and overflow."""
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


def _sums(values: Values) -> Sums:
    if isinstance(values, np.ndarray):
        return array_sums(values)
    return tensor_sums(values, on_device=stays_on_device(values))


def _sample(values: Tensor, count: int) -> Values:
    size = len(values)
    picks = values.clone() if size <= SAMPLE_SIZE else cast(Tensor, _draw(values, count))
    return _widened(picks) if stays_on_device(picks) else _widened(picks).numpy(force=True)


def _draw(values: Values, count: int) -> Values:
    """A copy of `count` values, or of all if there are no more."""
    size = len(values)
    if isinstance(values, np.ndarray):
        is_whole = size <= count and size <= SAMPLE_SIZE
        return values.copy() if is_whole else values.take(_host_positions(size, count))
    return values.index_select(0, _positions(size, count, values.device))


@lru_cache(maxsize=512)
def _positions(size: int, count: int, device: torch.device) -> Tensor:
    """Where to sample a tensor of this size."""
    if not (device == CPU or is_gpu(device)):  # Not every backend has generators and 64-bit sorts.
        return _positions(size, count, CPU).to(device)
    positions = sample_positions(size, min(count, size), device)
    if len(positions) <= SAMPLE_SIZE:
        return positions
    # They are dealt out at random, so that each SAMPLE_SIZE of them are a fair sample too.
    generator = torch.Generator(device).manual_seed(0)
    order = torch.rand(len(positions), generator=generator, device=device).argsort()
    parts = positions.index_select(0, order).split(SAMPLE_SIZE)
    return torch.cat([part.sort().values for part in parts])


@lru_cache(maxsize=512)
def _host_positions(size: int, count: int) -> NDArray[np.int64]:
    return _positions(size, count, CPU).numpy()


def _read_sparse(tensor: Tensor) -> Reading:
    stored = tensor.detach().to_sparse_coo().coalesce().values()
    readings = [read(stored)] if stored.numel() else []
    if implicit := tensor.numel() - stored.numel():
        zeros = stored.new_zeros(min(implicit, SAMPLE_SIZE))
        readings.append(read(zeros)._replace(size=implicit))
    return pool(readings)
