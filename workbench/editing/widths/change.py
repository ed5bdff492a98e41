"""The entry point of a width edit: solve for the sizes, try them, and repeat until they work."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from workbench.analysis.trace import Trace, retrace
from workbench.catalog.registry import kind_of
from workbench.editing.settings import Setting, assign
from workbench.editing.widths.axes import ONE, Axis, Pin
from workbench.editing.widths.by_name import recorded_sizes, recorded_width
from workbench.editing.widths.dependencies import DependencyGraph, Sizes
from workbench.editing.widths.local_graph import local_graph
from workbench.editing.widths.options import KindFitter, named_settings
from workbench.editing.widths.size_constraints import build_graph, requested_sizes
from workbench.editing.widths.solve import CONTRADICTION, Solver, WidthConflict
from workbench.editing.widths.trial import TrialRunner, WidthEdit
from workbench.editing.widths.units import UnitGroups
from workbench.editing.widths.verify import first_divergence
from workbench.model.writes import tentatively
from workbench.rows.options import is_literal
from workbench.rows.row import is_within


def change_width(
    trace: Trace, example: Any, path: str, options: Mapping[str, Any], option: str
) -> WidthEdit | None:
    """Set `option`, one of a row's new `options`, and resize all that depends on it.

    The traced model is changed in place, by writes that the caller's journal collects. The result
    is None, and nothing has changed, if the option is not a width.

    Raises:
        WidthConflict: The tied sizes cannot all change. The model is as it was.
    """
    given = {path: {option: options[option]}}
    requested = partial(requested_sizes, path=path, options=options, option=option)
    if graph := local_graph(trace, path, requested):
        with suppress(WidthConflict):  # The whole graph may find a solution, or a better reason.
            return _WidthSearch(graph, example, given).resize(requested(graph))
    graph = build_graph(trace, example)
    search, module = _WidthSearch(graph, example, given), graph.modules[path]
    if required := requested(graph):
        return search.resize(required)
    if kind_of(type(module)):
        return None
    literals = {name: v for name, v in options.items() if is_literal(v) and name[0] != "@"}
    settings = [Setting(path, vars(module), *item) for item in literals.items()]
    if edit := search.resize_for_attributes(settings):
        return edit
    setting = Setting(path, vars(module), option, options[option])
    required = recorded_width(graph, setting)
    return search.resize(required, [setting]) if required else None


class _WidthSearch:
    """Searches for sizes with which the model runs. `given` has the user's options, by path."""

    def __init__(
        self, graph: DependencyGraph, example: Any, given: Mapping[str, Mapping[str, Any]]
    ) -> None:
        self._graph, self._example = graph, example
        self._fitter = KindFitter(graph, given)
        self._runner = TrialRunner(graph, example)
        self._fallback: dict[Axis, int] = {}

    def resize_for_attributes(self, settings: Sequence[Setting]) -> WidthEdit | None:
        """Set attributes that the forward uses as sizes, and resize the tensors to suit them.

        The result is None if the forward runs with the new values as it is, or asks for no size.
        """
        before = self._graph.traces[0]
        with tentatively():
            assign(settings)
            after = retrace(before, self._example)
        if before.failure or not after.failure:
            return None
        divergence = first_divergence(self._graph, {}, 0, after)
        return self.resize({}, settings) if divergence and divergence.found else None

    def resize(self, required: Sizes, fixed: Sequence[Setting] = ()) -> WidthEdit:
        """Give axes the `required` sizes. The `fixed` settings are made in every trial."""
        try:
            return self._search(required, fixed)
        except WidthConflict as conflict:
            if not self._fallback:
                raise
            try:
                return self._search({**self._fallback, **required}, fixed)
            except WidthConflict:
                raise conflict from None

    def _search(self, requested: Sizes, fixed: Sequence[Setting]) -> WidthEdit:
        """Each failed trial requires another size or pins an axis, until a state repeats."""
        graph, solver, required = self._graph, Solver(self._graph), dict(requested)
        seen = set()
        while (state := (*required.items(), len(solver.pins))) not in seen:
            seen.add(state)
            sizes = self._solve(solver, required)
            named = list(named_settings(graph, sizes))
            settings, more = self._fitter.refit(sizes, named)
            if more:
                required = required | more | dict(requested)
                continue
            settings = [*recorded_sizes(graph, sizes), *settings, *named, *fixed]
            result = self._runner.run(sizes, settings, has_stored_sizes=bool(fixed))
            if isinstance(result, WidthEdit):
                return result
            if not result.found or ONE in result.found:
                raise WidthConflict(Pin(result.path, result.cause))
            for axis, size in result.found.items():
                if size == graph.sizes[axis] or axis in requested:
                    solver.pins[axis] = Pin(result.path, f"its forward fixes that size at {size}")
                    self._fallback = self._fallback or self._size_from_input(result.path, sizes)
                else:
                    required[axis] = size
        raise WidthConflict(CONTRADICTION)

    def _solve(self, solver: Solver, required: Sizes) -> Sizes:
        """The likeliest sizes, unless only others keep each unit connected as it was."""
        sizes = solver.solve(required)
        sums = (r for r in self._graph.relations if not r.is_product)
        if any(self._graph.root(r.whole) in sizes for r in sums) and self._scrambles(sizes):
            for prefer_even in (True, False):
                with suppress(WidthConflict):
                    other = solver.solve(required, prefer_even=prefer_even)
                    if not self._scrambles(other):
                        return other
        return sizes

    def _scrambles(self, sizes: Sizes) -> bool:
        return bool(UnitGroups(self._graph, sizes).choose().scrambled)

    def _size_from_input(self, path: str, sizes: Sizes) -> dict[Axis, int]:
        """Guess that a row which insists on an old size computes it from its input's width.

        That is so for `width // heads`. Resizing the input too may then get past the row.
        """
        graph, new_sizes = self._graph, self._graph.size_changes(sizes)
        ops = (op for op in graph.traces[0].ops if is_within(op.path, path) and op.outputs)
        first = next((v for op in ops for v in op.operands if v in graph.activations), None)
        for axis in map(graph.root, reversed(graph[first] if first else ())):
            if axis not in sizes and graph.sizes[axis] in new_sizes:
                return {axis: new_sizes[graph.sizes[axis]][0]}
        return {}
