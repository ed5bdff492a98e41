"""Ranks units by the error that is left when they are dropped and their readers are refitted.

This is Optimal Brain Surgeon for whole units. Each removal is accounted for before the next, so
of two units that say the same, only one looks dispensable.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.editing.pruning.calibration import ReaderStatistics
from workbench.editing.pruning.layers import Reader
from workbench.editing.pruning.regression import damping_scale
from workbench.editing.widths.axes import Axis
from workbench.editing.widths.units import Scores, UnitGroups
from workbench.model import interrupts, progress

# Each round drops up to this share of the groups, and looks only at twice as many.
_ROUND = 1 / 4


class _Reading(NamedTuple):
    """One reader's columns for some groups of units, with equally many for each group."""

    # The inverse covariance, with the axes group, column, group, column.
    inverse: Tensor
    # What each column does to the model's outputs, with the axes group, column, sketch.
    effects: Tensor

    def errors(self) -> Tensor:
        """The squared error of dropping each group alone."""
        blocks = self.inverse.diagonal(dim1=0, dim2=2).movedim(-1, 0)
        if blocks.shape[-1] == 1:
            return self.effects.square().sum((1, 2)) / blocks[:, 0, 0]
        solved: Tensor = torch.linalg.solve(blocks, self.effects)
        return (solved * self.effects).sum((1, 2))

    def only(self, groups: Tensor) -> "_Reading":
        return _Reading(self.inverse[groups][:, :, groups], self.effects[groups])

    def without(self, dropped: Tensor, kept: Tensor) -> "_Reading":
        """The kept groups, once they have taken over what they can of the dropped ones."""
        rows, rest = self.inverse[dropped].flatten(0, 1), self.only(kept)
        between = rows[:, kept].flatten(1)
        shares = torch.linalg.solve(rows[:, dropped].flatten(1), between).T
        inverse = rest.inverse.reshape(len(shares), -1).addmm_(shares, between, alpha=-1)
        effects = rest.effects.flatten(0, 1) - shares @ self.effects[dropped].flatten(0, 1)
        return _Reading(inverse.view(rest.inverse.shape), effects.view(rest.effects.shape))


def rank_units(
    units: UnitGroups, statistics: Mapping[Reader, ReaderStatistics]
) -> dict[Axis, Scores]:
    """By axis, the error that each unit's group adds when it is its turn to be dropped.

    The errors rise in the order of dropping. They are NaN for units without a measured reader.
    """
    errors, families = np.full(len(units.groups), np.nan), units.families()
    with progress.task("Ranking units", len(families), unit="width") as advance:
        for family in families:
            if readings := list(_readings(units, family, statistics)):
                order, added = zip(*_eliminate(readings, len(family), math.inf), strict=True)
                errors[family[list(order)]] = np.sort(np.nan_to_num(added).clip(0))
            advance()
    return {axis: errors[units.groups[units.of(axis)]] for axis in units.axes}


def _readings(
    units: UnitGroups, family: np.ndarray, statistics: Mapping[Reader, ReaderStatistics]
) -> Iterator[_Reading]:
    for reader, found in statistics.items():
        groups = units.groups[units.of(reader.axis)].repeat(reader.columns_per_unit)
        if len(own := np.flatnonzero(np.isin(groups, family))):
            columns = torch.from_numpy(own[np.argsort(groups[own], kind="stable")])
            interrupts.raise_pending()
            inverse = _inverse_covariance(reader, found)[columns][:, columns]
            effects = (found.sketch @ reader.matrix(reader.weight)).T.cpu().double()[columns]
            shape = len(family), len(own) // len(family)
            yield _Reading(inverse.reshape(*shape, *shape), effects.reshape(*shape, -1))


def _inverse_covariance(reader: Reader, found: ReaderStatistics) -> Tensor:
    covariance = found.moments.covariance()
    scale = damping_scale(covariance.diagonal())
    if reader.is_free:
        # With few rows, units seem to predict each other by chance.
        damping = min(0.1 * (reader.columns / found.moments.effective_rows) ** 2, 1) + 1e-6
        for factor in (1, 100):
            root, failed = torch.linalg.cholesky_ex(covariance + (damping * factor * scale).diag())
            interrupts.raise_pending()
            if not failed:
                return torch.cholesky_inverse(root)
    return scale.reciprocal().diag()


def _eliminate(readings: list[_Reading], count: int, limit: float) -> list[tuple[int, float]]:
    """Up to `count` groups in the order to drop them, each with the error that it adds.

    It ends early once half are found and the error exceeds `limit`.
    """
    left = torch.arange(len(readings[0].effects), device="cpu")
    found: list[tuple[int, float]] = []
    while True:
        errors, order = torch.stack([each.errors() for each in readings]).sum(0).sort(stable=True)
        if 2 * len(found) >= count and errors[0] > limit:
            return found
        if (size := min(int(len(left) * _ROUND), count - len(found))) < 2:
            chosen = [(0, float(errors[0]))]
        else:
            # Updating only the likely ones is exact for them, and far cheaper.
            likely = [each.only(order[: 2 * size]) for each in readings]
            chosen = _eliminate(likely, size, 2 * float(errors[2 * size]))
        interrupts.raise_pending()
        dropped = order[[at for at, _ in chosen]]
        found += zip(left[dropped].tolist(), (error for _, error in chosen), strict=True)
        if len(found) == count:
            return found
        kept = torch.ones_like(left, dtype=torch.bool).index_fill(0, dropped, False).nonzero()[:, 0]
        readings, left = [each.without(dropped, kept) for each in readings], left[kept]
