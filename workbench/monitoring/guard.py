"""Keeps an error in the recorder from stopping the user's training."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Any

from workbench.errors import first_line
from workbench.monitoring.schedule import RecordingSchedule

_MAX_NOTES = 50


class Guard:
    """Runs the recorder's work, times it for the schedule, and turns its errors into notes."""

    def __init__(self, schedule: RecordingSchedule, notes: list[str]) -> None:
        self._schedule, self._notes = schedule, notes

    def run(self, work: Callable[..., object], *arguments: Any) -> None:
        """Do some of the work, and count its time."""
        start, timer = perf_counter(), self._schedule.timer
        try:
            if timer.devices:
                starts = timer.start()
                work(*arguments)
                timer.stop(starts)
            else:
                work(*arguments)
        except Exception as error:
            self.failed(error)
        self._schedule.spent += perf_counter() - start

    def protect(self, work: Callable[..., object], *arguments: Any) -> None:
        """Do work whose cost does not depend on how often steps are recorded."""
        try:
            work(*arguments)
        except Exception as error:
            self.failed(error)

    def failed(self, error: Exception) -> None:
        self.note(f"Some figures are missing. {type(error).__name__}: {first_line(error)}")

    def note(self, text: str, *, warn: bool = True) -> None:
        """Add a note on what is not recorded and why, unless the run has it already."""
        if text not in self._notes and len(self._notes) < _MAX_NOTES:
            self._notes.append(text)
            if warn:
                with suppress(Warning):  # Under -W error it would stop the training.
                    warnings.warn(f"wb.watch: {text}", stacklevel=2)
