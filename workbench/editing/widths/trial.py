"""Tries new sizes on the model, and updates the stored sizes that its forward turns out to use."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from workbench.analysis.trace import Trace, retrace
from workbench.editing.operations.sizes import WrittenSize, write_sizes
from workbench.editing.settings import Setting, assign
from workbench.editing.widths.by_name import sizes_by_name
from workbench.editing.widths.constants import constant_changes, head_changes
from workbench.editing.widths.dependencies import DependencyGraph, Sizes
from workbench.editing.widths.options import stored_sizes
from workbench.editing.widths.solve import CONTRADICTION, WidthConflict
from workbench.editing.widths.transfer import WeightTransfer
from workbench.editing.widths.verify import Divergence, first_divergence, first_rescaled_row
from workbench.errors import TableError
from workbench.execution.snapshot import ModuleSnapshot
from workbench.model.forward_source import forward_uses
from workbench.model.writes import tentatively
from workbench.rows.row import ancestors


@dataclass(frozen=True)
class WidthEdit:
    """A width edit that has been made and checked."""

    graph: DependencyGraph
    sizes: Sizes
    transfer: WeightTransfer
    settings: list[Setting]
    # The traces of the edited model.
    traces: list[Trace]
    # Attributes that are named like the changed width, but could not safely be updated.
    stale: list[Setting] = field(default_factory=list)
    # The sizes in the source that have changed, with their new values.
    constants: dict[WrittenSize, int] = field(default_factory=dict)


class TrialRunner:
    """Runs the trials of one edit, and remembers the stored sizes that they have found."""

    def __init__(self, graph: DependencyGraph, example: Any) -> None:
        self._graph, self._example = graph, example
        # The stored sizes that earlier trials have shown the forward to read.
        self._stored: list[Setting] = []
        # Whether a trial may edit a forward that writes a size out, and whether that might help.
        self.edits_forwards = self.has_blamed_operation = False

    def run(
        self, sizes: Sizes, settings: list[Setting], *, has_stored_sizes: bool
    ) -> WidthEdit | Divergence:
        """Make the edit, and keep it if the model then runs as predicted.

        Otherwise take it back, and return where the pass diverged. `has_stored_sizes` says that
        `settings` may hold a size that any row might read, so the whole model has to be traced.
        """
        graph, transfer = self._graph, WeightTransfer(self._graph, sizes)
        # A fake pass needs no values, so they are copied only once the sizes are known to work.
        if needs_values := any(trace.kind != "fake" for trace in graph.traces):
            transfer.fill()
        known = [s for s in self._stored if _is_among(s, stored_sizes(graph, sizes, [s.path]))]
        settings = [*known, *settings]
        with tentatively() as journal:
            assign([*transfer.settings(), *settings])
            quick = None if known or has_stored_sizes else self._check_quickly(transfer, settings)
            if graph.is_partial and not quick:
                raise WidthConflict(CONTRADICTION)
            traces, divergence = ([quick], None) if quick else self._check(sizes)
            constants: dict[WrittenSize, int] = {}
            while divergence:
                if fix := self._fix_stored_size(sizes, divergence, settings, known):
                    found, traces, divergence = fix
                    settings, known = settings + found, known + found
                elif carried := self._fix_constants(sizes, divergence):
                    written, traces, divergence = carried
                    constants |= written
                else:
                    break
            self._stored = known
            if divergence:
                return divergence
            if not needs_values:
                transfer.fill()
            journal.keep()
            edit = WidthEdit(graph, sizes, transfer, settings, traces, constants=constants)
            return self._update_sizes_by_name(edit)

    def _update_sizes_by_name(self, edit: WidthEdit) -> WidthEdit:
        """Also update attributes that are named like widths, unless that changes the pass."""
        made = {setting.target for setting in edit.settings}
        found = [(s, g) for s, g in sizes_by_name(self._graph, edit.sizes) if s.target not in made]
        edit.stale.extend(setting for setting, is_gone in found if not is_gone)
        safe = [setting for setting, is_gone in found if is_gone]
        if safe and not self._may_be_read({setting.name for setting in safe}):
            assign(safe)
            edit.settings.extend(safe)
            edit.traces[:] = (replace(trace, snapshot=None) for trace in edit.traces)
            return edit
        # Each try costs a pass, and usually all can change. So bisect, starting with all of them.
        groups = [safe]
        while groups and (group := groups.pop()):
            if self._add_if_harmless(edit, group):
                edit.settings.extend(group)
            elif half := len(group) // 2:
                groups += [group[half:], group[:half]]
            else:
                edit.stale.extend(group)
        return edit

    def _may_be_read(self, names: set[str]) -> bool:
        """Whether any module's `forward`, or any of the user's code that it reaches, names one."""
        if (snapshot := self._graph.traces[0].snapshot) is None:
            snapshot = ModuleSnapshot(self._graph.modules.values())
        classes = set(map(type, self._graph.modules.values()))
        is_named = any(forward_uses(cls, name) for cls in classes for name in names)
        return is_named or not names.isdisjoint(snapshot.reachable.names)

    def _add_if_harmless(self, edit: WidthEdit, settings: list[Setting]) -> bool:
        """Add the settings to the edit if the passes compute the same with them."""
        with tentatively() as journal:
            assign(settings)
            traces, divergence = self._check(edit.sizes)
            pairs = zip(edit.traces, traces, strict=False)
            if not divergence and all(first_rescaled_row(*pair) is None for pair in pairs):
                journal.keep()
                edit.traces[:] = traces
        return journal.is_kept

    def _check_quickly(self, transfer: WeightTransfer, settings: Sequence[Setting]) -> Trace | None:
        """Trace only the rows that the edit can affect. None means that a full check is needed."""
        graph, before = self._graph, self._graph.traces[0]
        if len(graph.traces) > 1 or before.kind != "fake" or before.failure:
            return None
        replaced = set(map(id, transfer.tensors))
        rows = {op.path for op in before.ops for v in op.operands if id(v.source) in replaced}
        rows.update(setting.path for setting in settings)
        # A hook may affect other rows, and a shared module runs as several rows.
        counts = Counter(graph.modules.values())
        rows.update(p for p, m in before.rows if m._forward_hooks or m._forward_pre_hooks)
        rows.update(p for p, m in before.rows if counts[m] > 1)
        # New sizes that are immutable add nothing to the state that the model can reach.
        known = before.snapshot if all(isinstance(s.value, int | tuple) for s in settings) else None
        snapshot = known and known.retaken(transfer.tensors)
        after = retrace(before, self._example, rows.union(*map(ancestors, rows)), snapshot)
        old, new = ([(op.func, op.path) for op in trace.ops] for trace in (before, after))
        return None if old != new or first_divergence(graph, transfer.sizes, 0, after) else after

    def _check(self, sizes: Sizes) -> tuple[list[Trace], Divergence | None]:
        """Trace every pass again, up to the first that diverges from the prediction."""
        traces: list[Trace] = []
        for number, before in enumerate(self._graph.traces):
            snapshot = traces[0].snapshot if traces else None
            traces.append(retrace(before, self._example, snapshot=snapshot))
            if divergence := first_divergence(self._graph, sizes, number, traces[-1]):
                return traces, divergence
        return traces, None

    def _fix_stored_size(
        self,
        sizes: Sizes,
        divergence: Divergence,
        made: Sequence[Setting],
        fixes: Sequence[Setting],
    ) -> tuple[list[Setting], list[Trace], Divergence | None] | None:
        """Find and make a change of stored sizes that gets the pass further.

        Returns its settings, the new traces and the next divergence, or None.
        """
        # Once two layers have needed the same fix, try it on all the others at once.
        is_repeated = len(fixes) == len({fix.name for fix in fixes}) * 2
        alike = self._repeated_fixes(sizes, fixes) if is_repeated else []
        for settings in filter(None, [alike, *self._candidate_fixes(sizes, divergence, made)]):
            with tentatively() as journal:
                assign(settings)
                traces, later = self._check(sizes)
                if not later or (later.progress > divergence.progress and settings is not alike):
                    journal.keep()
                    return settings, traces, later
        return None

    def _fix_constants(
        self, sizes: Sizes, divergence: Divergence
    ) -> tuple[dict[WrittenSize, int], list[Trace], Divergence | None] | None:
        """The same as `_fix_stored_size`, for the numbers in the forward's source."""
        self.has_blamed_operation |= divergence.ops is not None
        propose = constant_changes if self.edits_forwards else head_changes
        for written in propose(self._graph, sizes, divergence):
            with suppress(TableError), tentatively() as journal:
                write_sizes(written)
                traces, later = self._check(sizes)
                if not later or later.progress > divergence.progress:
                    journal.keep()
                    return written, traces, later
        return None

    def _repeated_fixes(self, sizes: Sizes, fixes: Sequence[Setting]) -> list[Setting]:
        """The same fixes, for all rows of the same classes that have resized tensors."""
        graph = self._graph
        wanted = {(type(graph.modules[fix.path]), fix.name, repr(fix.value)) for fix in fixes}
        found = stored_sizes(graph, sizes, graph.changed_rows(sizes))
        return [s for s in found if (type(graph.modules[s.path]), s.name, repr(s.value)) in wanted]

    def _candidate_fixes(
        self, sizes: Sizes, divergence: Divergence, made: Sequence[Setting]
    ) -> Iterator[list[Setting]]:
        """Changes of the stored sizes near a divergence: each alone, and then a row's together."""
        if {size == self._graph.sizes[axis] for axis, size in divergence.found.items()} == {False}:
            return  # The forward computed only new sizes, which are for the solver.
        taken = {setting.target for setting in made}
        rows = [path for path in (divergence.branch_path, divergence.path) if path is not None]
        found = [s for s in stored_sizes(self._graph, sizes, rows) if s.target not in taken]
        # Layers are mostly alike, so what fixed the last one is tried first.
        fixes = {setting.name for setting in made}
        yield from ([setting] for setting in sorted(found, key=lambda s: s.name not in fixes))
        if len(together := [s for s in found if s.path == divergence.path]) > 1:
            yield together


def _is_among(setting: Setting, others: Iterable[Setting]) -> bool:
    return any(other.store is setting.store and other[2:] == setting[2:] for other in others)
