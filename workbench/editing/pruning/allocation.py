"""Chooses how far to narrow each group, for the least error within a budget."""

from collections.abc import Sequence
from itertools import combinations_with_replacement, product

import numpy as np

from workbench.editing.pruning.costs import CostModel, Floats, Steps
from workbench.editing.pruning.groups import Group
from workbench.editing.widths.dependencies import DependencyGraph
from workbench.model import interrupts

# How far the result may be from the budget, as a share of the budget.
TOLERANCE = 0.03
# Widths are multiples of the first of these with which the budget can be met.
_MULTIPLES = (32, 8, 4, 2, 1)
# A result that misses the budget is adjusted in pairs of at most so many groups.
_MAX_ADJUSTED = 16


def most_steps(graph: DependencyGraph, group: Group) -> int:
    return min((graph.sizes[axis] - 1) // lost for axis, lost in group.step.items())


def allocate(
    graph: DependencyGraph,
    groups: Sequence[Group],
    errors: Sequence[Floats],
    cost: CostModel,
    budget: float,
) -> Steps:
    """The steps of each group. Its `errors` are those of none, one, two and more steps."""
    found = []
    for multiple in _MULTIPLES:
        levels = [_levels(graph, group, multiple) for group in groups]
        found.append(steps := _Search(levels, errors, cost, budget).run())
        if abs(cost(steps) - budget) <= TOLERANCE * budget:
            return steps
    return min(found, key=lambda steps: float(abs(cost(steps) - budget)))


def _levels(graph: DependencyGraph, group: Group, multiple: int) -> Steps:
    """The numbers of steps that leave a round width. Narrow layers get smaller multiples."""
    steps, width = np.arange(most_steps(graph, group) + 1), graph.sizes[group.rounded]
    multiple = 1 if group.unit == "heads" else min(multiple, 32 if width >= 1024 else 8)
    while multiple > width / 2:
        multiple //= 2
    is_round = (width - steps * group.step[group.rounded]) % multiple == 0
    return steps[is_round | (steps == 0)] if is_round[1:].any() else steps


class _Search:
    """A greedy search. A position says for each group which of its levels it is at."""

    def __init__(
        self, levels: Sequence[Steps], errors: Sequence[Floats], cost: CostModel, budget: float
    ) -> None:
        self._cost, self._budget = cost, budget
        self._last = np.array([len(each) - 1 for each in levels])
        self._groups = np.arange(len(levels))
        padded = [np.pad(each, (0, self._last.max() + 1 - len(each)), "edge") for each in levels]
        self._steps = np.stack(padded)
        self._errors = np.stack([each[steps] for each, steps in zip(errors, padded, strict=True)])

    def run(self) -> Steps:
        position, moved = np.zeros_like(self._groups), 0
        while (now := self._costs(position)) > self._budget:
            interrupts.raise_pending()
            further = np.minimum(position + 1, self._last)
            if not ((saved := self._savings(position)) > 0).any():
                break
            added = self._errors[self._groups, further] - self._errors[self._groups, position]
            movable = np.flatnonzero(saved > 0)
            moved = int(movable[(added[movable] / saved[movable]).argmin()])
            position[moved] += 1
        if abs(now - self._budget) > TOLERANCE * self._budget:
            position = self._adjusted(position, moved)
        steps: Steps = self._steps[self._groups, position]
        return steps

    def _savings(self, position: Steps) -> Floats:
        """For each group, what taking it to its next level saves."""
        further = np.minimum(position + 1, self._last)
        return self._cost.savings(*(self._steps[self._groups, at] for at in (position, further)))

    def _adjusted(self, position: Steps, moved: int) -> Steps:
        """The best position nearby that meets the budget, or else the one that comes closest."""
        finest = np.argsort(self._savings(position))[:_MAX_ADJUSTED]
        unit = np.eye(len(position), dtype=np.intp)
        pairs = combinations_with_replacement(dict.fromkeys([moved, *finest]), 2)
        shifts = list(product(range(-3, 4), repeat=2))
        moves = [a * unit[one] + b * unit[other] for one, other in pairs for a, b in shifts]
        options = np.unique((position + np.array(moves)).clip(0, self._last), axis=0)
        misses = abs(self._costs(options) / self._budget - 1).clip(TOLERANCE)
        best: Steps = options[np.lexsort((self._errors[self._groups, options].sum(-1), misses))[0]]
        return best

    def _costs(self, positions: Steps) -> Floats:
        return self._cost(self._steps[self._groups, positions])
