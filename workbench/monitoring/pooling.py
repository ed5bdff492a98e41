"""One record from those that several processes made of the same step."""

import io
import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.execution.observers import Site
from workbench.monitoring.record import FIGURES, LEVELS, StepRecord

_Array = NDArray[Any]
# The share of a tensor's values that each of its quantiles stands for.
_SHARES = np.diff([0, *(LEVELS[1:] + LEVELS[:-1]) / 2, 1])
_TINY = np.finfo(np.float16).smallest_subnormal


@np.errstate(all="ignore")
def pooled(parts: Sequence[StepRecord]) -> StepRecord:
    """As if one process had seen all their values, and the mean of their losses."""
    keys = tuple(dict.fromkeys(key for part in parts for key in part.keys))
    places = {key: at for at, key in enumerate(keys)}
    figures = np.zeros((len(parts), len(keys), len(FIGURES)))
    quantiles = np.full((len(parts), len(keys), len(LEVELS)), np.nan, np.float32)
    for number, part in enumerate(parts):
        rows = [places[key] for key in part.keys]
        figures[number, rows], quantiles[number, rows] = part.figures, part.quantiles
    finite = figures[..., -1] - figures[..., -2]
    whole, marks = _figures(figures, finite), _quantiles(quantiles, finite)

    gradients = [what == "gradient" for _, _, what in keys]
    whole[gradients, :5] /= len(parts)
    marks[gradients] /= len(parts)

    units: dict[Site, list[tuple[_Array, float]]] = defaultdict(list)
    for part, counts in zip(parts, figures[..., -1], strict=True):
        for row, shares in part.units.items():
            units[row].append((shares, counts[places[row.path, row.call, "activation"]]))
    activity = {row: _activity(found) for row, found in units.items()}
    return StepRecord(parts[0].step, keys, whole, marks, activity)


def _figures(figures: _Array, finite: _Array) -> _Array:
    known = np.where(finite[..., None] > 0, figures, np.nan)
    means, stds, lows, highs, norms, zeros = np.moveaxis(known[..., :6], -1, 0)
    nonfinite, count, size = figures[..., -2].sum(0), figures[..., -1], finite.sum(0)
    mean = np.nansum(means * finite, 0) / size
    spread = np.nansum(stds**2 * (finite - 1) + finite * (means - mean) ** 2, 0)
    columns = [
        mean,
        np.sqrt(spread / np.maximum(size - 1, 1)),
        np.fmin.reduce(lows),
        np.fmax.reduce(highs),
        np.sqrt(np.nansum(norms**2, 0)),
        np.nansum(zeros * count, 0) / count.sum(0),
        nonfinite,
        count.sum(0),
    ]
    whole = np.stack(columns, 1)
    whole[size == 0, :6] = np.nan
    return whole


def _quantiles(quantiles: _Array, finite: _Array) -> _Array:
    marks: _Array = np.fmax.reduce(quantiles)  # Right wherever only one part has values.
    for at in np.flatnonzero(np.count_nonzero(finite, 0) > 1):
        values, weights = quantiles[:, at].ravel(), np.outer(finite[:, at], _SHARES).ravel()
        order = values.argsort()[: np.count_nonzero(~np.isnan(values))]
        if len(order):
            below = (weights[order].cumsum() - weights[order] / 2) / weights[order].sum()
            marks[at] = np.interp(LEVELS, below, values[order])
    return marks


def _activity(found: Sequence[tuple[_Array, float]]) -> NDArray[np.float16]:
    shares, counts = zip(*(f for f in found if len(f[0]) == len(found[0][0])), strict=True)
    mean = np.average(np.array(shares, float), 0, counts)
    # A unit that fired in only one process must not round to dead.
    return np.array(np.maximum(mean, _TINY * (mean > 0)), np.float16)


def to_bytes(record: StepRecord) -> bytes:
    about = record.step, record.keys, [(*row, len(u)) for row, u in record.units.items()]
    text = np.frombuffer(json.dumps(about).encode(), np.uint8)
    units = np.concatenate([np.empty(0, np.float16), *record.units.values()])
    np.savez(sink := io.BytesIO(), text, record.figures, record.quantiles, units)
    return sink.getvalue()


def from_bytes(message: bytes) -> StepRecord:
    text, figures, quantiles, shares = np.load(io.BytesIO(message)).values()
    step, keys, rows = json.loads(text.tobytes())
    parts = np.split(shares, np.cumsum([size for *_, size in rows], dtype=int))
    units = {Site(path, call): part for (path, call, _), part in zip(rows, parts, strict=False)}
    return StepRecord(step, tuple(map(tuple, keys)), figures, quantiles, units)
