"""Tries an edit on the model, and changes the stored sizes that its forwards turn out to use."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from workbench.analysis.trace import Trace, retrace
from workbench.editing.settings import Setting, swaps
from workbench.editing.widths.by_name import customary_sizes
from workbench.editing.widths.dependencies import DependencyGraph, Sizes
from workbench.editing.widths.options import stored_sizes
from workbench.editing.widths.solve import CONTRADICTION, WidthConflict
from workbench.editing.widths.transfer import Resize, WeightTransfer, blank_tensors
from workbench.editing.widths.verify import Gap, first_gap, first_rescaled_row
from workbench.model.writes import Write, perform
from workbench.rows.row import ancestors


@dataclass(frozen=True)
class WidthEdit:
    """An edit that has been made and checked."""

    undo: list[Write]
    graph: DependencyGraph
    sizes: Sizes
    resizes: list[Resize]
    settings: list[Setting]
    transfer: WeightTransfer
    # Passes of the edited model.
    traces: list[Trace]
    # Sizes that look as if they should have followed, and could not.
    stale: list[Setting] = field(default_factory=list)


class Trials:
    def __init__(self, graph: DependencyGraph, example: Any) -> None:
        self._graph, self._example = graph, example
        # The stored sizes that earlier trials have shown the forwards to go by.
        self._stored: list[Setting] = []

    def run(self, sizes: Sizes, settings: list[Setting], *, is_open: bool) -> WidthEdit | Gap:
        """Make the edit, and keep it if the model then runs as predicted.

        A stored size may be read from anywhere. `is_open` says that `settings` may hold one.
        """
        graph, resizes = self._graph, blank_tensors(self._graph, sizes)
        # Only a real pass needs the values before the edit is known to stand.
        transfer = (
            None if all(t.kind == "fake" for t in graph.traces) else self._fill(sizes, resizes)
        )
        known = [s for s in self._stored if _is_among(s, stored_sizes(graph, sizes, [s.path]))]
        tensors = [
            Setting(holder.path, holder.store, holder.name, resize.new)
            for resize in resizes
            for holder in graph.holders[id(resize.old)]
        ]
        settings = [*known, *settings]
        undo = perform(swaps([*tensors, *settings]))
        try:
            quick = None if known or is_open else self._check_quickly(sizes, resizes, settings)
            if graph.is_partial and not quick:
                raise WidthConflict(CONTRADICTION)
            traces, gap = (quick, None) if quick else self._check(sizes)
            while gap and (cure := self._cure(sizes, gap, settings, known)):
                found, writes, traces, gap = cure
                undo[:0], settings, known = writes, settings + found, known + found
            self._stored = known
            if gap is None:
                transfer = transfer or self._fill(sizes, resizes)
                return self._with_customary(
                    WidthEdit(undo, graph, sizes, resizes, settings, transfer, traces)
                )
        except BaseException:
            perform(undo)
            raise
        perform(undo)
        return gap

    def _with_customary(self, edit: WidthEdit) -> WidthEdit:
        """Bring sizes that the pass never reads up to date too."""
        made = {setting.target for setting in edit.settings}
        found = [
            (s, g) for s, g in customary_sizes(self._graph, edit.sizes) if s.target not in made
        ]
        edit.stale.extend(setting for setting, is_gone in found if not is_gone)
        # Each try costs a pass, and each layer may have such a size. Mostly they can all change.
        groups = [[setting for setting, is_gone in found if is_gone]]
        while groups and (group := groups.pop()):
            if self._goes_alike(edit, group):
                edit.settings.extend(group)
            elif half := len(group) // 2:
                groups += [group[half:], group[:half]]
            else:
                edit.stale.extend(group)
        return edit

    def _goes_alike(self, edit: WidthEdit, settings: list[Setting]) -> bool:
        """Add the settings to the edit, unless the passes then compute anything else."""
        edit.undo[:0] = undo = perform(swaps(settings))
        traces, gap = self._check(edit.sizes)
        pairs = zip(edit.traces, traces, strict=False)
        if gap or any(first_rescaled_row(*pair) is not None for pair in pairs):
            del edit.undo[: len(perform(undo))]
            return False
        edit.traces[:] = traces
        return True

    def _fill(self, sizes: Sizes, resizes: Sequence[Resize]) -> WeightTransfer:
        transfer = WeightTransfer(self._graph, sizes)
        for resize in resizes:
            transfer.fill(resize)
        return transfer

    def _check_quickly(
        self, sizes: Sizes, resizes: Sequence[Resize], settings: Sequence[Setting]
    ) -> list[Trace] | None:
        """Run only the rows that the edit can have touched. Any surprise calls for a full check."""
        graph, before = self._graph, self._graph.traces[0]
        if len(graph.traces) > 1 or before.kind != "fake" or before.failure:
            return None
        replaced, counts = {id(resize.old) for resize in resizes}, Counter(graph.modules.values())
        rows = {op.path for op in before.ops for v in op.operands if id(v.source) in replaced}
        rows.update(setting.path for setting in settings)
        # Hooks may have effects elsewhere, and a shared module's rows take turns.
        rows.update(
            p for p, m in before.rows if m._forward_hooks or m._forward_pre_hooks or counts[m] > 1
        )
        after = retrace(before, self._example, rows.union(*map(ancestors, rows)))
        old, new = ([(op.func, op.path) for op in trace.ops] for trace in (before, after))
        return [after] if old == new and first_gap(graph, sizes, 0, after) is None else None

    def _check(self, sizes: Sizes) -> tuple[list[Trace], Gap | None]:
        traces = []
        for number, before in enumerate(self._graph.traces):
            traces.append(retrace(before, self._example))
            if gap := first_gap(self._graph, sizes, number, traces[-1]):
                return traces, gap
        return traces, None

    def _cure(
        self, sizes: Sizes, gap: Gap, made: Sequence[Setting], cures: Sequence[Setting]
    ) -> tuple[list[Setting], list[Write], list[Trace], Gap | None] | None:
        """Change the stored size that gets the pass further, if there is one."""
        # Once two layers have needed the same cure, it is worth trying on all the others at once.
        is_repeated = len(cures) == len({cure.name for cure in cures}) * 2
        alike = self._alike(sizes, cures) if is_repeated else []
        for settings in filter(None, [alike, *self._guesses(sizes, gap, made)]):
            undo = perform(swaps(settings))
            try:
                traces, later = self._check(sizes)
            except BaseException:
                perform(undo)
                raise
            if later is None or (later.progress > gap.progress and settings is not alike):
                return settings, undo, traces, later
            perform(undo)
        return None

    def _alike(self, sizes: Sizes, cures: Sequence[Setting]) -> list[Setting]:
        """The same changes in the other rows of the same classes that have resized tensors."""
        graph = self._graph
        wanted = {(type(graph.modules[cure.path]), cure.name, repr(cure.value)) for cure in cures}
        found = stored_sizes(graph, sizes, graph.owners(sizes))
        return [s for s in found if (type(graph.modules[s.path]), s.name, repr(s.value)) in wanted]

    def _guesses(self, sizes: Sizes, gap: Gap, made: Sequence[Setting]) -> Iterator[list[Setting]]:
        if any(size != self._graph.sizes[axis] for axis, size in gap.found.items()):
            return  # The forward worked this size out, and the solver has yet to hear of it.
        taken = {setting.target for setting in made}
        rows = [gap.path] if gap.fork is None else [gap.fork, gap.path]
        found = [s for s in stored_sizes(self._graph, sizes, rows) if s.target not in taken]
        # Layers are mostly alike, so what cured the last one is likely to cure this.
        cures = {setting.name for setting in made}
        yield from ([setting] for setting in sorted(found, key=lambda s: s.name not in cures))
        if len(together := [s for s in found if s.path == gap.path]) > 1:
            yield together


def _is_among(setting: Setting, others: Iterable[Setting]) -> bool:
    return any(other.store is setting.store and other[2:] == setting[2:] for other in others)
