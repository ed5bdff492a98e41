"""Pairs two models' calls by their paths and, where those differ, by order, shape and values."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench.diagnostics.compare.calls import Call

# With more pairs of calls than this, only paths are matched.
MAX_PAIRS = 25_000_000
_SKIP_FIRST, _SKIP_SECOND, _PAIR = range(3)


class Match(NamedTuple):
    """The position of a call's counterpart."""

    other: int
    # Whether only the order and the shapes speak for it.
    is_guess: bool = False


def have_same_rows(first: Sequence[Call], second: Sequence[Call]) -> bool:
    return [(c.site, c.kind) for c in first] == [(c.site, c.kind) for c in second]


def match(first: Sequence[Call], second: Sequence[Call], tolerance: float) -> dict[int, Match]:
    """By the position of each of the first model's calls that has a counterpart."""
    if have_same_rows(first, second) or len(first) * len(second) > MAX_PAIRS:
        places = {call.site: at for at, call in enumerate(second)}
        return {at: Match(places[c.site]) for at, c in enumerate(first) if c.site in places}
    roots = {len(first) - 1: Match(len(second) - 1)}
    first, second = first[:-1], second[:-1]
    if not (first and second):
        return roots
    evidence = _Evidence(second, tolerance)
    pairs = _align(first, len(second), evidence)
    # A port may compute independent branches in another order.
    is_free = np.ones(len(second), bool)
    is_free[list(pairs.values())] = False
    for at in (at for at in range(len(first)) if at not in pairs):
        scores, is_sure = evidence.of(first[at])
        if (is_option := is_free & is_sure).any():
            pairs[at] = int(np.where(is_option, scores, -np.inf).argmax())
            is_free[pairs[at]] = False
    return {at: Match(to, not evidence.of(first[at])[1][to]) for at, to in pairs.items()} | roots


class _Evidence:
    """Scores a call against each of the other model's."""

    def __init__(self, calls: Sequence[Call], tolerance: float) -> None:
        self._tolerance, self._codes = tolerance, dict[str, int]()
        self._paths = np.array([self._code(call.site.path) for call in calls])
        self._names = np.array([self._code(_name(call)) for call in calls])
        self._kinds = np.array([self._code(call.kind) for call in calls])
        self._is_leaf = np.array([call.is_leaf for call in calls])
        self._sizes = np.array([call.size for call in calls])
        self._weights = np.array([call.weights for call in calls]).T
        self._samples = np.stack([call.sample for call in calls])

    def of(self, call: Call) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """The scores, with minus infinity for no match, and which of them are more than a guess."""
        same_path = self._paths == self._code(call.site.path)
        same_kind, same_size = self._kinds == self._code(call.kind), self._sizes == call.size
        same_level, both_leaves = self._is_leaf == call.is_leaf, self._is_leaf & call.is_leaf
        distances = np.full(len(same_size), np.inf)
        if (scale := np.linalg.norm(call.sample)) > 0:
            changes = self._samples[same_size] - call.sample
            distances[same_size] = np.linalg.norm(changes, axis=1) / scale
        same_values = distances <= self._tolerance
        (count, total, norm), (counts, totals, norms) = call.weights, self._weights
        same_count = (counts == count) & (count > 0)
        change = np.maximum(abs(totals - total), abs(norms - norm))
        same_weights = same_count & same_size & (change <= self._tolerance * norm)
        is_alike = same_size & (same_count | (both_leaves & ((counts > 0) == (count > 0))))
        # An insertion renumbers the rows after it, so a number in a path says little.
        is_numbered = any(name.isdigit() for name in call.site.path.split("."))
        scores = (
            4 * same_values
            + 3 * same_weights
            + (0.5 if is_numbered else 2) * same_path
            + same_kind
            + np.clip(1 - distances, 0, 1)
            + 0.5 * (1.0 * is_alike + same_count + same_level)
            + 0.2 * (self._names == self._code(_name(call)))
        )
        is_sure = same_values | (same_weights & both_leaves) | (same_path & same_kind)
        return np.where(same_path | same_values | is_alike, scores, -np.inf), is_sure

    def _code(self, text: str) -> int:
        return self._codes.setdefault(text, len(self._codes))


def _name(call: Call) -> str:
    return call.site.path.rpartition(".")[2]


def _align(calls: Sequence[Call], count: int, evidence: _Evidence) -> dict[int, int]:
    """The pairs with the highest total score that keep both orders (Needleman and Wunsch)."""
    totals, moves = np.zeros(count + 1), np.empty((len(calls), count), np.int8)
    for at, call in enumerate(calls):
        paired, unpaired = totals[:-1] + evidence.of(call)[0], totals[1:]
        best = np.maximum.accumulate(np.maximum(paired, unpaired))
        moves[at] = np.select(
            [best == unpaired, best == np.append(0, best[:-1])], [_SKIP_FIRST, _SKIP_SECOND], _PAIR
        )
        totals[1:] = best
    pairs, at, to = {}, len(calls) - 1, count - 1
    while at >= 0 and to >= 0:
        if (move := int(moves[at, to])) == _PAIR:
            pairs[at] = to
        at, to = at - (move != _SKIP_SECOND), to - (move != _SKIP_FIRST)
    return pairs
