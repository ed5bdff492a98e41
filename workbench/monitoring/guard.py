"""Stands between the recorder's work and the training, which must never fail because of it."""

import warnings
from collections.abc import Callable
from time import perf_counter
from typing import Any

from workbench.errors import first_line
from workbench.monitoring.schedule import RecordingSchedule

_MAX_NOTES = 50


class Guard:
    def __init__(self, pace: RecordingSchedule, notes: list[str]) -> None:
        self._pace, self._notes = pace, notes

    def run(self, work: Callable[..., object], *arguments: Any) -> None:
        """Do some of the work, and count its time."""
        start = perf_counter()
        try:
            work(*arguments)
        except Exception as error:
            self.note(f"Some figures are missing. {type(error).__name__}: {first_line(error)}")
        self._pace.spent += perf_counter() - start

    def note(self, text: str, *, warn: bool = True) -> None:
        """Say once what is not recorded, and why."""
        if text not in self._notes and len(self._notes) < _MAX_NOTES:
            self._notes.append(text)
            if warn:
                warnings.warn(f"wb.watch: {text}", stacklevel=2)
