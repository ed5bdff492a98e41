"""Runs a training loop in a thread, with pause, step and stop."""

import threading
from collections.abc import Callable
from typing import Literal

from workbench.training.loop import Training, describe

State = Literal["running", "paused", "ended"]


class TrainingThread:
    """A thread that trains. An error in a step pauses it, so the user can fix it and resume."""

    def __init__(self, training: Training, changed: Callable[[], None], *, paused: bool) -> None:
        """`changed` is called in the thread whenever it has paused or ended by itself."""
        self.training = training
        self.state: State = "paused" if paused else "running"
        # Why it last paused or ended, if that was not as planned.
        self.fault: str | None = None
        self.was_stopped = False
        self._changed = changed
        self._steps_requested = 0
        self._condition = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="workbench-training", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def resume(self) -> None:
        self._set_state("running")

    def pause(self) -> None:
        self._set_state("paused")

    def step(self) -> None:
        self._set_state("paused", steps=self._steps_requested + 1)

    def stop(self) -> None:
        with self._condition:
            self.was_stopped = self.state != "ended"
            self._condition.notify()

    def _set_state(self, state: State, steps: int = 0) -> None:
        with self._condition:
            if self.state != "ended":
                self.state, self._steps_requested, self.fault = state, steps, None
                self._condition.notify()

    def _run(self) -> None:
        try:
            while self._wait_for_work() and self._advance():
                pass
        finally:
            self.training.close()
            self.state = "ended"
            self._changed()

    def _wait_for_work(self) -> bool:
        with self._condition:
            self._condition.wait_for(
                lambda: self.was_stopped or self.state == "running" or self._steps_requested
            )
            return not self.was_stopped

    def _advance(self) -> bool:
        before = self.training.steps
        if self._steps_requested:
            self.training.record_next()
        try:
            if not self.training.advance():
                return False
        except Exception as error:
            # Only its text is kept: its traceback would hold the memory that may have run out.
            with self._condition:
                self.state, self._steps_requested, self.fault = "paused", 0, describe(error)
            if not self.training.can_continue:
                self.training.note_end(error)
                return False
        with self._condition:
            has_stepped = self.training.steps > before
            self._steps_requested = max(self._steps_requested - has_stepped, 0)
            is_paused = self.state == "paused" and not self._steps_requested
        if is_paused:
            self._changed()
        return True
