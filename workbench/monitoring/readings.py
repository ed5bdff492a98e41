"""The cheap look at one tensor that a hook takes: a few exact sums, and a sample.

On the host these are floats and an array, since a numpy call costs a fraction of a torch one. On a
CUDA device they are tensors, and nothing here waits for one of their values.
"""

import ctypes
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from workbench.monitoring.sums import CHUNK, SMALL, Array, Sums, array_sums, combined, tensor_sums

SAMPLE_SIZE = 1024
# An update's norm may be estimated from a weight's sample, which is therefore larger. The start of
# a sample is a fair sample too.
WEIGHT_SAMPLE_SIZE = 2048

Values = Array | Tensor

_PLAIN_TYPES = (Tensor, nn.Parameter)
_Memory: Any = ctypes.c_float * 2**40


class Reading(NamedTuple):
    size: int
    # None where they are to come from the sample: it is all the values, or an estimate will do.
    sums: Sums | None
    sample: Values


def stays_on_device(tensor: Tensor) -> bool:
    """Whether asking for one of its values would make the host wait for the device."""
    return tensor.is_cuda


def is_readable(tensor: Tensor) -> bool:
    """A fake tensor has no values, and one that is spread over processes has not all of them."""
    cls = type(tensor)
    if cls not in _PLAIN_TYPES and cls.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    return not (tensor.is_meta or tensor.is_nested or tensor.is_quantized) and tensor.numel() > 0


def read(tensor: Tensor, count: int = SAMPLE_SIZE) -> Reading:
    if (array := borrow(tensor)) is not None:
        if (size := len(array)) <= SAMPLE_SIZE:
            return Reading(size, None, array.copy())
        exact = array_sums(array) if size <= SMALL else _sums(_flat(tensor))
        return Reading(size, exact, array.take(_host_places(size, count)))
    if tensor.layout is not torch.strided:
        return _read_sparse(tensor)
    values = _flat(tensor)
    sums = _sums(values) if len(values) > SAMPLE_SIZE else None
    return Reading(len(values), sums, _sample(values, count))


def copy_values(tensor: Tensor, *, to_host: bool) -> Tensor:
    """A flat copy, for `read_change`."""
    if (array := borrow(tensor)) is not None:
        return torch.from_numpy(array.copy())
    device = "cpu" if to_host else tensor.device
    return _flat(tensor).to(device, non_blocking=tensor.is_cuda, copy=True)


def read_change(tensor: Tensor, before: Tensor) -> Reading:
    """How a tensor has changed since `copy_values`. This uses up the copy."""
    if (new := borrow(tensor)) is not None and (old := borrow(before)) is not None:
        np.subtract(new, old, out=old)
        return read(before)
    # Chunks keep the extra memory small.
    parts = zip(_flat(tensor).split(CHUNK), before.split(CHUNK), strict=True)
    return pool([read(_real(a) - b.to(a.device, non_blocking=a.is_cuda)) for a, b in parts])


def estimate_change(tensor: Tensor, before: Reading) -> Reading:
    """How a tensor has changed since it was read, judged by the places sampled then."""
    array, count = borrow(tensor), len(before.sample)
    now = _sample(_flat(tensor), count) if array is None else _draw(array, count)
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


def borrow(tensor: Tensor) -> Array | None:
    """The memory of the usual float32 tensor, as a flat array that must not outlive it.

    `Tensor.numpy` takes several times as long, and forbids resizing the storage ever after.
    """
    if not (tensor.dtype is torch.float32 and tensor.is_cpu and tensor.layout is torch.strided):
        return None
    size, address = tensor.numel(), tensor.data_ptr()
    if not address or not tensor.is_contiguous() or tensor.is_neg():
        return None
    return np.frombuffer(_Memory.from_address(address), np.float32, size)


def _flat(tensor: Tensor) -> Tensor:
    """In the order of memory, which needs no copy of a channels-last or transposed tensor."""
    tensor = tensor.detach()
    if type(tensor) is not Tensor:
        tensor = tensor.as_subclass(Tensor)
    if tensor.is_complex():
        tensor = tensor.abs()
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return tensor.reshape(-1)


def _real(values: Tensor) -> Tensor:
    """Sums in half precision miscount and overflow."""
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


def _sums(values: Values) -> Sums:
    if isinstance(values, np.ndarray):
        return array_sums(values)
    return tensor_sums(values, on_device=stays_on_device(values))


def _sample(values: Tensor, count: int) -> Values:
    size = len(values)
    picks = values.clone() if size <= SAMPLE_SIZE else cast(Tensor, _draw(values, count))
    return _real(picks) if stays_on_device(picks) else _real(picks).numpy(force=True)


def _draw(values: Values, count: int) -> Values:
    """A copy of `count` values, or of all if there are no more."""
    size = len(values)
    if isinstance(values, np.ndarray):
        is_whole = size <= count and size <= SAMPLE_SIZE
        return values.copy() if is_whole else values.take(_host_places(size, count))
    return values.index_select(0, _places(size, count, values.device))


@lru_cache(maxsize=512)
def _places(size: int, count: int, device: torch.device) -> Tensor:
    """One at random in each of `count` equal stretches. A stride would keep to a few channels."""
    if device.type not in ("cpu", "cuda"):  # Not every backend has generators and 64-bit sorts.
        return _places(size, count, torch.device("cpu")).to(device)
    count = min(count, size)
    generator = torch.Generator(device).manual_seed(size)  # The global one is the user's.
    order, offsets = torch.randint(2**62, (2, count), generator=generator, device=device)
    starts = torch.arange(count + 1, device=device) * size // count
    places: Tensor = starts[:-1] + offsets % starts.diff()
    # Each part is a fair sample, in the order of memory.
    parts = places.index_select(0, order.argsort()).split(SAMPLE_SIZE)
    return torch.cat([part.sort().values for part in parts])


@lru_cache(maxsize=512)
def _host_places(size: int, count: int) -> NDArray[np.int64]:
    return _places(size, count, torch.device("cpu")).numpy()


def _read_sparse(tensor: Tensor) -> Reading:
    stored = tensor.detach().to_sparse_coo().coalesce().values()
    readings = [read(stored)] if stored.numel() else []
    if implicit := tensor.numel() - stored.numel():
        zeros = stored.new_zeros(min(implicit, SAMPLE_SIZE))
        readings.append(read(zeros)._replace(size=implicit))
    return pool(readings)
