"""Plans a narrowing of many widths that brings a model down to a budget."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from workbench.editing.pruning.allocation import TOLERANCE, allocate, most_steps
from workbench.editing.pruning.costs import CostModel, Floats, Measure, Steps
from workbench.editing.pruning.groups import Group, Trial, find_groups, sizes_after, working_groups
from workbench.editing.pruning.outputs import DrawBatches
from workbench.editing.pruning.repair import BY_WEIGHTS, Ranking, has_readers, rank
from workbench.editing.report import few
from workbench.editing.widths.dependencies import DependencyGraph, Sizes
from workbench.editing.widths.trial import WidthEdit
from workbench.errors import ErrorCode, TableError, describe_row

MEASURES: dict[Measure, str] = {"parameters": "parameters", "flops": "FLOPs"}
# A hidden size is narrowed only if the other widths would have to lose more than this share.
_DEEPEST_CUT = 0.9


@dataclass(frozen=True)
class Preview:
    """What pruning to a budget would do.

    Attributes:
        groups: By the row that writes them, the kind of units and their number before and after.
        totals: The parameters and the FLOPs, before and after.
        notes: What else there is to know, such as why the budget is missed.
        widths: The new numbers of units of the groups that are cut, which give this cut again.
    """

    groups: pd.DataFrame
    totals: pd.DataFrame
    notes: tuple[str, ...]
    widths: dict[str, int]
    sizes: Sizes
    ranking: Ranking


class Pruner:
    """Plans for one state of a model. It calibrates once, however many budgets are tried."""

    def __init__(
        self,
        model: nn.Module,
        graph: DependencyGraph,
        example: Any,
        paths: Sequence[str],
        draw: DrawBatches | None,
    ) -> None:
        self.graph, groups = graph, find_groups(graph, paths)
        named = _names_of(groups)
        inner = {group: name for group, name in named.items() if not group.is_hidden_size}
        self._inner_names = set(inner.values())
        self._inner = _Widths(model, graph, example, inner, draw)
        self._all = self._inner if inner == named else _Widths(model, graph, example, named, draw)

    def preview(
        self, keep: float, measure: Measure, widths: Mapping[str, int] | None = None
    ) -> Preview:
        """With `widths`, as an earlier preview gave them, the budget decides nothing."""
        inner = self._inner
        if widths is not None:
            chosen = inner if widths.keys() <= self._inner_names else self._all
            return chosen.preview(keep, measure, widths)
        cost, deepest = inner.costs[measure], (inner.most_steps * _DEEPEST_CUT).astype(np.intp)
        if not cost.total:
            raise TableError(f"The model has no {MEASURES[measure]} to count.")
        return (inner if cost(deepest) <= keep * cost.total else self._all).preview(keep, measure)


def _names_of(groups: Sequence[Group]) -> dict[Group, str]:
    """A group is named by its path. Where a row writes several, the later ones are numbered."""
    counts, names = Counter[str](), {}
    for group in groups:
        counts[group.path] += 1
        names[group] = group.path + f"#{counts[group.path]}" * (counts[group.path] > 1)
    return names


class _Widths:
    """Some groups, with their costs and their errors. It works each out when first needed."""

    def __init__(
        self,
        model: nn.Module,
        graph: DependencyGraph,
        example: Any,
        names: Mapping[Group, str],
        draw: DrawBatches | None,
    ) -> None:
        self._model, self._graph, self._example = model, graph, example
        self._names, self._draw = names, draw

    @cached_property
    def _trial(self) -> Trial:
        return working_groups(self._graph, self._example, list(self._names))

    @property
    def _groups(self) -> list[Group]:
        return self._trial.working

    @property
    def _edit(self) -> WidthEdit:
        assert self._trial.edit
        return self._trial.edit

    @cached_property
    def costs(self) -> dict[Measure, CostModel]:
        return {measure: CostModel(self._graph, self._groups, measure) for measure in MEASURES}

    @cached_property
    def most_steps(self) -> Steps:
        return np.array([most_steps(self._graph, group) for group in self._groups], np.intp)

    @cached_property
    def _ranking(self) -> Ranking:
        if self._draw is None:
            return Ranking(note=f"{BY_WEIGHTS}, as the bench has no data.")
        if not has_readers(self._edit):
            return Ranking(note=f"{BY_WEIGHTS}, as no linear layer or convolution reads them.")
        return rank(self._model, self._edit, self._draw)

    def preview(
        self, keep: float, measure: Measure, given: Mapping[str, int] | None = None
    ) -> Preview:
        cost, steps, ranking = self.costs[measure], self.most_steps * 0, Ranking()
        budget = keep * cost.total
        if given is not None:
            steps = self._steps_to(given)
            ranking = self._ranking if steps.any() else ranking
        elif cost(self.most_steps) > budget * (1 + TOLERANCE):
            raise self._out_of_reach(keep, measure)
        elif keep < 1 and self._groups:
            ranking = self._ranking
            steps = allocate(self._graph, self._groups, self._errors(cost), cost, budget)
        counts = dict(zip(self._groups, steps.tolist(), strict=True))
        sizes = sizes_after(self._graph, counts)
        rows = [(group.path, group.unit, *self._widths(group, sizes)) for group in self._groups]
        groups = pd.DataFrame(rows, columns=["path", "unit", "before", "after"]).set_index("path")
        totals = {m: (round(c.total), round(float(c(steps)))) for m, c in self.costs.items()}
        frame = pd.DataFrame.from_dict(totals, "index", columns=["before", "after"])
        notes = [ranking.note] if ranking.note else []
        if abs(cost(steps) - budget) > TOLERANCE * budget:
            notes.append(
                f"No widths come closer to {keep:.1%}, as only whole units can be dropped."
                if given is None
                else f"The given widths do not come to {keep:.1%}. Leave them out to choose anew."
            )
        widths = {self._names[g]: self._width_after(g, n) for g, n in counts.items() if n}
        return Preview(groups, frame, tuple(notes), widths, sizes, ranking)

    def _width_after(self, group: Group, steps: int) -> int:
        return self._widths(group, sizes_after(self._graph, {group: steps}))[1]

    def _steps_to(self, widths: Mapping[str, int]) -> Steps:
        places = {self._names[group]: at for at, group in enumerate(self._groups)}
        steps = self.most_steps * 0
        for name, width in widths.items():
            if name not in places:
                known = few(list(map(repr, places))) or "none"
                raise TableError(f"widths names {name!r}, but those that can be cut are {known}.")
            group, most = self._groups[places[name]], int(self.most_steps[places[name]])
            old, least = self._width_after(group, 0), self._width_after(group, most)
            possible = range(old, least - 1, (least - old) // most)
            if not isinstance(width, Integral) or width not in possible:
                raise TableError(
                    f"The width of {name!r} can go from {old} down to {least} in steps of "
                    f"{-possible.step}, and not to {width!r}."
                )
            steps[places[name]] = possible.index(width)
        return steps

    def _widths(self, group: Group, sizes: Sizes) -> tuple[int, int]:
        graph = self._graph
        for attention in graph.attentions:
            if group.axis in attention.heads:
                return attention.counts(graph, {})[0], attention.counts(graph, sizes)[0]
        return graph.sizes[group.axis], sizes.get(group.axis, graph.sizes[group.axis])

    def _errors(self, cost: CostModel) -> list[Floats]:
        """For each group, the error after none, one, two and more steps."""
        prices = (cost.total - cost(np.diag(self.most_steps))).clip(1)
        guessed = [self._guessed(g) * price for g, price in zip(self._groups, prices, strict=True)]
        measured = [self._measured(group) for group in self._groups]
        # A group that the data says nothing about is taken to be as sensitive as a typical one.
        pairs = list(zip(measured, guessed, strict=True))
        ratios = [np.median(m[1:] / g[1:].clip(1e-30)) for m, g in pairs if m is not None]
        scale = np.median(ratios) if ratios else 1
        return [g * scale if m is None else m for m, g in pairs]

    def _measured(self, group: Group) -> Floats | None:
        if (errors := self._ranking.errors.get(group.axis)) is None or np.isnan(errors).any():
            return None
        return self._by_step(group, np.sort(errors[self._first_units(group)]))

    def _guessed(self, group: Group) -> Floats:
        """From the weights alone: dead units are free, and the others go about evenly."""
        transfer = self._edit.transfer
        scores = transfer.scores[transfer.units.groups[transfer.units.of(group.axis)]]
        sizes = np.exp((np.sort(scores[self._first_units(group)]) - scores.max()) / 2)
        left = sizes[::-1].cumsum()[::-1]
        return self._by_step(group, sizes * left[0] / left**2)

    def _first_units(self, group: Group) -> Steps:
        """Along the group's axis, one of each set of units that can only be dropped together."""
        units = self._edit.transfer.units
        first: Steps = np.unique(units.groups[units.of(group.axis)], return_index=True)[1]
        return first

    def _by_step(self, group: Group, added: Floats) -> Floats:
        share = group.step[group.axis] / self._graph.sizes[group.axis]
        dropped = np.arange(most_steps(self._graph, group) + 1) * share * len(added)
        errors: Floats = np.interp(dropped, np.arange(len(added) + 1), np.append(0, added.cumsum()))
        return errors

    def _out_of_reach(self, keep: float, measure: Measure) -> TableError:
        cost, what = self.costs[measure], MEASURES[measure]
        least = float(cost(self.most_steps)) / cost.total
        sentences = [f"The {what} cannot be pruned to {keep:.1%}.", *self._obstacles(cost, least)]
        return TableError(" ".join(sentences), code=ErrorCode.OUT_OF_REACH, least=least)

    def _obstacles(self, cost: CostModel, least: float) -> Iterator[str]:
        if self._groups:
            rows = cost.largest_rows(self.most_steps)[:3]
            shares = [f"{path or 'the root'} ({own / cost.total:.1%})" for path, own in rows]
            yield f"With every width that may change at its smallest, {least:.1%} would be left."
            yield f"The largest parts of that are in {few(shares)}."
        else:
            yield "No width that those rows write can be narrowed, as inputs and outputs must stay."
        for group, cause in list(self._trial.refused.items())[:1]:
            yield f"The width of {describe_row(group.path)} is fixed: {cause}."
