"""What a session holds, and the queries that read it. None of them changes the model."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any
from weakref import WeakSet, proxy

import pandas as pd
from torch import nn

from workbench.analysis.shapes import shapes
from workbench.analysis.trace import Trace
from workbench.editing.local.confirmation import is_confirmed
from workbench.editing.model_index import ModelIndex
from workbench.editing.row_keys import RowKeys, operation_keys
from workbench.editing.trace_cache import TraceCache
from workbench.editing.uncalled_rows import mark_uncalled
from workbench.editing.widths.size_constraints import mismatch_advice
from workbench.execution.calls import module_paths
from workbench.memory import OutOfMemory, without_garbage_collection
from workbench.model import interrupts
from workbench.model.devices import Placement, model_placement
from workbench.model.lock import model_lock
from workbench.model.read import read, unwrap
from workbench.model.trust import Trust
from workbench.out_of_memory import recovering_memory
from workbench.rows.patterns import names_operations
from workbench.rows.row import Row
from workbench.session.checks import Checks
from workbench.session.data import SessionData
from workbench.session.drift_meter import HistoryLease
from workbench.session.events import (
    Events,
)
from workbench.session.history import Bookmark, History
from workbench.session.inputs import Inputs, Setup
from workbench.session.measurements import Measurements
from workbench.session.quality import Quality
from workbench.session.script import ScriptWriter, source_of
from workbench.session.trainer import Trainer
from workbench.session.version_table import VersionTable
from workbench.session.versions import Versions
from workbench.session.view import Snapshot, View
from workbench.session.whatif import WhatIf

_STOPPED = "Finding the shapes was stopped."
_OUT_OF_MEMORY = "Finding the shapes ran out of memory. Try a smaller example."


class Queries:
    """A session's state and its parts, which `Edits` and `Session` add the commands to."""

    @model_lock()
    def __init__(
        self,
        model: nn.Module,
        inputs: Inputs,
        first_batch: tuple[Any, Any] = (None, None),
        placement: Placement | None = None,
    ) -> None:
        """`first_batch` is that of `inputs`. `placement` is for a model that has no tensors yet."""
        example, batch = inputs.example_and_batch(model, first_batch)
        read(model)  # A model that cannot be a table is refused now, not when it is first shown.
        setup = self._setup = Setup(model, example, inputs=inputs, batch=batch)
        self.events = Events()
        self.trainer = Trainer(setup, self.events)
        self._trust, self._placement = Trust.of(inputs.trust), placement or Placement()
        self._history = History(inputs.history_bytes)
        self._lease = HistoryLease(self._history, model)
        self._versions = Versions(self._history, setup)
        self._script, self._keys = ScriptWriter(setup), RowKeys()
        self.quality = Quality(setup, self.events, self.trainer, self._versions)
        self._version_table = VersionTable(setup, self._history, self._versions, self.quality)
        # A cycle would keep the model alive until the next garbage collection.
        keys_of = partial(Queries.keys_of, proxy(self))
        self.checks = Checks(setup, self.events, self.trainer, keys_of)
        self.measurements = Measurements(setup, self.events, keys_of)
        self.data = SessionData(proxy(self), setup)
        self.trainer.data = proxy(self.data)
        self.whatif = WhatIf(proxy(self), setup, self._history)
        self._traces = TraceCache(example)
        self._added: WeakSet[nn.Module] = WeakSet()
        self._index: ModelIndex | None = None
        self._is_worth_indexing = True
        # The revision at which an edit has brought the index's shapes up to date.
        self._shapes_revision: int | None = None
        self._snapshot: Snapshot | None = None
        self._revision = 0

    @property
    def view(self) -> View:
        setup, history, runs = self._setup, self._history, self.trainer.runs
        return View(
            model=setup.model,
            inputs=setup.inputs,
            example=setup.example,
            has_batch=setup.batch.example is not None,
            can_undo=not history.current.is_permanent,
            can_redo=bool(history.redoable),
            step=history.current.number,
            index=self._index,
            snapshot=self._snapshot,
            run=runs.latest,
            previous_run=runs.previous,
            edited_at=runs.edited_at,
            training=self.trainer.status,
            checks=self.checks.results,
            measurements=self.measurements.results,
        )

    def placement(self) -> Placement:
        """Where the model is or, while it has no tensors, where it last was."""
        self._placement = model_placement(self._setup.model).over(self._placement)
        return self._placement

    @model_lock()
    def rows(self) -> Row:
        """The rows, read afresh, since the user's own code may have changed the model."""
        return read(self._setup.model)

    def row_keys(self, root: Row | None = None) -> dict[str, str]:
        """By path, the keys of the model's rows, or of rows that have just been read from it."""
        return self._keys.of(root or self.rows())

    def module_keys(self, modules: Iterable[nn.Module]) -> list[str]:
        return self._keys.of_modules(modules)

    def keys_of(self, paths: Iterable[str]) -> dict[str, str]:
        """The keys of all rows and, if any of the paths is an operation's, of the operations."""
        keys = self.row_keys()
        if names_operations(paths, keys) and (flow := self.trace_with_operations().dataflow):
            keys |= operation_keys(keys, flow.names.by_path)
        return keys

    @model_lock()
    def trace(self) -> Trace:
        return self._traced(self._traces.recent)

    @model_lock()
    def trace_with_operations(self) -> Trace:
        """It has the dataflow, unless there is no example. Too many operations are refused."""
        return self._traced(self._traces.with_operations)

    @model_lock()
    def shapes(self) -> pd.DataFrame:
        """They come from a new pass, unless the latest edit has just worked them out."""
        index, revision, self._shapes_revision = self._index, self._shapes_revision, None
        if not (index and revision == self._revision and index.has_same_rows()):
            return self._shapes_of(self._traced(self._traces.fresh))
        with interrupts.skippable():
            if index.needs_full_pass and is_confirmed(index, self._setup.example):
                index.needs_full_pass = False
        if not index.needs_full_pass:
            return index.shapes.copy()
        found = self._shapes_of(self._traced(self._traces.fresh))
        # Once a pass has confirmed the index, the next edit need not make up for this one.
        index.needs_full_pass = index.is_provisional or not found.equals(index.shapes)
        return found

    def _shapes_of(self, trace: Trace) -> pd.DataFrame:
        found = shapes(trace, mismatch_advice)
        mark_uncalled(found, self._setup.model, self._added)
        return found

    @model_lock()
    @without_garbage_collection()
    def reindex(self, found: pd.DataFrame | None = None) -> ModelIndex:
        """Read the whole model into `view.index`. `found` are its shapes, if they are known."""
        try:
            if found is None:
                found = self._shapes_of(self._traced(self._traces.fresh))
            self._index = ModelIndex(self.rows(), found, self.trace())
        except Exception:
            if self._index:  # Otherwise every check for changes would find this one again.
                self._index.invalidate(self._setup.model)
            raise
        self._revision += 1
        return self._index

    @model_lock()
    def versions(self) -> pd.DataFrame:
        return self._version_table.frame(self.trace)

    def _traced(self, make: Callable[[nn.Module], Trace]) -> Trace:
        """If Stop or a lack of memory ends a redraw's pass, the redraw goes on without shapes."""
        model, note = unwrap(self._setup.model), _STOPPED
        try:
            with interrupts.skippable(), recovering_memory():
                return make(model)
        except OutOfMemory:
            if not interrupts.is_shielded():
                raise
            note = _OUT_OF_MEMORY
        return Trace(module_paths(model), "fake", note=note)

    def bookmark(self) -> Bookmark:
        """A value that is equal to a later one if the model is then at the same edit."""
        return self._history.bookmark()

    def script(self) -> str:
        return source_of(self._history.lines)

    def script_since(self, bookmark: Bookmark) -> str | None:
        """The edits after a bookmark, or None if the model was not reached from there."""
        lines = self._history.lines_since(bookmark)
        return None if lines is None else source_of(lines)
