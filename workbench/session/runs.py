"""Training runs as they are being recorded, and how a session finds those of its model."""

from collections.abc import Callable
from weakref import WeakSet, finalize

from torch import nn
from torch.optim import Optimizer

from workbench.diagnostics.inspection.failed_step import FailedStep
from workbench.diagnostics.inspection.inspector import Inspector
from workbench.model.read import unwrap
from workbench.monitoring.follow import RunTail
from workbench.monitoring.stepping import parameter_ids
from workbench.monitoring.timeline import Timeline
from workbench.monitoring.watcher import Watcher
from workbench.session.inputs import Setup
from workbench.session.run_findings import RunFindings
from workbench.training.update_backup import UpdateBackups

# A sweep may keep all its models, and each run that records has a timeline and hooks.
MAX_RUNS = 16


class Recording:
    """The source of a run's figures: a watcher in this process, or a folder that is followed.

    A watcher is closed when nothing refers to its recording any more. One that is made from a bare
    timeline waits for a watcher.

    Attributes:
        timeline: The figures that have arrived so far. `collect` waits for the rest.
        inspector: Applies the rules that need a batch or a pass, if there is a watcher.
        findings: What the rules find in them, for those who listen.
        is_shown: Whether a cell's output or a session may refer to it.
        is_entered: Whether a `with` block is going to close it.
        stop_training: Ends the loop, while the run is that of `fit` or the Train button.
        backups: Those of such a run's updates.
    """

    def __init__(self, source: Watcher | RunTail | Timeline) -> None:
        self.watcher: Watcher | None = None
        self.inspector: Inspector | None = None
        self.tail = source if isinstance(source, RunTail) else None
        self.timeline = source if isinstance(source, Timeline) else source.timeline
        self.findings = RunFindings(self.timeline)
        self.is_shown = self.is_entered = False
        self.stop_training: Callable[[], None] | None = None
        self.backups = UpdateBackups()
        if isinstance(source, Watcher):
            self.record_with(source)

    def record_with(self, watcher: Watcher) -> None:
        """Take the figures from a watcher that writes to this timeline."""
        self.watcher, self.inspector = watcher, Inspector(watcher)
        finalize(self, watcher.close).atexit = False

    def collect(self) -> Timeline:
        """The timeline, with all that was still on its way from a GPU or from other processes."""
        if self.watcher:
            self.watcher.collect()
        if self.tail:
            self.tail.refresh()
        return self.timeline

    def inspect(self) -> Timeline:
        """Like `collect`, but it also runs the model for any closer look that is outstanding."""
        self.collect()
        if self.inspector:
            self.inspector.look_now()
        return self.timeline

    @property
    def failed_step(self) -> FailedStep | None:
        """The first step that gave NaN or infinity, if this process has recorded one."""
        return self.inspector.nonfinite.failed if self.inspector else None

    def is_of(self, model: nn.Module) -> bool:
        return self.watcher is not None and self.watcher.model() is unwrap(model)

    def close(self) -> None:
        if stop := self.stop_training:
            stop()
        if source := self.watcher or self.tail:
            source.close()
        self.collect().notify()


_recordings: WeakSet[Recording] = WeakSet()
_trackers: "WeakSet[RunTracker]" = WeakSet()
# The recordings of `wb.watch` with the objects that users got for them, the oldest first.
_held: dict[Recording, object] = {}


def start_recording(watcher: Watcher) -> Recording:
    """Make a watcher's recording, and tell the sessions of its model about it."""
    offer_recording(recording := Recording(watcher))
    return recording


def offer_recording(recording: Recording) -> None:
    _recordings.add(recording)
    for tracker in list(_trackers):
        tracker.offer(recording)


def position_of(recording: Recording | None) -> object:
    """A value that changes whenever a run starts or takes a step."""
    return recording and (id(recording), recording.timeline.steps)


def hold(recording: Recording, handle: object) -> None:
    """Keep a recording going without a variable, and release those that it replaces.

    One that is released goes on only if the user refers to it. None keeps its model alive.
    """
    _held.pop(recording, None)
    for old in list(_held):
        if old.watcher and recording.watcher and _replaces(recording.watcher, old.watcher):
            del _held[old]
            # A cell's output or a session would keep it recording for good.
            if old.is_shown and not old.is_entered:
                old.close()
    _held[recording] = handle
    if len(_held) > MAX_RUNS:
        del _held[next(iter(_held))]


def held_recordings(model: nn.Module | None) -> list[Recording]:
    """The held recordings of one model, or of all models, the oldest first."""
    return [recording for recording in _held if model is None or recording.is_of(model)]


def _replaces(new: Watcher, old: Watcher) -> bool:
    """Two watchers of one model coexist only if their optimisers train different parameters."""
    model = old.model()
    if model is None or model is not new.model():
        return model is None
    if not (old.optimizers and new.optimizers):
        return True
    trained = parameter_ids(*old.optimizers).intersection(map(id, model.parameters()))
    return not trained or not trained.isdisjoint(parameter_ids(*new.optimizers))


class RunTracker:
    """The latest run of a session's model and the one before it, whoever started them."""

    def __init__(self, holder: Setup, on_start: Callable[[Recording], None]) -> None:
        self.latest: Recording | None = None
        self.previous: Recording | None = None
        # The latest run's first step after the last change, by an edit or by other code.
        self.edited_at = 0
        # The run's position when the weights were last read, and their digest.
        self._weights: tuple[object, int] | None = None
        self._holder, self._on_start = holder, on_start
        # The user's watches that were open when a loop of ours ended, with their steps then.
        self._overtaken: dict[Recording, int] = {}
        _trackers.add(self)
        live = [recording for recording in _recordings if recording.timeline.is_live]
        for recording in dict.fromkeys([*held_recordings(holder.model), *live]):
            self.offer(recording)

    @property
    def optimizer(self) -> Optimizer | None:
        """The optimiser of the latest run."""
        return self.latest.watcher.optimizer if self.latest and self.latest.watcher else None

    def offer(self, recording: Recording) -> None:
        """Make the recording the latest, if it is of this model."""
        if recording.is_of(self._holder.model):
            if self.latest and self.latest is not recording and self.latest.timeline.steps:
                self.previous = self.latest
            self.latest, self.edited_at, recording.is_shown = recording, 0, True
            self._overtaken, self._weights = {}, None
            self._on_start(recording)

    def note_end(self) -> None:
        self._overtaken = {r: r.timeline.steps for r in held_recordings(self._holder.model)}

    def check_for_steps(self) -> None:
        """Go back to a watch of the user's own loop, if that loop has gone on after ours."""
        for recording, steps in self._overtaken.items():
            if recording.timeline.steps > steps and recording is not self.latest:
                self.offer(recording)

    def is_outdated(self, timeline: Timeline) -> bool:
        """Whether the model has changed since a run's latest step."""
        is_latest = self.latest is not None and self.latest.timeline is timeline
        return not is_latest or self.edited_at >= timeline.steps

    def check_weights(self) -> None:
        """A change of the weights without a step of the run is the work of other code."""
        if self.latest and not self.is_outdated(timeline := self.latest.timeline):
            position = position_of(self.latest)
            if not self._weights or self._weights[0] != position:
                self._weights = position, self._holder.digest(thorough=True).weights
            elif self._weights[1] != self._holder.digest().weights:
                self.edited_at = timeline.steps

    def note_edit(self, summary: str) -> None:
        """Mark an edit in the latest run's charts."""
        if self.latest and (watcher := self.latest.watcher):
            self.edited_at = watcher.timeline.steps
            if watcher.timeline.is_live and not self.latest.stop_training:  # A loop marks its own.
                watcher.mark(summary)
