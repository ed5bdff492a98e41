"""Figures that describe a tensor. Non-finite values are counted apart and spoil nothing else."""

import math
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from workbench.catalog.dtypes import convert

SAMPLE_SIZE = 1 << 15
QUANTILES = (0.005, 0.25, 0.5, 0.75, 0.995)


@dataclass(frozen=True)
class Summary:
    """Exact figures over the finite values, and the shape of a sample of them."""

    count: int
    nonfinite: int
    mean: float = math.nan
    std: float = math.nan
    min: float = math.nan
    max: float = math.nan
    norm: float = math.nan
    zeros: float = math.nan
    quantiles: tuple[float, ...] = ()
    sample: Tensor | None = None

    @property
    def rms(self) -> float:
        """The typical size of a value: unlike the norm, it compares across rows of any width."""
        return self.norm / math.sqrt(max(self.count - self.nonfinite, 1))

    def histogram(self, bins: int) -> tuple[list[float], list[float]]:
        """Bin centres and shares. The bins span the bulk, and the end ones take the outliers."""
        if self.sample is None:
            return [], []
        low, high = self.quantiles[0], self.quantiles[-1]
        if low == high:
            low, high = self.min, self.max
        if low == high:
            low, high = low - max(abs(low), 1.0), high + max(abs(high), 1.0)
        width = (high - low) / bins
        slots = ((self.sample - low) / width).clamp(0, bins - 1).long()
        shares = torch.bincount(slots, minlength=bins) / len(self.sample)
        return [low + (slot + 0.5) * width for slot in range(bins)], shares.tolist()


class Figures(Protocol):
    """All rows at one moment: of a captured pass, or of a step in a run."""

    @property
    def summaries(self) -> Mapping[tuple[str, int, str], Summary]: ...

    @property
    def calls(self) -> Mapping[str, Sized]: ...

    @property
    def modules(self) -> Mapping[str, str]: ...


def summarise(tensors: Sequence[Tensor]) -> Summary:
    """One summary of all the values in `tensors`."""
    return pool([_summary(_values(tensor)) for tensor in tensors])


def pool(parts: Sequence[Summary]) -> Summary:
    if len(parts) == 1:
        return parts[0]
    count, nonfinite = sum(part.count for part in parts), sum(part.nonfinite for part in parts)
    found = [(p, p.count - p.nonfinite, p.sample) for p in parts if p.sample is not None]
    if not (size := count - nonfinite):
        return Summary(count, count)
    mean = sum(part.mean * (own / size) for part, own, _ in found)
    within = (part.std * math.sqrt(own - 1) for part, own, _ in found)
    between = ((part.mean - mean) * math.sqrt(own) for part, own, _ in found)
    sample = torch.cat([_sample(s, -(-SAMPLE_SIZE * own // size)) for _, own, s in found])
    return Summary(
        count=count,
        nonfinite=nonfinite,
        mean=mean,
        std=math.hypot(*within, *between) / math.sqrt(max(size - 1, 1)),
        min=min(part.min for part, _, _ in found),
        max=max(part.max for part, _, _ in found),
        norm=math.hypot(*(part.norm for part, _, _ in found)),
        zeros=sum(part.zeros * part.count for part, _, _ in found) / count,
        quantiles=_quantiles(sample),
        sample=sample,
    )


def _quantiles(sample: Tensor) -> tuple[float, ...]:
    with np.errstate(all="ignore"):  # NumPy selects where torch would sort.
        return tuple(np.quantile(sample.numpy(), QUANTILES).tolist())


def _summary(values: Tensor) -> Summary:
    count = len(values)
    if not count:
        return Summary(0, 0)
    low, high = (extreme.item() for extreme in torch.aminmax(values))
    if not (math.isfinite(low) and math.isfinite(high)):
        values = values[values.isfinite()]
        if not len(values):
            return Summary(count, count)
        low, high = (extreme.item() for extreme in torch.aminmax(values))
    # Squares of the very values that matter, exploding and vanishing ones, leave float32's range.
    scale = max(abs(low), abs(high)) or 1.0
    if not 1e-12 < scale < 1e12:
        values = values.cpu().double()
    # Two passes are several times faster than `std_mean` on a CPU.
    mean = low if low == high else values.mean().item()
    std = math.sqrt((values - mean).square_().mean().item())
    size = len(values)
    sample = convert(_sample(values), "cpu", torch.float64, copy=True)
    return Summary(
        count=count,
        nonfinite=count - size,
        mean=mean,
        std=std * math.sqrt(size / max(size - 1, 1)),
        min=low,
        max=high,
        norm=math.hypot(std, mean) * math.sqrt(size),
        zeros=(size - torch.count_nonzero(values).item()) / count,
        quantiles=_quantiles(sample),
        sample=sample,
    )


def _values(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = tensor.abs()
    return (tensor if tensor.dtype == torch.float64 else tensor.float()).flatten()


def _sample(values: Tensor, count: int = SAMPLE_SIZE) -> Tensor:
    return values if len(values) <= count else values[_picks(len(values), count).to(values.device)]


@lru_cache(maxsize=32)
def _picks(size: int, count: int) -> Tensor:
    # A stride would keep hitting the same channels, and the global generator is the user's.
    return torch.from_numpy(np.random.default_rng(0).integers(size, size=count))
