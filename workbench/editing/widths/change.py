"""Changes a width and all that is tied to it: solve, try, learn from the trial, and solve again."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from workbench.analysis.trace import Trace, retrace
from workbench.catalog.registry import kind_of
from workbench.editing.settings import Setting, temporarily
from workbench.editing.widths.axes import ONE, Axis, Pin
from workbench.editing.widths.by_name import descriptions, recorded_width
from workbench.editing.widths.dependencies import DependencyGraph, Sizes
from workbench.editing.widths.local_graph import nearby_ties
from workbench.editing.widths.options import Kinds, named_settings
from workbench.editing.widths.size_constraints import demands_of, ties_of
from workbench.editing.widths.solve import CONTRADICTION, Solver, WidthConflict
from workbench.editing.widths.trial import Trials, WidthEdit
from workbench.editing.widths.units import Units
from workbench.editing.widths.verify import first_gap
from workbench.rows.options import is_literal
from workbench.rows.row import is_within


def change_width(
    trace: Trace, example: Any, path: str, options: Mapping[str, Any], option: str
) -> WidthEdit | None:
    """Set one of a row's new `options` in the traced model. None, if it is no width.

    Raises Conflict, with the model as it was, if the tied sizes cannot follow.
    """
    given = {path: {option: options[option]}}
    seeds = partial(demands_of, path=path, options=options, option=option)
    if graph := nearby_ties(trace, path, seeds):
        with suppress(WidthConflict):  # The whole graph may know a way, and will know the reason.
            return _Follower(graph, example, given).follow(seeds(graph))
    graph = ties_of(trace, example)
    follower, module = _Follower(graph, example, given), graph.modules[path]
    if demands := seeds(graph):
        return follower.follow(demands)
    if kind_of(type(module)):
        return None
    plainly = {name: v for name, v in options.items() if is_literal(v) and name[0] != "@"}
    settings = [Setting(path, vars(module), *item) for item in plainly.items()]
    if edit := follower.follow_attributes(settings):
        return edit
    setting = Setting(path, vars(module), option, options[option])
    demands = recorded_width(graph, setting)
    return follower.follow(demands, [setting]) if demands else None


class _Follower:
    """`given` has the options or attributes that the user chose, by path."""

    def __init__(
        self, graph: DependencyGraph, example: Any, given: Mapping[str, Mapping[str, Any]]
    ) -> None:
        self._graph, self._example = graph, example
        self._kinds = Kinds(graph, given)
        self._trials = Trials(graph, example)
        self._hunch: dict[Axis, int] = {}

    def follow_attributes(self, settings: Sequence[Setting]) -> WidthEdit | None:
        """Follow the sizes that a forward asks for with these attributes, if it fails otherwise."""
        before = self._graph.traces[0]
        with temporarily(settings):
            after = retrace(before, self._example)
        gap = first_gap(self._graph, {}, 0, after) if after.failure and not before.failure else None
        return self.follow({}, settings) if gap and gap.found else None

    def follow(self, demands: Sizes, fixed: Sequence[Setting] = ()) -> WidthEdit:
        try:
            return self._search(demands, fixed)
        except WidthConflict as conflict:
            if not self._hunch:
                raise
            try:
                return self._search({**self._hunch, **demands}, fixed)
            except WidthConflict:
                raise conflict from None

    def _search(self, asked: Sizes, fixed: Sequence[Setting]) -> WidthEdit:
        graph, solver, demands = self._graph, Solver(self._graph), dict(asked)
        seen = set()
        while (state := (*demands.items(), len(solver.pins))) not in seen:
            seen.add(state)
            sizes = self._solve(solver, demands)
            named = list(named_settings(graph, sizes))
            settings, more = self._kinds.refit(sizes, named)
            if more:
                demands = demands | more | dict(asked)
                continue
            result = self._trials.run(
                sizes, [*descriptions(graph, sizes), *settings, *named, *fixed], is_open=bool(fixed)
            )
            if isinstance(result, WidthEdit):
                return result
            if not result.found or ONE in result.found:
                raise WidthConflict(Pin(result.path, result.cause))
            for axis, size in result.found.items():
                if size == graph.sizes[axis] or axis in asked:
                    solver.pins[axis] = Pin(result.path, f"its forward fixes that size at {size}")
                    self._hunch = self._hunch or self._from_input(result.path, sizes)
                else:
                    demands[axis] = size
        raise WidthConflict(CONTRADICTION)

    def _solve(self, solver: Solver, demands: Sizes) -> Sizes:
        """The likeliest sizes, unless only others keep every unit on its route."""
        sizes = solver.solve(demands)
        sums = (r for r in self._graph.relations if not r.is_product)
        if any(self._graph.root(r.whole) in sizes for r in sums) and self._scrambles(sizes):
            for evenly in (True, False):
                with suppress(WidthConflict):
                    if not self._scrambles(other := solver.solve(demands, evenly=evenly)):
                        return other
        return sizes

    def _scrambles(self, sizes: Sizes) -> bool:
        return bool(Units(self._graph, sizes).choose().scrambled)

    def _from_input(self, path: str, sizes: Sizes) -> dict[Axis, int]:
        """A size that stayed may be worked out from the row's input, as in `width // heads`."""
        graph, moves = self._graph, self._graph.moves(sizes)
        ops = (op for op in graph.traces[0].ops if is_within(op.path, path) and op.outputs)
        first = next((v for op in ops for v in op.operands if v in graph.activations), None)
        for axis in map(graph.root, reversed(graph[first] if first else ())):
            if axis not in sizes and graph.sizes[axis] in moves:
                return {axis: moves[graph.sizes[axis]][0]}
        return {}
