"""Gathers a step's readings, and reduces them all together to its record."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from workbench.execution.observers import Site
from workbench.monitoring.readings import SAMPLE_SIZE, Reading, Values, pool
from workbench.monitoring.record import LEVELS, Key, StepRecord
from workbench.monitoring.sums import Array

_EMPTY = Reading(0, (0, 0, 0, math.inf, -math.inf), np.full(1, np.nan, np.float32))
_LEVELS_AND_ENDS = np.append(LEVELS, (0, 1))
_TINY = np.float32(np.finfo(np.float16).smallest_subnormal)


@dataclass
class Tally:
    """A step's readings, while it is under way."""

    # None for a parameter that has no values.
    readings: dict[Key, Reading | None] = field(default_factory=dict)
    # For each unit, how many of its outputs were active; and how many outputs each unit had.
    units: dict[Site, tuple[Values, int]] = field(default_factory=dict)
    # The factor by which a GradScaler has inflated the rows' gradients, and the `scaled` weights'.
    scale: Tensor | None = None
    scaled: set[str] = field(default_factory=set)
    # Not zero if the scaler withheld the step. None leaves that to the weights' gradients.
    skipped: Tensor | bool | None = False

    def add(self, key: Key, readings: Sequence[Reading]) -> None:
        """The batches of one step add up, as if they had been one."""
        earlier = self.readings.get(key)
        self.readings[key] = pool([earlier, *readings] if earlier else readings)

    def add_units(self, key: Site, active: Any, outputs: int) -> None:
        earlier = self.units.get(key)
        if earlier and earlier[0].shape == active.shape:
            # The counts are as narrow as one batch allows.
            active, outputs = 1.0 * earlier[0] + active, earlier[1] + outputs
        self.units[key] = active, outputs


def tensors_of(tally: Tally) -> list[Tensor]:
    """All that `digest` needs from the devices."""
    away = (r for r in tally.readings.values() if r and type(r.sample) is not np.ndarray)
    values = [part for reading in away for part in reading]
    values += [*(active for active, _ in tally.units.values()), tally.scale]
    return [value for value in (*values, tally.skipped) if isinstance(value, Tensor)]


def digest(step: int, tally: Tally, arrived: Mapping[Tensor, Array]) -> StepRecord:
    """`arrived` has the values of the tally's tensors."""

    def here(value: Any) -> Any:
        return arrived[value] if isinstance(value, Tensor) else value

    keys, readings = tuple(tally.readings), [r or _EMPTY for r in tally.readings.values()]
    if arrived:
        readings = [Reading(*map(here, reading)) for reading in readings]
    with np.errstate(all="ignore"):
        figures, quantiles = _reduce(readings)
        if tally.scale is not None:
            rows = [
                what == "gradient" or (what == "weight_gradient" and path in tally.scaled)
                for path, _, what in keys
            ]
            figures[rows, :5] /= here(tally.scale).item()
            quantiles[rows] /= here(tally.scale).item()
    units = _shares({key: (here(active), count) for key, (active, count) in tally.units.items()})
    record = StepRecord(step, keys, figures, quantiles, units)
    if tally.skipped is None:
        counts = zip(keys, record.figure("nonfinite"), strict=True)
        is_skipped = any(count for key, count in counts if key[2] == "weight_gradient")
    else:
        is_skipped = bool(here(tally.skipped))
    # Overflowing gradients are how a scaler finds its scale. The forward pass still counts.
    return record.only(lambda key: key[2] in ("activation", "weight")) if is_skipped else record


def _reduce(readings: Sequence[Any]) -> tuple[NDArray[np.float64], NDArray[np.float32]]:
    """Their FIGURES and their quantiles."""
    # Samples that are alike go through numpy as one block.
    blocks: dict[tuple[int, bool], list[int]] = defaultdict(list)
    for at, (_, known, sample) in enumerate(readings):
        blocks[len(sample), known is None].append(at)
    sizes = np.array([reading.size for reading in readings], float)
    sums, zeros = np.empty((len(readings), 5)), np.empty(len(readings))
    marks = np.empty((len(readings), len(_LEVELS_AND_ENDS)), np.float32)
    for (length, is_estimate), places in blocks.items():
        rows, kept = np.array(places), None if is_estimate else SAMPLE_SIZE
        block = np.array([readings[at].sample[:kept] for at in places])
        if is_estimate:
            sums[rows] = _estimated_sums(block, sizes[rows] / length)
        else:
            sums[rows] = [readings[at].sums for at in places]
        block = block[:, :SAMPLE_SIZE].astype(np.float32, copy=False)
        zeros[rows] = (block == 0).view(np.int8).sum(1, np.int16) / block.shape[1]
        marks[rows] = _quantiles(block)

    bad, total, squares, low, high = sums.T
    finite = sizes - bad
    mean = total / finite
    spread = squares - total * mean
    std = np.sqrt(np.where(spread > 1e-14 * squares, spread, 0) / np.maximum(finite - 1, 1))
    # Where the sums come from the sample, so do the extremes.
    low, high = np.fmin(low, marks[:, -2]), np.fmax(high, marks[:, -1])
    figures = np.array([mean, std, low, high, np.sqrt(squares), zeros, bad, sizes]).T.copy()
    figures[finite == 0, :6] = np.nan
    return figures, marks[:, :-2]


def _estimated_sums(block: Array, times: Array) -> Array:
    """Each of the block's rows stands for so many `times` its values."""
    wide, sums = block.astype(np.float64), np.full((len(block), 5), (0, 0, 0, np.inf, -np.inf))
    if not (is_finite := np.isfinite(block)).all():
        wide[~is_finite], sums[:, 0] = 0, np.rint(times * (~is_finite).sum(1))
    sums[:, 1], sums[:, 2] = times * wide.sum(1), times * np.einsum("ij,ij->i", wide, wide)
    return sums


def _quantiles(block: Array) -> Array:
    """Of each row's finite values, with their two ends after them. It sorts the block."""
    block.sort()
    marks = block.take(_ranks(block.shape[1]), 1)
    for at in np.flatnonzero(~np.isfinite(marks[:, -2:]).all(1)):
        finite = block[at, np.isfinite(block[at])]
        marks[at] = finite[_ranks(len(finite))] if len(finite) else np.nan
    return marks


@lru_cache(SAMPLE_SIZE)
def _ranks(count: int) -> NDArray[np.int64]:
    return np.array(np.rint(_LEVELS_AND_ENDS * (count - 1)), np.int64)


def _shares(units: Mapping[Site, tuple[Array, int]]) -> dict[Site, NDArray[np.float16]]:
    if not units:
        return {}
    counts, outputs = zip(*units.values(), strict=True)
    widths = list(map(len, counts))
    shares = np.concatenate(counts, dtype=np.float32) / np.array(outputs, np.float32).repeat(widths)
    # A unit that fired once in a huge batch must not round to dead.
    rounded = np.maximum(shares, _TINY * (shares > 0)).astype(np.float16)
    bounds = pairwise(accumulate(widths, initial=0))
    return {key: rounded[start:end] for key, (start, end) in zip(units, bounds, strict=True)}
