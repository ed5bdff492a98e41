"""Decides which steps are recorded."""

from numbers import Integral
from time import perf_counter
from typing import Literal

from workbench.rows.errors import TableError

Every = int | Literal["auto"]

# The share of the time that may go to recording. What cannot be timed, such as torch's calling
# of the hooks and the caches that they disturb, comes on top.
_BUDGET = 0.008


class Pace:
    def __init__(self, every: Every) -> None:
        if every != "auto" and not (isinstance(every, Integral) and int(every) > 0):
            raise TableError(f'every is "auto" or a whole number of steps above 0, not {every!r}.')
        self._every = every
        # The seconds that the record under way has taken so far.
        self.spent = 0.0
        self._next_step, self._next_time = 0, 0.0

    def is_due(self, step: int) -> bool:
        return step >= self._next_step and perf_counter() >= self._next_time

    def recorded(self, step: int) -> None:
        if self._every == "auto":
            self._next_time = perf_counter() + self.spent / _BUDGET
        else:
            self._next_step = (step // self._every + 1) * self._every
        self.spent = 0.0

    def hurry(self) -> None:
        """Something has happened that the next step should show, if the choice is ours."""
        self._next_time = 0.0
