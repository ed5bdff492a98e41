"""A history's figures as arrays, with a column for each record."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from workbench.monitoring.record import Key, StepRecord
from workbench.monitoring.units import can_die
from workbench.rows.row import parent_path

Array = NDArray[np.float64]
Records = Sequence[StepRecord]


def steps_of(records: Records) -> Array:
    return np.array([record.step for record in records], float)


def keys_in(records: Records) -> list[Key]:
    """The latest record's, with each that only earlier ones have after the key that it followed."""
    layouts = list(dict.fromkeys(keys for keys, _ in _stretches(records)))
    places: dict[Key, tuple[int, ...]] = {}
    for age, keys in enumerate(reversed(layouts)):
        anchor: tuple[int, ...] = ()
        for at, key in enumerate(keys):
            if key in places:
                anchor = places[key]
            else:
                places[key] = (*anchor, -age, at)
    return sorted(places, key=places.__getitem__)


def by_step(
    records: Records, what: str, figure: Callable[[StepRecord], Array]
) -> tuple[list[Key], Array]:
    """The first calls' keys with that `what`, and a row for each: NaN where a record lacks it."""
    keys = [key for key in keys_in(records) if key[1:] == (0, what)]
    rows = {key: row for row, key in enumerate(keys)}
    table = np.full((len(keys), len(records)), np.nan)
    for layout, places in _stretches(records):
        found = np.array([at for at, key in enumerate(layout) if key in rows], int)
        values = np.array([figure(records[place])[found] for place in places])
        table[np.ix_([rows[layout[at]] for at in found], places)] = values.T
    return keys, table


def quantiles_of(records: Records, key: Key) -> tuple[list[StepRecord], Array]:
    """The records that have the key, and a row of its quantiles for each."""
    having, rows = [], []
    for layout, places in _stretches(records):
        if key in layout:
            at = layout.index(key)
            having += [records[place] for place in places]
            rows += [records[place].quantiles[at] for place in places]
    return having, np.array(rows, float)


def update_ratios(records: Records) -> dict[str, Array]:
    """By parameter. A layer's largest stands for it, since a bias starts at or near zero."""
    keys, updates = by_step(records, "update", lambda record: record.figure("norm"))
    counts = by_step(records, "update", lambda record: record.figure("count"))[1]
    weights = dict(zip(*by_step(records, "weight", lambda r: r.figure("norm")), strict=True))
    sizes = np.fmax.reduce(counts, 1, initial=0)
    # Of equals, the first: a norm's weight and not its bias.
    largest = {parent_path(keys[at][0]): at for at in np.argsort(-sizes, kind="stable")[::-1]}
    ratios = {}
    for at in sorted(largest.values()):
        with np.errstate(all="ignore"):
            ratio = updates[at] / weights[keys[at][0], 0, "weight"]
        ratios[keys[at][0]] = np.where(np.isfinite(ratio) & (ratio > 0), ratio, np.nan)
    return ratios


def dead_shares(records: Records, modules: Mapping[str, str]) -> dict[str, Array]:
    """By activation row, and call after the first: the share of units that were never active."""
    shares: dict[str, Array] = {}
    for at, record in enumerate(records):
        for (path, call), share in record.dead.items():
            if not can_die(modules.get(path, "")):
                continue
            name = f"{path} (call {call})" if call else path
            if name not in shares:
                shares[name] = np.full(len(records), np.nan)
            shares[name][at] = share
    return shares


def _stretches(records: Records) -> Iterator[tuple[tuple[Key, ...], list[int]]]:
    """Neighbours with the same keys share one tuple of them."""
    for _, group in groupby(range(len(records)), lambda at: id(records[at].keys)):
        places = list(group)
        yield records[places[0]].keys, places
