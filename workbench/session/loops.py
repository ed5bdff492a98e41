"""The training loops of this process. A model has at most one, whichever bench started it."""

import logging
import threading
from time import perf_counter
from typing import Any, Protocol
from uuid import uuid4
from weakref import WeakSet

import torch
from torch import nn

from workbench.editing.checksums import has_plain_values
from workbench.editing.edits.draft import in_place_listeners
from workbench.errors import TableError
from workbench.execution.isolation import devices_of
from workbench.execution.snapshot import stored_tensors
from workbench.model import interrupts
from workbench.model.lock import model_lock
from workbench.model.read import unwrap
from workbench.session.cells import CellGate
from workbench.session.runs import start_recording
from workbench.session.view import Progress, State
from workbench.training.data import with_own_iterator
from workbench.training.loop import Training, describe
from workbench.training.settings import Settings

# Progress is announced after this many seconds, or after this multiple of the time that it took.
_LEAST_GAP, _GAP_FACTOR = 0.5, 100


class Observer(Protocol):
    """Is told when any loop has started, advanced, paused or ended, in any thread."""

    def loop_changed(self, loop: "Loop", *, has_halted: bool) -> None: ...


class Loop:
    """A training that is under way. It stays in this module's list until it has ended."""

    def __init__(self, training: Training, state: State) -> None:
        self.training, self.id = training, uuid4().hex
        self.recording = start_recording(training.watcher)
        self.recording.stop_training, self.recording.backups = self.stop_and_wait, training.backups
        self._state, self._error = state, ""
        self._is_stopping, self._due = False, 0.0
        self._thread, self._has_ended = threading.current_thread(), threading.Event()
        training.watcher.timeline.listeners.append(self._stepped)

    @property
    def progress(self) -> Progress:
        training = self.training
        place = training.epoch + 1, training.total
        is_in_cell = self._state == "fitting" and self._thread is threading.main_thread()
        timeline = training.watcher.timeline
        return Progress(self._state, timeline, self.id, *place, self._error, is_in_cell)

    def run(self) -> None:
        """Train in this thread. The caller then calls `end`."""
        self.training.finish(lambda: self._is_stopping)

    def stop(self) -> None:
        """End after the step that is under way."""
        with lock:
            self._is_stopping = True
            lock.notify_all()

    def forget_error(self) -> None:
        """An edit may have cured it. If not, the next step brings it back."""
        self._error = ""

    def stop_and_wait(self) -> None:
        self.stop()
        if self._thread is not threading.current_thread():
            self._has_ended.wait()

    def announce(self, *, has_halted: bool = False) -> None:
        start = perf_counter()
        for observer in observers():
            try:
                observer.loop_changed(self, has_halted=has_halted)
            except Exception:  # The training matters more than its picture.
                logging.getLogger(__name__).exception("The training's state could not be shown.")
        end = perf_counter()
        self._due = end + max(_LEAST_GAP, 0 if has_halted else _GAP_FACTOR * (end - start))

    def _stepped(self) -> None:
        if perf_counter() >= self._due:
            self.announce()

    @model_lock()
    @interrupts.deferred()
    def end(self) -> None:
        try:
            self.training.close()
        finally:
            self.training.watcher.timeline.listeners.remove(self._stepped)
            self.recording.stop_training = None
            with lock:
                self._state = "done" if self.training.is_complete else "stopped"
                self._error = self.training.cause_of_end or self._error
                _loops.remove(self)
            self.announce(has_halted=True)
            gate.remove(self)
            self._has_ended.set()


class BackgroundLoop(Loop):
    """Trains in its own thread, between cells. An error in a step pauses it, for a fix."""

    def __init__(self, training: Training, state: State) -> None:
        super().__init__(training, state)
        self.is_busy, self._is_in_step, self._steps_requested = False, False, 0
        self._thread = threading.Thread(target=self.run, name="workbench-training", daemon=True)

    @property
    def progress(self) -> Progress:
        progress = super().progress
        is_halting = self._state == "paused" or (self._state == "running" and self._is_stopping)
        if is_halting and self._is_in_step:
            return progress._replace(state="finishing")
        return progress._replace(state="held") if self.is_held else progress

    @property
    def is_held(self) -> bool:
        return self._state == "running" and gate.is_closed

    @property
    def devices(self) -> set[torch.device]:
        return devices_of(self.training.model.modules())

    def start(self) -> None:
        gate.add(self)
        self._thread.start()

    def resume(self) -> None:
        self._request("running", 0)

    def pause(self) -> None:
        self._request("paused", 0)

    def step(self) -> None:
        self._request("paused", self._steps_requested + 1)

    def stop(self) -> None:
        super().stop()
        if self._is_in_step:
            self.announce()

    def run(self) -> None:
        try:
            while self._wait_for_work() and self._advance():
                pass
        finally:
            self.end()

    def _request(self, state: State, steps: int) -> None:
        with lock:
            if self in _loops:
                self._state, self._steps_requested, self._error = state, steps, ""
                lock.notify_all()
        self.announce()

    def _wait_for_work(self) -> bool:
        def may_step() -> bool:
            return not gate.is_closed and (self._state == "running" or self._steps_requested > 0)

        with lock:
            self.is_busy = False
            lock.notify_all()
            lock.wait_for(lambda: self._is_stopping or may_step())
            self.is_busy, self._is_in_step = True, not self._is_stopping
            return self._is_in_step

    def _advance(self) -> bool:
        before = self.training.steps
        if self._steps_requested:
            self.announce()
            self.training.record_next()
        try:
            if not self.training.advance():
                return False
        except Exception as error:
            if not self.training.can_continue:
                self.training.note_end(error)
                return False
            # Only its text is kept: its traceback would hold the memory that may have run out.
            with lock:
                self._state, self._steps_requested, self._error = "paused", 0, describe(error)
        with lock:
            has_stepped = self.training.steps > before
            self._steps_requested = max(self._steps_requested - has_stepped, 0)
            is_paused = self._state == "paused" and not self._steps_requested
            self._is_in_step = False
        if is_paused:
            self.announce(has_halted=True)
        return True


# It guards the list and the loops' states. Its holder never waits for the model's lock.
lock = threading.Condition()
gate = CellGate(lock)
_loops: list[Loop] = []
_observers: WeakSet[Observer] = WeakSet()


def observe(observer: Observer) -> None:
    with lock:
        _observers.add(observer)


def observers() -> list[Observer]:
    with lock:
        return list(_observers)


@model_lock()
def begin(model: nn.Module, data: Any, settings: Settings, state: State = "fitting") -> Loop:
    """Set a model's loop up. The caller runs one that is "fitting", and any other has a thread."""
    require_idle(model)
    if state == "fitting":
        loop = Loop(Training(model, data, settings), state)
    else:
        loop = BackgroundLoop(Training(model, with_own_iterator(data), settings), state)
    with lock:
        _loops.append(loop)
    if isinstance(loop, BackgroundLoop):
        loop.start()
    loop.announce()
    return loop


def require_idle(model: nn.Module) -> None:
    if loop_of(model):
        raise TableError(
            "The model is training already, or one that shares its weights is. Press Stop first.",
            hint="In Python, wb.Workbench(model).close() stops it.",
        )


def loop_of(model: nn.Module) -> Loop | None:
    """The loop that changes any of the model's weights."""
    return next((loop for loop in list(_loops) if _overlap(loop.training.model, model)), None)


def follow_edit(old: nn.Module, new: nn.Module, summary: str) -> None:
    """Let the loops go on with what an edit has left. `new` is not `old` if the root is new."""
    for loop in list(_loops):
        if _overlap((training := loop.training).model, old):
            is_replaced = new is not old and unwrap(training.model) is unwrap(old)
            training.follow(new if is_replaced else training.model)
            training.watcher.mark(summary)
            loop.forget_error()
            loop.announce()


in_place_listeners.append(lambda model, report: follow_edit(model, model, report.summary))


def _overlap(one: nn.Module, other: nn.Module) -> bool:
    """Whether one is a part of the other, or they share a tensor or its memory."""
    one, other = unwrap(one), unwrap(other)
    if one in other.modules() or other in one.modules():
        return True
    return not _memory_of(one).isdisjoint(_memory_of(other))


def _memory_of(model: nn.Module) -> set[int]:
    tensors = stored_tensors(model.modules())
    return {(has_plain_values(tensor) and tensor.data_ptr()) or id(tensor) for tensor in tensors}
