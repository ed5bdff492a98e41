"""Decides which steps are recorded, and when their readings are reduced to records."""

from collections.abc import Callable, Container, Iterable
from numbers import Integral
from time import perf_counter
from typing import Literal

from torch import Tensor

from workbench.errors import TableError
from workbench.monitoring.device_timer import DeviceTimer
from workbench.monitoring.readings import keeps_readings

Every = int | Literal["auto"]

# The share of the time that may go to recording. What cannot be timed, such as torch's calling
# of the hooks and the caches that they disturb, comes on top.
_BUDGET = 0.008
# Until records have taken this many seconds, they come ten times as often. A short run would
# otherwise have only its first.
_HEAD_START = 0.015
# Reducing a step's readings takes half as long if that code has just run. So at a fixed interval,
# and after a run's first records, up to so many are reduced together, or so many seconds' worth.
_FIRST_RECORDS, _BATCH_SIZE, _BATCH_SECONDS = 64, 16, 0.25


class RecordingSchedule:
    """Records every n-th step or, with "auto", as many as a small share of the time allows.

    A record costs the host's time or a GPU's, whichever is longer. A GPU's is known only some steps
    later, and until then no further record is due.
    """

    def __init__(self, every: Every) -> None:
        if every != "auto" and not (isinstance(every, Integral) and int(every) > 0):
            raise TableError(f'every is "auto" or a whole number of steps above 0, not {every!r}.')
        self._every = every
        # The seconds that the record under way has taken so far.
        self.spent = self._total = 0.0
        self.timer = DeviceTimer()
        # The latest record's timer while that still runs, its seconds so far, and its budget.
        self._unsettled: tuple[DeviceTimer, float, float] | None = None
        self._next_step, self._next_time = 0, 0.0
        # Steps that `every="auto"` records whatever they cost.
        self.wanted: Container[int] = ()
        # Several processes must record the same steps, and their clocks differ. Given the step just
        # recorded and a proposal for the next, this gives the one that they all take.
        self.agree: Callable[[int, int], int] | None = None
        self._last = -1, perf_counter()
        self._reduced, self._reduced_at = 0, 0.0

    def time_devices_of(self, parameters: Iterable[Tensor]) -> None:
        if self._every == "auto":
            devices = {parameter.device for parameter in parameters if not parameter.is_cpu}
            self.timer.devices = list(filter(keeps_readings, devices))

    def is_due(self, step: int) -> bool:
        if self._every != "auto":
            return step >= self._next_step
        if self.agree:
            is_due = step >= self._next_step
        else:
            is_due = self._is_settled() and perf_counter() >= self._next_time
        return is_due or step in self.wanted

    def recorded(self, step: int) -> None:
        if self._every == "auto":
            budget = _BUDGET * (10 if self._total < _HEAD_START else 1)
            timer = self.timer.split()
            self.spent = max(self.spent, timer.seconds())
            self._unsettled = None if timer.is_complete else (timer, self.spent, budget)
            now, pause = perf_counter(), self.spent / budget
            if self.agree:
                rate = (step - self._last[0]) / (now - self._last[1])
                self._next_step = self.agree(step, step + 1 + int(pause * rate))
            self._next_time, self._last = now + pause, (step, now)
            self._total += self.spent
        else:
            self._next_step = (step // self._every + 1) * self._every
        self.spent = 0.0

    def start_reduction(self, waiting: int, *, at_once: bool) -> bool:
        """Whether to reduce the steps that wait now. If so, they count as reduced."""
        now = perf_counter()
        is_batched = self._every != "auto" and self._reduced >= _FIRST_RECORDS and not at_once
        if is_batched and waiting < _BATCH_SIZE and now < self._reduced_at + _BATCH_SECONDS:
            return False
        self._reduced, self._reduced_at = self._reduced + waiting, now
        return True

    def hurry(self) -> None:
        """With "auto", record the next step, since something has happened that it should show."""
        self._next_time, self._unsettled = 0.0, None

    def _is_settled(self) -> bool:
        """Puts the next record off by what the devices have turned out to need beyond the host."""
        if self._unsettled:
            timer, counted, budget = self._unsettled
            extra = max(timer.seconds() - counted, 0.0)
            if timer.is_complete:
                self._next_time += extra / budget
                self._total += extra
                self._unsettled = None
        return self._unsettled is None
