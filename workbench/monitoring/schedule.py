"""Decides which steps are recorded."""

from collections.abc import Callable, Container
from numbers import Integral
from time import perf_counter
from typing import Literal

from workbench.errors import TableError

Every = int | Literal["auto"]

# The share of the time that may go to recording. What cannot be timed, such as torch's calling
# of the hooks and the caches that they disturb, comes on top.
_BUDGET = 0.008
# Until records have taken this many seconds, they come ten times as often. A short run would
# otherwise have only its first.
_HEAD_START = 0.015


class RecordingSchedule:
    """Records every n-th step or, with "auto", as many as a small share of the time allows."""

    def __init__(self, every: Every) -> None:
        if every != "auto" and not (isinstance(every, Integral) and int(every) > 0):
            raise TableError(f'every is "auto" or a whole number of steps above 0, not {every!r}.')
        self._every = every
        # The seconds that the record under way has taken so far.
        self.spent = self._total = 0.0
        self._next_step, self._next_time = 0, 0.0
        # Steps that `every="auto"` records whatever they cost.
        self.wanted: Container[int] = ()
        # Several processes must record the same steps, and their clocks differ. Given the step just
        # recorded and a proposal for the next, this gives the one that they all take.
        self.agree: Callable[[int, int], int] | None = None
        self._last = -1, perf_counter()

    def is_due(self, step: int) -> bool:
        if self._every != "auto":
            return step >= self._next_step
        is_due = step >= self._next_step if self.agree else perf_counter() >= self._next_time
        return is_due or step in self.wanted

    def recorded(self, step: int) -> None:
        if self._every == "auto":
            budget = _BUDGET * (10 if self._total < _HEAD_START else 1)
            now, pause = perf_counter(), self.spent / budget
            if self.agree:
                rate = (step - self._last[0]) / (now - self._last[1])
                self._next_step = self.agree(step, step + 1 + int(pause * rate))
            self._next_time, self._last = now + pause, (step, now)
            self._total += self.spent
        else:
            self._next_step = (step // self._every + 1) * self._every
        self.spent = 0.0

    def hurry(self) -> None:
        """With "auto", record the next step, since something has happened that it should show."""
        self._next_time = 0.0
