"""Collects the readings of one step, and reduces them together to the step's record."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from workbench.execution.observers import Site
from workbench.execution.statistics import figures_from_sums
from workbench.execution.sums import Array
from workbench.monitoring.readings import SAMPLE_SIZE, Reading, Values, pool
from workbench.monitoring.record import LEVELS, WHATS, Key, StepRecord, as_activity

_NO_SUMS = (0, 0, 0, math.inf, -math.inf)
_EMPTY = Reading(0, _NO_SUMS, np.full(1, np.nan, np.float32))
_LEVELS_AND_ENDS = np.append(LEVELS, (0, 1))


@dataclass
class StepReadings:
    """The readings of a step that is under way."""

    # None for a parameter that has no values.
    readings: dict[Key, Reading | None] = field(default_factory=dict)
    # For each unit, how many of its outputs were active; and how many outputs each unit had.
    units: dict[Site, tuple[Values, int]] = field(default_factory=dict)
    # A GradScaler's factor. It is in the rows' gradients, and in those of the `scaled` weights.
    scale: Tensor | None = None
    scaled: set[str] = field(default_factory=set)
    # Not zero if the scaler skipped the step. With None, the weights' gradients decide that.
    skipped: Tensor | bool | None = False

    def add(self, key: Key, reading: Reading) -> None:
        """Pool it with an earlier one, so that accumulated batches count as one."""
        earlier = self.readings.get(key)
        self.readings[key] = pool([earlier, reading]) if earlier else reading

    def add_parameters(self, others: Sequence["StepReadings"], paths: Iterable[str]) -> None:
        """Add what other optimisers updated before, and put all in the order of these paths."""
        for other in others:
            self.readings = other.readings | self.readings
            self.scaled |= other.scaled
            self.skipped = self.skipped if other.skipped is False else other.skipped
        ranks = {path: rank for rank, path in enumerate(paths)}

        def rank(key: Key) -> tuple[int, int]:
            return (0, 0) if key[2] in WHATS[:2] else (1 + (key[2] == "update"), ranks[key[0]])

        self.readings = {key: self.readings[key] for key in sorted(self.readings, key=rank)}

    def add_units(self, key: Site, active: Any, outputs: int) -> None:
        earlier = self.units.get(key)
        if earlier and earlier[0].shape == active.shape:
            # The counts' dtype is only wide enough for one batch.
            active, outputs = 1.0 * earlier[0] + active, earlier[1] + outputs
        self.units[key] = active, outputs


def tensors_of(collected: StepReadings) -> list[Tensor]:
    """The tensors that must be copied to the host before `to_record` can run."""
    readings = filter(None, collected.readings.values())
    values = [part for each in readings if type(each.sample) is not np.ndarray for part in each]
    values += [*[active for active, _ in collected.units.values()], collected.scale]
    return [value for value in (*values, collected.skipped) if isinstance(value, Tensor)]


def to_record(step: int, collected: StepReadings, arrived: Mapping[Tensor, Array]) -> StepRecord:
    """The step's record. `arrived` has the host's copies of `tensors_of(collected)`."""

    def on_host(value: Any) -> Any:
        return arrived[value] if isinstance(value, Tensor) else value

    keys, readings = tuple(collected.readings), [r or _EMPTY for r in collected.readings.values()]
    if arrived:
        readings = [Reading(*map(on_host, reading)) for reading in readings]
    with np.errstate(all="ignore"):
        figures, quantiles = _reduce(readings)
        if collected.scale is not None:
            rows = [
                what == "gradient" or (what == "weight_gradient" and path in collected.scaled)
                for path, _, what in keys
            ]
            figures[rows, :5] /= on_host(collected.scale).item()
            quantiles[rows] /= on_host(collected.scale).item()
    units = _unit_activity(
        {key: (on_host(active), count) for key, (active, count) in collected.units.items()}
    )
    record = StepRecord(step, keys, figures, quantiles, units)
    if collected.skipped is None:
        counts = zip(keys, record.figure("nonfinite"), strict=True)
        is_skipped = any(count for key, count in counts if key[2] == "weight_gradient")
    else:
        is_skipped = bool(on_host(collected.skipped))
    # Overflowing gradients are how a scaler finds its scale. The forward pass still counts.
    return record.only(lambda key: key[2] in ("activation", "weight")) if is_skipped else record


def _reduce(readings: Sequence[Any]) -> tuple[NDArray[np.float64], NDArray[np.float32]]:
    """The readings' FIGURES and quantiles. Samples of one length go through NumPy as one block."""
    estimated: dict[int, list[int]] = defaultdict(list)
    sampled: dict[int, list[int]] = defaultdict(list)
    counts, known, samples = zip(*readings, strict=True)
    for at, length in enumerate(lengths := list(map(len, samples))):
        sampled[length if length < SAMPLE_SIZE else SAMPLE_SIZE].append(at)
        if known[at] is None:
            estimated[length].append(at)
    sizes = np.array(counts, float)
    sums = np.fromiter(chain.from_iterable([_NO_SUMS if s is None else s for s in known]), float)
    sums = sums.reshape(len(known), -1)
    for length, places in estimated.items():
        block = np.concatenate([samples[at] for at in places], dtype=float).reshape(-1, length)
        sums[places, :3] = _estimated_sums(block, sizes[places] / length)
    zeros = np.empty(len(readings))
    at_levels = np.empty((len(readings), len(_LEVELS_AND_ENDS)), np.float32)
    for length, places in sampled.items():
        parts = [samples[at] if lengths[at] == length else samples[at][:length] for at in places]
        block = np.concatenate(parts, dtype=np.float32).reshape(-1, length)
        zeros[places] = np.add.reduce((block == 0).view(np.int8), 1, np.int16) / length
        at_levels[places] = _quantiles(block)
    # Where the sums come from the sample, so do the extremes.
    np.fmin(sums[:, 3], at_levels[:, -2], out=sums[:, 3])
    np.fmax(sums[:, 4], at_levels[:, -1], out=sums[:, 4])
    return figures_from_sums(sums, sizes, zeros), at_levels[:, :-2]


def _estimated_sums(block: Array, factors: Array) -> Array:
    """The first three sums, where each value in a row of the block stands for `factors` values."""
    nonfinite, total = np.zeros(len(block)), np.add.reduce(block, 1)
    if not math.isfinite(np.add.reduce(total)):
        is_bad = ~np.isfinite(block)
        block[is_bad], nonfinite = 0, np.rint(factors * is_bad.sum(1))
        total = block.sum(1)
    squares = np.einsum("ij,ij->i", block, block)
    return np.array([nonfinite, factors * total, factors * squares]).T


def _quantiles(block: Array) -> Array:
    """The quantiles of each row's finite values, then their extremes. It sorts the block."""
    block.sort()
    at_levels = block.take(_ranks(block.shape[1]), 1)
    is_finite = np.isfinite(at_levels[:, -2:])
    for at in () if is_finite.all() else np.flatnonzero(~is_finite.all(1)):
        finite = block[at, np.isfinite(block[at])]
        at_levels[at] = finite[_ranks(len(finite))] if len(finite) else np.nan
    return at_levels


@lru_cache(SAMPLE_SIZE)
def _ranks(count: int) -> NDArray[np.int64]:
    return np.array(np.rint(_LEVELS_AND_ENDS * (count - 1)), np.int64)


def _unit_activity(units: Mapping[Site, tuple[Array, int]]) -> dict[Site, NDArray[np.float16]]:
    if not units:
        return {}
    counts, outputs = zip(*units.values(), strict=True)
    widths = list(map(len, counts))
    shares = np.concatenate(counts, dtype=np.float32) / np.array(outputs, np.float32).repeat(widths)
    rounded = as_activity(shares)
    bounds = pairwise(accumulate(widths, initial=0))
    return {key: rounded[start:end] for key, (start, end) in zip(units, bounds, strict=True)}
