"""Gathers a step's readings, and reduces them all together to its record."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from workbench.probe.live.readings import SAMPLE_SIZE, Reading, Values, pool
from workbench.probe.live.record import LEVELS, Key, StepRecord
from workbench.probe.live.sums import Array, array_sums

_Row = tuple[str, int]
# It sorts last, as does all else that is not finite once it has been replaced.
_FILLER = np.full(SAMPLE_SIZE, np.inf, np.float32)
_EMPTY = Reading(0, (0, 0, 0, math.inf, -math.inf), np.empty(0, np.float32))
_LEVELS_AND_ENDS = np.append(LEVELS, (0, 1))
_TINY = np.finfo(np.float16).smallest_subnormal


@dataclass
class Tally:
    """A step's readings, while it is under way."""

    # None for a parameter that has no values.
    readings: dict[Key, Reading | None] = field(default_factory=dict)
    # For each unit, how many of its outputs were active; and how many outputs each unit had.
    units: dict[_Row, tuple[Values, int]] = field(default_factory=dict)
    # By `what`: the factor by which a GradScaler has inflated it.
    scales: dict[str, Tensor] = field(default_factory=dict)
    # Not zero if the scaler withheld the step. None leaves that to the weights' gradients.
    skipped: Tensor | bool | None = False

    def add(self, key: Key, readings: Sequence[Reading]) -> None:
        """The batches of one step add up, as if they had been one."""
        earlier = self.readings.get(key)
        self.readings[key] = pool([earlier, *readings] if earlier else readings)

    def add_units(self, key: _Row, active: Any, outputs: int) -> None:
        earlier = self.units.get(key)
        if earlier and earlier[0].shape == active.shape:
            active, outputs = earlier[0] + active, earlier[1] + outputs
        self.units[key] = active, outputs


def tensors_of(tally: Tally) -> list[Tensor]:
    """All that `digest` needs from the devices."""
    values = [part for reading in tally.readings.values() if reading for part in reading]
    values += [*(active for active, _ in tally.units.values()), *tally.scales.values()]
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
        for what, scale in tally.scales.items():
            rows = [key[2] == what for key in keys]
            figures[rows, :5] /= here(scale).item()
            quantiles[rows] /= here(scale).item()
    units = _shares({key: (here(active), count) for key, (active, count) in tally.units.items()})
    record = StepRecord(step, keys, figures, quantiles, units)
    if tally.skipped is None:
        counts = zip(keys, record.figure("nonfinite"), strict=True)
        is_skipped = any(count for key, count in counts if key[2] == "weight_gradient")
    else:
        is_skipped = bool(here(tally.skipped))
    return _without_gradients(record) if is_skipped else record


def _reduce(readings: Sequence[Any]) -> tuple[NDArray[np.float64], NDArray[np.float32]]:
    """Their FIGURES and their quantiles."""
    drawn = [min(len(reading.sample), SAMPLE_SIZE) for reading in readings]
    parts = []
    for reading, length in zip(readings, drawn, strict=True):
        parts.append(reading.sample[:length])
        if length < SAMPLE_SIZE:
            parts.append(_FILLER[length:])
    samples = np.concatenate(parts, dtype=np.float32).reshape(-1, SAMPLE_SIZE)
    rows = [(reading.size, *_sums_of(reading)) for reading in readings]
    sizes, bad, total, squares, low, high = np.array(rows, float).T
    zeros = (samples == 0).view(np.int8).sum(1, dtype=np.int16) / np.array(drawn)
    for at in np.flatnonzero(bad):
        is_finite = np.isfinite(samples[at])
        samples[at, ~is_finite], drawn[at] = np.inf, is_finite.sum()
    samples.sort()
    places = np.rint(_LEVELS_AND_ENDS * (np.maximum(drawn, 1) - 1)[:, None]).astype(int)
    marks = np.take_along_axis(samples, places, 1)
    marks[np.isinf(marks)] = np.nan

    bad = np.rint(bad)
    finite = sizes - bad
    mean = total / finite
    spread = squares - total * mean
    std = np.sqrt(np.where(spread > 1e-14 * squares, spread, 0) / np.maximum(finite - 1, 1))
    low, high = np.where(low > high, marks[:, -2:].T, (low, high))
    figures = np.stack([mean, std, low, high, np.sqrt(squares), zeros, bad, sizes], 1)
    figures[finite == 0, :6] = np.nan
    return figures, marks[:, :-2]


def _sums_of(reading: Any) -> Any:
    size, sums, sample = reading
    if sums is not None:
        return sums
    bad, total, squares, low, high = array_sums(sample, extremes=False)
    times = size / len(sample)
    return bad * times, total * times, squares * times, low, high


def _shares(units: Mapping[_Row, tuple[Array, int]]) -> dict[_Row, NDArray[np.float16]]:
    if not units:
        return {}
    shares = np.concatenate([active / outputs for active, outputs in units.values()])
    # A unit that fired once in a huge batch must not round to dead.
    rounded = np.maximum(shares, _TINY, out=shares, where=shares > 0).astype(np.float16)
    bounds = pairwise(accumulate((len(active) for active, _ in units.values()), initial=0))
    return {key: rounded[start:end] for key, (start, end) in zip(units, bounds, strict=True)}


def _without_gradients(record: StepRecord) -> StepRecord:
    """Overflowing gradients are how a scaler finds its scale. The forward pass still counts."""
    kept = [at for at, key in enumerate(record.keys) if key[2] in ("activation", "weight")]
    keys = tuple(record.keys[at] for at in kept)
    return replace(
        record, keys=keys, figures=record.figures[kept], quantiles=record.quantiles[kept]
    )
