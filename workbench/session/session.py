"""The state behind a Workbench, shared by its verbs and its screen. All edits pass here."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import filterfalse
from operator import attrgetter
from typing import Any
from weakref import ref

import pandas as pd
from torch import Tensor, nn
from torch.optim import Optimizer

from workbench.analysis.activation_store import Budget
from workbench.analysis.capture import CapturedPass, run_batch
from workbench.analysis.shapes import shapes
from workbench.analysis.trace import Trace, trace
from workbench.api.watching import Follower
from workbench.catalog.graph import Graph
from workbench.catalog.wiring import wires_of
from workbench.editing.infer import with_input_sizes
from workbench.editing.metadata.layer_lists import layer_list_updates
from workbench.editing.metadata.snapshot import MetadataSnapshot
from workbench.editing.plan import Plan, plan_edit
from workbench.editing.reversible import Trainee
from workbench.editing.settings import swaps
from workbench.editing.widths.size_constraints import mismatch_advice
from workbench.errors import TableError, blame
from workbench.execution.calls import module_paths
from workbench.execution.seeds import random_state
from workbench.execution.statistics import Figures
from workbench.memory import require_memory
from workbench.model import interrupts
from workbench.model.devices import Placement, model_placement
from workbench.model.distributed import require_editable
from workbench.model.lock import model_lock
from workbench.model.overlap import Overlap
from workbench.model.read import read, unwrap
from workbench.model.trust import Trust
from workbench.model.weights import overlaps_between, own_tensors
from workbench.model.writes import Swap, Write, all_or_nothing, perform
from workbench.rows.row import Row, find, join, parent_path
from workbench.session.additions import Additions
from workbench.session.drift_meter import DriftMeter, HistoryLease, Subject
from workbench.session.history import History, Step, Version
from workbench.session.inputs import Batch
from workbench.session.keys import Keys
from workbench.session.model_index import ModelIndex, Submodel, TooWide
from workbench.session.records import update_records
from workbench.session.report import Report, combine, losses
from workbench.session.script import Line
from workbench.session.trace_cache import TraceCache
from workbench.session.transaction import Transaction, outside_inference_mode
from workbench.session.versions import Versions


@dataclass(frozen=True)
class Snapshot:
    """A pass or a step, with the path that each row had at the time, by the row's key."""

    result: Figures
    paths: dict[str, str]
    stale: bool = False


class Session:
    """An open model with its example, its history and those who listen for changes."""

    def __init__(
        self,
        model: nn.Module,
        example: Any,
        batch: Batch,
        trust: Trust,
        home: Placement,
        history: History,
    ) -> None:
        read(model)  # What cannot be a table is refused now, not when it is first shown.
        self._subject = Subject(model=model, example=example)
        self.batch = batch
        self.trust = trust
        self.own_optimizer: Optimizer | None = None
        self.history, self._lease = history, HistoryLease(history, model)
        self.looks = TraceCache(example)
        self.snapshot: Snapshot | None = None
        # The screen makes it, and edits of excerpts keep it current.
        self.survey: ModelIndex | None = None
        # Called with the report after each change, and with None after a batch.
        self.listeners: list[Callable[[Report | None], None]] = []
        self.home = home
        self._additions = Additions()
        self.keys = Keys()
        # The real model, also while an excerpt stands in for it.
        root = self._whole_model = partial(self._subject.__getitem__, "model")
        self.runs, self.versions = Follower(root), Versions(history, root)
        self._edit: Transaction | None = None

    @property
    def model(self) -> nn.Module:
        model: nn.Module = self._subject["model"]
        return model

    @property
    def example(self) -> Any:
        return self._subject["example"]

    @property
    def optimizer(self) -> Optimizer | None:
        """The bench's own. Edits keep any other that trains the model in step too."""
        return self.own_optimizer or self.runs.optimizer

    @property
    def placement(self) -> Placement:
        """Where the model is or, while it has no tensors, where it last was."""
        self.home = model_placement(self.model).over(self.home)
        return self.home

    def rows(self) -> Row:
        """Read afresh each time, since the user's own code may have changed the model."""
        return read(self.model)

    def some_rows(self, paths: Sequence[str]) -> list[Row]:
        """The rows' modules and plain options, without reading the rest of the model."""
        first_paths = {module: path for path, module in reversed(module_paths(unwrap(self.model)))}
        modules = {path: module for module, path in first_paths.items()}
        all_rows, wiring = cache(self.rows), cache(wires_of)
        rows = [read(modules[p]) if p in modules else find(all_rows(), p) for p in paths]
        for at, path in enumerate(paths):
            if path and isinstance(graph := modules.get(parent_path(path)), Graph):
                wires = wiring(graph).get(path.rpartition(".")[2], {})
                rows[at] = replace(rows[at], options={**rows[at].options, **wires})
        return rows

    def row_keys(self) -> dict[str, str]:
        return self.keys.of(self.rows())

    @model_lock()
    def trace(self) -> Trace:
        return self.looks.recent(unwrap(self.model))

    @model_lock()
    def shapes(self) -> pd.DataFrame:
        found = shapes(self.looks.fresh(unwrap(self.model)), mismatch_advice)
        return self._additions.mark(found, self.model)

    @model_lock()
    def run_batch(self, budget: Budget) -> CapturedPass:
        if self.batch.example is None:
            raise TableError("There is no batch to run. Give the Workbench an example or data=.")
        self.snapshot = None  # The last pass may hold as much memory as the next one needs.
        if largest := max(self.trace().spans, key=attrgetter("memory"), default=None):
            with blame(largest.call.path):
                what = "Its output, with its gradient, needs"
                require_memory(2 * largest.memory, self.placement.device, what)
        batch = self.batch
        result = run_batch(self.model, batch.example, batch.target, batch.loss, budget)
        self.snapshot = Snapshot(result, {key: path for path, key in self.row_keys().items()})
        self.notify(None)
        return result

    def apply(self, rows: Row, summary: str, *, refill: bool = False) -> Report:
        """Make the model match `rows`. With `refill`, implied rows that they lack are made anew."""
        before = self.rows()
        if self.example is not None:
            rows = with_input_sizes(rows, partial(self._rehearse, before, refill))
        plan = self._plan(before, rows, refill)
        if not plan.writes:
            return Report("Nothing changed.")
        with self.one_step():
            undo = perform(plan.writes)
            after = self.rows()
            report = Report(summary, plan.resized, plan.fresh)
            self.adopt(undo, report, overlaps_between(before, after))
            self._additions.note(before, after)
            self.keys.hand_on(before, after)
            self.tell(Report("", (), (), *losses(before, after)))
            self._follow_stacks(before, after)
        return Report(summary, plan.resized, plan.fresh)

    def _follow_stacks(self, before: Row, after: Row) -> None:
        followed: dict[str, dict[str, Any]] = {}
        settings = list(layer_list_updates(before, after))
        # The rows above come first, and a report shows only the first few.
        for path, _, name, value in sorted(settings, key=lambda setting: setting.path.count(".")):
            followed.setdefault(path, {})[name] = value
        if settings:
            self.adopt(perform(swaps(settings)), Report("", followed=followed))

    def _plan(self, before: Row, rows: Row, refill: bool) -> Plan:
        plan = plan_edit(before, rows, self.trust, self.placement, refill=refill)
        if plan.root is not unwrap(self.model):
            plan.writes.append(Swap(self._subject, self._subject | {"model": plan.root}))
        return plan

    def _rehearse(self, before: Row, refill: bool, rows: Row) -> Trace:
        """A pass of the model as it would be."""
        rewind = self._random_state()
        undo = perform(self._plan(before, rows, refill).writes)
        try:
            return trace(unwrap(self.model), self.example)
        finally:
            perform(undo)
            rewind()

    def _random_state(self) -> Callable[[], None]:
        return random_state(filter(None, [self.placement.device]))

    def adopt(
        self,
        undo: list[Write],
        report: Report,
        overlaps: Mapping[Tensor, Overlap | None] | None = None,
        *,
        restarted: Collection[Tensor] = (),
        joining: Collection[Tensor] = (),
    ) -> None:
        """Add writes that have been made to the step under way, and let the optimisers follow.

        `overlaps` has the units that each resized tensor has kept, by the old tensor.
        """
        assert self._edit is not None
        self._edit.reports.append(report)
        self._edit.add(self._whole_model(), undo, overlaps or {}, restarted, joining)

    def tell(self, report: Report) -> None:
        assert self._edit is not None
        self._edit.reports.append(report)

    @contextmanager
    def one_step(
        self, line: Line | None = None, near: Sequence[str] | None = None
    ) -> Iterator[Transaction]:
        """The edits inside are undone together, and all taken back if one of them is refused.

        `line` is the call that makes them again. `near` has the paths of all the rows that they
        may touch, if those are known.
        """
        with model_lock(), interrupts.held(), self._one_step(line, near) as edit:
            yield edit

    @contextmanager
    def _one_step(self, line: Line | None, near: Sequence[str] | None) -> Iterator[Transaction]:
        if (outer := self._edit) is None:
            require_editable(self.model)
            self.versions.before_edit()
        edit = Transaction(outer.trainee if outer else Trainee.of(self.model, self.optimizer))
        records = None if outer else MetadataSnapshot(unwrap(self.model), near)
        rewind = self._random_state()
        try:
            self._edit = edit
            with all_or_nothing(), outside_inference_mode():
                yield edit
                if records and edit.changes and not records.is_empty:
                    self.adopt(*update_records(records, self.model, self.example, self.looks))
                interrupts.deliver()
                if edit.changes:
                    self._file(edit, [line] if line else edit.lines, outer)
        except BaseException:
            rewind()
            raise
        finally:
            self._edit = outer
        if edit.changes and not outer:
            self.looks.note_edit()
            self._changed(edit.report)

    def _file(self, edit: Transaction, lines: list[Line], outer: Transaction | None) -> None:
        """In the step that it is a part of, or else in the history."""
        edit.report = combine(edit.reports)
        if outer:
            outer.absorb(edit, lines)
            return
        step, excerpt = Step(edit.report.summary, lines, edit.changes), edit.excerpt
        if excerpt and self.survey:
            step.place, paths = (ref(self.survey), excerpt.extent), self.survey.tensor_paths()
        else:
            rows = module_paths(unwrap(self.model))
            owners = ((path, row) for path, row in rows if row._parameters or row._buffers)
            paths = [join(path, name) for path, row in owners for name in own_tensors(row)]
        kept = tuple(filterfalse({*edit.report.resized, *edit.report.fresh}.__contains__, paths))
        measure = DriftMeter(self._lease, step, self._subject)
        edit.report = replace(edit.report, kept=kept, measure=measure)
        self.versions.record(step, excerpt.model if excerpt else None)

    @model_lock()
    @interrupts.held()
    def edit_near(self, paths: Sequence[str], line: Line | None, work: Callable[[], Any]) -> Report:
        """One step that keeps all rows in their places. In a large model it tries an excerpt."""
        # A gesture has no line. Since the last cell, no code has run that could change far rows.
        survey = None if self._edit else self._current_survey(check=line is not None)
        if survey and (excerpt := survey.excerpt_around(paths)):
            # A refusal may be the excerpt's and not the model's. It is all taken back either way.
            with suppress(TooWide, TableError):
                near = survey.paths[excerpt.extent.start : excerpt.extent.stop]
                with self.one_step(line, near) as edit:
                    with self._standing_in(excerpt):
                        work()
                    self.adopt(perform(excerpt.handed_back()), Report(""))
                    if edit.changes:
                        survey.absorb(excerpt)
                    edit.excerpt = excerpt
                return edit.report
        with self.one_step(line) as edit:
            work()
        return edit.report

    def _current_survey(self, *, check: bool) -> ModelIndex | None:
        survey = self.survey
        is_usable = survey and survey.is_divisible and (not check or survey.has_same_rows())
        return survey if is_usable else None

    @contextmanager
    def _standing_in(self, excerpt: Submodel) -> Iterator[None]:
        whole = self._subject, self.looks
        self._subject = Subject(model=excerpt.model, example=excerpt.example)
        self.looks = excerpt.looks
        try:
            yield
        finally:
            self._subject, self.looks = whole

    @model_lock()
    def feed(self, example: Any, batch: Batch) -> None:
        """Go on with another example."""
        self._subject["example"], self.batch, self.looks = example, batch, TraceCache(example)
        self.survey = self.snapshot = None

    @model_lock()
    @interrupts.held()
    def travel(self, *, back: bool) -> Report:
        """Undo or redo one step."""
        if not (source := self.history.undoable if back else self.history.redoable):
            return Report(f"There is nothing to {'undo' if back else 'redo'}.")
        require_editable(self.model)
        step, survey, excerpt = source[-1], self._current_survey(check=True), None
        with outside_inference_mode():
            left = self.versions.step(self.optimizer, back=back)
        if survey and step.place and step.place[0]() is survey:
            with suppress(TooWide):
                survey.absorb(excerpt := survey.excerpt(step.place[1]))
        step.measure(self.model, excerpt.model if excerpt else None)
        self.history.trim(step, self.model)
        return self._moved(f"{'Undone' if back else 'Redone'}: {step.summary}", left)

    @model_lock()
    @interrupts.held()
    def restore(self, number: Any) -> Report:
        version = self.versions.find(number)
        require_editable(self.model)
        if self.versions.is_at(version):
            return Report(f"The model is at version {version.number} already.")
        with outside_inference_mode():
            left = self.versions.restore(version, self.optimizer)
        return self._moved(f"Restored version {version.number}: {version.edit}", left)

    def _moved(self, summary: str, left: Sequence[Version]) -> Report:
        notes = [
            f"The model as it was, with its weights, is saved as version {version.number}. To get "
            f"it back, call bench.restore({version.number}), or choose it under Versions."
            for version in left[:1]
        ]
        return self._changed(Report(summary, notes=tuple(notes)))

    def _changed(self, report: Report) -> Report:
        if self.snapshot:
            self.snapshot = replace(self.snapshot, stale=True)
        self.notify(report)
        return report

    def notify(self, report: Report | None) -> None:
        for listener in self.listeners:
            listener(report)
