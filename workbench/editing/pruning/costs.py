"""Predicts a model's parameters and FLOPs for any narrowing of its groups, without a pass."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import nn

from workbench.editing.pruning.groups import Group
from workbench.editing.widths.axes import Axes
from workbench.editing.widths.dependencies import DependencyGraph
from workbench.execution.ops import Op

Measure = Literal["parameters", "flops"]
# For each group, how many steps it is narrowed by. It may have a leading axis of alternatives.
Steps = NDArray[np.intp]
Floats = NDArray[np.float64]


class Term(NamedTuple):
    """A row's cost that is proportional to the size of each of some axes."""

    path: str
    cost: float
    axes: Axes


class CostModel:
    """Calling it with the groups' steps gives the model's cost."""

    def __init__(self, graph: DependencyGraph, groups: Sequence[Group], measure: Measure) -> None:
        places = {axis: None for group in groups for axis in group.step}
        numbers = {axis: at for at, axis in enumerate(places)}
        # The share of each axis that one step takes. The last column stands for all other axes.
        self._shares = np.zeros((len(groups), len(numbers) + 1))
        for row, group in zip(self._shares, groups, strict=True):
            for axis, lost in group.step.items():
                row[numbers[axis]] = lost / graph.sizes[axis]
        self._terms = list(
            _parameter_terms(graph) if measure == "parameters" else _flop_terms(graph, numbers)
        )
        self._factors = [
            [numbers[root] for root in map(graph.root, term.axes) if root in numbers]
            for term in self._terms
        ]
        self._places = np.full((len(self._terms), max(map(len, self._factors), default=0)), -1)
        for row, factors in zip(self._places, self._factors, strict=True):
            row[: len(factors)] = factors
        self._costs = np.array([term.cost for term in self._terms], float)
        self.total = float(self._costs.sum())
        # Each pair of a group and a term that it changes.
        self._pairs = (self._shares != 0)[:, self._places].any(-1).nonzero()

    def __call__(self, steps: Steps) -> Floats:
        totals: Floats = self._by_term(steps).sum(-1)
        return totals

    def savings(self, steps: Steps, further: Steps) -> Floats:
        """For each group, how much the cost falls if it alone goes on to its `further` steps."""
        (groups, terms), left = self._pairs, 1 - steps @ self._shares
        places = self._places[terms]
        lost = (further - steps)[groups, None] * self._shares[groups[:, None], places]
        saved = (left[places].prod(-1) - (left[places] - lost).prod(-1)) * self._costs[terms]
        return np.bincount(groups, saved, len(steps)).astype(float)

    def largest_rows(self, steps: Steps) -> list[tuple[str, float]]:
        """The rows' own costs after these steps, the largest first."""
        costs: Counter[str] = Counter()
        for term, cost in zip(self._terms, self._by_term(steps), strict=True):
            costs[term.path] += cost
        return [(path, float(cost)) for path, cost in costs.most_common()]

    def _by_term(self, steps: Steps) -> Floats:
        costs: Floats = (1 - steps @ self._shares)[..., self._places].prod(-1) * self._costs
        return costs


def _parameter_terms(graph: DependencyGraph) -> Iterator[Term]:
    for holder, *_ in graph.holders.values():
        if graph.is_weight(tensor := holder.store[holder.name]):
            size = 0 if nn.parameter.is_lazy(tensor) else tensor.numel()
            yield Term(holder.path, size, graph.axes_of(tensor))


def _flop_terms(graph: DependencyGraph, changing: Iterable[int]) -> Iterator[Term]:
    roots = set(changing)
    for op in graph.traces[0].ops:
        if op.flops and op.outputs:
            yield from _op_terms(graph, op, roots)


def _op_terms(graph: DependencyGraph, op: Op, changing: set[int]) -> Iterator[Term]:
    """A layer's FLOPs follow its weights. Those of attention follow its queries or its output."""
    weights = [v for v in op.operands if v not in graph.activations and len(v.shape) > 1]
    if weights and op.name != "scaled_dot_product_attention":
        total = sum(math.prod(value.shape) for value in weights)
        for value in weights:
            yield Term(op.path, op.flops * math.prod(value.shape) / total, graph[value])
    else:
        values = (graph[value] for value in (*op.operands, *(op.outputs or ())))
        axes = max(values, key=lambda axes: len(changing.intersection(map(graph.root, axes))))
        yield Term(op.path, op.flops, axes)
