"""Combines the records that several processes made of the same step into one."""

import io
import json
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from workbench.execution.observers import Site
from workbench.execution.statistics import FIGURES, Table, pool_figures
from workbench.monitoring.record import LEVELS, StepRecord, as_activity

# The share of a tensor's values that each of its quantiles stands for.
_SHARES = np.diff([0, *(LEVELS[1:] + LEVELS[:-1]) / 2, 1])


@np.errstate(all="ignore")
def pooled(parts: Sequence[StepRecord]) -> StepRecord:
    """The record of one process that had seen all their samples, with the mean of their losses."""
    keys = tuple(dict.fromkeys(key for part in parts for key in part.keys))
    places = {key: at for at, key in enumerate(keys)}
    figures = np.zeros((len(parts), len(keys), len(FIGURES)))
    quantiles = np.full((len(parts), len(keys), len(LEVELS)), np.nan, np.float32)
    for number, part in enumerate(parts):
        rows = [places[key] for key in part.keys]
        figures[number, rows], quantiles[number, rows] = part.figures, part.quantiles
    finite = figures[..., -1] - figures[..., -2]
    whole, pooled_quantiles = pool_figures(figures), _quantiles(quantiles, finite)

    gradients = [what == "gradient" for _, _, what in keys]
    whole[gradients, :5] /= len(parts)
    pooled_quantiles[gradients] /= len(parts)

    units: dict[Site, list[tuple[Table, float]]] = defaultdict(list)
    for part, counts in zip(parts, figures[..., -1], strict=True):
        for row, shares in part.units.items():
            units[row].append((shares, counts[places[row.path, row.call, "activation"]]))
    activity = {row: _activity(found) for row, found in units.items()}
    return StepRecord(parts[0].step, keys, whole, pooled_quantiles, activity)


def _quantiles(quantiles: Table, finite: Table) -> Table:
    pooled_quantiles: Table = np.fmax.reduce(quantiles)  # Right wherever only one part has values.
    for at in np.flatnonzero(np.count_nonzero(finite, 0) > 1):
        values, weights = quantiles[:, at].ravel(), np.outer(finite[:, at], _SHARES).ravel()
        order = values.argsort()[: np.count_nonzero(~np.isnan(values))]
        if len(order):
            below = (weights[order].cumsum() - weights[order] / 2) / weights[order].sum()
            pooled_quantiles[at] = np.interp(LEVELS, below, values[order])
    return pooled_quantiles


def _activity(found: Sequence[tuple[Table, float]]) -> NDArray[np.float16]:
    shares, counts = zip(*(f for f in found if len(f[0]) == len(found[0][0])), strict=True)
    mean = np.average(np.array(shares, float), 0, counts)
    return as_activity(mean)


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
