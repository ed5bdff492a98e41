"""A run's statistics as arrays for charts, with a column for each record."""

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
    """The keys of all records, in the latest record's order.

    A key that only earlier records have comes after the key that it followed there.
    """
    layouts = list(dict.fromkeys(keys for keys, _ in _groups_by_layout(records)))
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
    """The keys of one `what` for first calls, and a row of values for each, with NaN for gaps."""
    keys = [key for key in keys_in(records) if key[1:] == (0, what)]
    rows = {key: row for row, key in enumerate(keys)}
    table = np.full((len(keys), len(records)), np.nan)
    for layout, places in _groups_by_layout(records):
        found = np.array([at for at, key in enumerate(layout) if key in rows], int)
        values = np.array([figure(records[place])[found] for place in places])
        table[np.ix_([rows[layout[at]] for at in found], places)] = values.T
    return keys, table


def quantiles_of(records: Records, key: Key) -> tuple[list[StepRecord], Array]:
    """The records that have the key, and a row of its quantiles for each."""
    with_key, rows = [], []
    for layout, places in _groups_by_layout(records):
        if key in layout:
            at = layout.index(key)
            with_key += [records[place] for place in places]
            rows += [records[place].quantiles[at] for place in places]
    return with_key, np.array(rows, float)


def update_ratios(records: Records) -> dict[str, Array]:
    """Each update's norm over its weight's, for the largest parameter of each layer.

    The others are left out, since a bias starts at or near zero.
    """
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
    """For each call of an activation row, the share of units that were inactive in each record."""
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


def _groups_by_layout(records: Records) -> Iterator[tuple[tuple[Key, ...], list[int]]]:
    """Runs of consecutive records with the same keys, which share one tuple of them."""
    for _, group in groupby(range(len(records)), lambda at: id(records[at].keys)):
        places = list(group)
        yield records[places[0]].keys, places
