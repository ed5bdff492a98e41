"""Runs a training loop in a thread, with pause, step and stop."""

import threading
from collections.abc import Callable
from typing import Literal

from workbench.training.loop import Training, describe

State = Literal["running", "paused", "ended"]


class Background:
    """An error in a step pauses it, so that the user can mend the model and go on."""

    def __init__(self, training: Training, changed: Callable[[], None], *, paused: bool) -> None:
        """`changed` is called in the thread whenever it has paused or ended by itself."""
        self.training = training
        self.state: State = "paused" if paused else "running"
        # Why it last paused or ended, if that was not as planned.
        self.fault: str | None = None
        self.was_stopped = False
        self._changed = changed
        self._steps_owed = 0
        self._orders = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="workbench-training", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def resume(self) -> None:
        self._order("running")

    def pause(self) -> None:
        self._order("paused")

    def step(self) -> None:
        self._order("paused", steps=self._steps_owed + 1)

    def stop(self) -> None:
        with self._orders:
            self.was_stopped = self.state != "ended"
            self._orders.notify()

    def _order(self, state: State, steps: int = 0) -> None:
        with self._orders:
            if self.state != "ended":
                self.state, self._steps_owed, self.fault = state, steps, None
                self._orders.notify()

    def _run(self) -> None:
        try:
            while self._wait_for_work() and self._advance():
                pass
        finally:
            self.training.close()
            self.state = "ended"
            self._changed()

    def _wait_for_work(self) -> bool:
        with self._orders:
            self._orders.wait_for(
                lambda: self.was_stopped or self.state == "running" or self._steps_owed
            )
            return not self.was_stopped

    def _advance(self) -> bool:
        before = self.training.steps
        if self._steps_owed:
            self.training.record_next()
        try:
            if not self.training.advance():
                return False
        except Exception as error:
            # Only its text is kept: its traceback would hold the memory that may have run out.
            with self._orders:
                self.state, self._steps_owed, self.fault = "paused", 0, describe(error)
            if not self.training.can_go_on:
                self.training.note_end(error)
                return False
        with self._orders:
            has_stepped = self.training.steps > before
            self._steps_owed = max(self._steps_owed - has_stepped, 0)
            is_resting = self.state == "paused" and not self._steps_owed
        if is_resting:
            self._changed()
        return True
