"""Changes a width and all that is tied to it: solve, try, learn from the trial, and solve again."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from workbench.engine.change import Swap, Write, perform
from workbench.engine.trace import Trace, again
from workbench.engine.widths.carry import Carrier, Resize, blank_tensors
from workbench.engine.widths.graph import ONE, Axis, Pin
from workbench.engine.widths.options import (
    Kinds,
    Setting,
    descriptions,
    named_settings,
    stored_sizes,
)
from workbench.engine.widths.solve import CONTRADICTION, Conflict, Solver
from workbench.engine.widths.ties import Sizes, Ties
from workbench.engine.widths.units import Units
from workbench.engine.widths.verify import Gap, first_gap
from workbench.rows.row import ancestors, is_within


@dataclass(frozen=True)
class Surgery:
    """An edit that has been made and checked."""

    undo: list[Write]
    resizes: list[Resize]
    settings: list[Setting]
    carrier: Carrier
    # Passes of the edited model.
    traces: list[Trace]


class Follower:
    """`given` has the options or attributes that the user chose, by path."""

    def __init__(self, ties: Ties, example: Any, given: Mapping[str, Mapping[str, Any]]) -> None:
        self._ties, self._example = ties, example
        self._kinds = Kinds(ties, given)
        # The stored sizes that trials have shown the forwards to go by.
        self._stored: list[Setting] = []
        self._hunch: dict[Axis, int] = {}

    def follow_attributes(self, settings: Sequence[Setting]) -> Surgery | None:
        """Follow the sizes that a forward asks for with these attributes, if it fails otherwise."""
        before, undo = self._ties.traces[0], perform(_swaps(settings))
        try:
            after = again(before, self._example)
        finally:
            perform(undo)
        gap = first_gap(self._ties, {}, 0, after) if after.failure and not before.failure else None
        return self.follow({}, settings) if gap and gap.found else None

    def follow(self, demands: Sizes, fixed: Sequence[Setting] = ()) -> Surgery:
        """Raises Conflict, with the model as it was, if the demands cannot be met."""
        try:
            return self._search(demands, fixed)
        except Conflict as conflict:
            if not self._hunch:
                raise
            try:
                return self._search({**self._hunch, **demands}, fixed)
            except Conflict:
                raise conflict from None

    def _search(self, asked: Sizes, fixed: Sequence[Setting]) -> Surgery:
        ties, solver, demands = self._ties, Solver(self._ties), dict(asked)
        seen = set()
        while (state := (*demands.items(), len(solver.pins))) not in seen:
            seen.add(state)
            sizes = self._solve(solver, demands)
            named = list(named_settings(ties, sizes))
            settings, more = self._kinds.refit(sizes, named)
            if more:
                demands = demands | more | dict(asked)
                continue
            result = self._try(
                sizes, [*descriptions(ties, sizes), *settings, *named, *fixed], is_open=bool(fixed)
            )
            if isinstance(result, Surgery):
                return result
            if not result.found or ONE in result.found:
                raise Conflict(Pin(result.path, result.cause))
            for axis, size in result.found.items():
                if size == ties.sizes[axis] or axis in asked:
                    solver.pins[axis] = Pin(result.path, f"its forward fixes that size at {size}")
                    self._hunch = self._hunch or self._from_input(result.path, sizes)
                else:
                    demands[axis] = size
        raise Conflict(CONTRADICTION)

    def _solve(self, solver: Solver, demands: Sizes) -> Sizes:
        """The likeliest sizes, unless only others keep every unit on its route."""
        sizes = solver.solve(demands)
        sums = (r for r in self._ties.relations if not r.is_product)
        if any(self._ties.root(r.whole) in sizes for r in sums) and self._scrambles(sizes):
            for evenly in (True, False):
                with suppress(Conflict):
                    if not self._scrambles(other := solver.solve(demands, evenly=evenly)):
                        return other
        return sizes

    def _scrambles(self, sizes: Sizes) -> bool:
        return bool(Units(self._ties, sizes).choose().scrambled)

    def _from_input(self, path: str, sizes: Sizes) -> dict[Axis, int]:
        """A size that stayed may be worked out from the row's input, as in `width // heads`."""
        ties, moves = self._ties, self._ties.moves(sizes)
        ops = (op for op in ties.traces[0].ops if is_within(op.path, path) and op.outputs)
        first = next((v for op in ops for v in op.operands if v in ties.activations), None)
        for axis in map(ties.root, reversed(ties[first] if first else ())):
            if axis not in sizes and ties.sizes[axis] in moves:
                return {axis: moves[ties.sizes[axis]][0]}
        return {}

    def _try(self, sizes: Sizes, settings: list[Setting], *, is_open: bool) -> Surgery | Gap:
        """Make the edit, and keep it if the model then runs as predicted."""
        ties, resizes = self._ties, blank_tensors(self._ties, sizes)
        carrier = None if ties.traces[0].way == "fake" else self._fill(sizes, resizes)
        known = [s for s in self._stored if _is_among(s, stored_sizes(ties, sizes, [s.path]))]
        tensors = [
            Setting(holder.path, holder.store, holder.name, resize.new)
            for resize in resizes
            for holder in ties.holders[id(resize.old)]
        ]
        settings = [*known, *settings]
        undo = perform(_swaps([*tensors, *settings]))
        try:
            # A stored size may be read from anywhere, so with one of those all rows run.
            quick = None if known or is_open else self._check_quickly(sizes, resizes, settings)
            traces, gap = (quick, None) if quick else self._check(sizes)
            while gap and (cure := self._cure(sizes, gap, settings)):
                found, writes, traces, gap = cure
                undo[:0], settings, known = writes, settings + found, known + found
            self._stored = known
            if gap is None:
                return Surgery(
                    undo, resizes, settings, carrier or self._fill(sizes, resizes), traces
                )
        except BaseException:
            perform(undo)
            raise
        perform(undo)
        return gap

    def _fill(self, sizes: Sizes, resizes: Sequence[Resize]) -> Carrier:
        carrier = Carrier(self._ties, sizes)
        for resize in resizes:
            carrier.fill(resize)
        return carrier

    def _check_quickly(
        self, sizes: Sizes, resizes: Sequence[Resize], settings: Sequence[Setting]
    ) -> list[Trace] | None:
        """Run only the rows that the edit can have touched. Any surprise calls for a full check."""
        ties, before = self._ties, self._ties.traces[0]
        if len(ties.traces) > 1 or before.way != "fake" or before.failure:
            return None
        replaced, counts = {id(resize.old) for resize in resizes}, Counter(ties.modules.values())
        rows = {op.path for op in before.ops for v in op.operands if id(v.source) in replaced}
        rows.update(setting.path for setting in settings)
        # Hooks may have effects elsewhere, and a shared module's rows take turns.
        rows.update(
            p for p, m in before.rows if m._forward_hooks or m._forward_pre_hooks or counts[m] > 1
        )
        after = again(before, self._example, rows.union(*map(ancestors, rows)))
        is_alike = [(op.func, op.path) for op in after.ops] == [
            (op.func, op.path) for op in before.ops
        ]
        return [after] if is_alike and first_gap(ties, sizes, 0, after) is None else None

    def _check(self, sizes: Sizes) -> tuple[list[Trace], Gap | None]:
        traces = []
        for number, before in enumerate(self._ties.traces):
            traces.append(again(before, self._example))
            if gap := first_gap(self._ties, sizes, number, traces[-1]):
                return traces, gap
        return traces, None

    def _cure(
        self, sizes: Sizes, gap: Gap, made: Sequence[Setting]
    ) -> tuple[list[Setting], list[Write], list[Trace], Gap | None] | None:
        """Change the stored size that gets the pass further, if there is one."""
        for settings in self._guesses(sizes, gap, made):
            undo = perform(_swaps(settings))
            try:
                traces, later = self._check(sizes)
            except BaseException:
                perform(undo)
                raise
            if later is None or later.progress > gap.progress:
                return settings, undo, traces, later
            perform(undo)
        return None

    def _guesses(self, sizes: Sizes, gap: Gap, made: Sequence[Setting]) -> Iterator[list[Setting]]:
        if any(size != self._ties.sizes[axis] for axis, size in gap.found.items()):
            return  # The forward worked this size out, and the solver has yet to hear of it.
        taken = {(id(setting.store), setting.name) for setting in made}
        rows = [gap.path] if gap.fork is None else [gap.fork, gap.path]
        found = [
            s for s in stored_sizes(self._ties, sizes, rows) if (id(s.store), s.name) not in taken
        ]
        # Layers are mostly alike, so what cured the last one is likely to cure this.
        cures = {setting.name for setting in made}
        yield from ([setting] for setting in sorted(found, key=lambda s: s.name not in cures))
        if len(together := [s for s in found if s.path == gap.path]) > 1:
            yield together


def _is_among(setting: Setting, others: Iterable[Setting]) -> bool:
    return any(other.store is setting.store and other[2:] == setting[2:] for other in others)


def _swaps(settings: Iterable[Setting]) -> list[Write]:
    changes: dict[int, dict[str, Any]] = defaultdict(dict)
    stores = {}
    for _, store, name, value in settings:
        stores[id(store)], changes[id(store)][name] = store, value
    return [Swap(store, store | changes[key]) for key, store in stores.items()]
