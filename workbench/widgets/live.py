"""Redraws the charts of a run as it goes, at a rate that costs the training little time."""

import logging
from collections.abc import Callable
from time import perf_counter

from workbench.monitoring.timeline import Timeline
from workbench.session.runs import Recording
from workbench.widgets import ui

_LEAST_GAP = 0.5
# The wait after a redraw, as a multiple of the time that it took.
_GAP_FACTOR = 40


class Feed:
    """Calls `draw` in the training thread, since no other thread runs while a cell does."""

    def __init__(self, draw: Callable[[], None]) -> None:
        self._draw = draw
        self._run: Recording | None = None
        self._due = 0.0
        self._drawn: object = None

    @property
    def timeline(self) -> Timeline | None:
        """What has been recorded so far, without waiting for a GPU."""
        return self._run.timeline if self._run else None

    def follow(self, run: Recording | None) -> None:
        if self.timeline:
            self.timeline.listeners.remove(self._stepped)
        self._run, self._due, self._drawn = run, 0.0, None
        if self.timeline:
            self.timeline.listeners.append(self._stepped)
        if run and run.tail:
            run.tail.start_polling()

    def catch_up(self) -> None:
        """Draw what has come since the last time, if anything has."""
        if self._run and _progress(self._run.collect()) != self._drawn:
            self._redraw()

    def _stepped(self) -> None:
        if self.timeline and (perf_counter() >= self._due or not self.timeline.is_live):
            try:
                if _progress(self.timeline) != self._drawn:
                    self._redraw()
            except Exception:  # The training matters more than its picture.
                logging.getLogger(__name__).exception("A chart could not be drawn.")
                self._due = perf_counter() + 60

    def _redraw(self) -> None:
        start, self._drawn = perf_counter(), self.timeline and _progress(self.timeline)
        self._draw()
        end = perf_counter()
        self._due = end + max(_LEAST_GAP, _GAP_FACTOR * (end - start))


def _progress(timeline: Timeline) -> object:
    logged = [series.points[-1] for series in timeline.metrics.values()]
    return timeline.steps, timeline.records[-1:], timeline.marks[-1:], timeline.is_live, logged


class StepSlider:
    """Chooses the step that is shown. At its right end, it follows the run."""

    def __init__(self, moved: Callable[[], None]) -> None:
        # It is None while the slider follows the run.
        self.step: int | None = None
        self._moved, self._filling = moved, False
        self._slider = ui.IntSlider(max=0, readout=False, continuous_update=False)
        self._slider.tooltip = "The step that is shown. At the right end it follows the run."
        self._slider.observe(self._chosen, "value")
        self._label = ui.HTML()
        self.widget = ui.HBox([self._label, self._slider]).add_class("wb-steps")

    @property
    def position(self) -> int:
        """The step at which the handle stands."""
        return int(self._slider.value)

    def show(self, timeline: Timeline) -> None:
        record = timeline.nearest(self.step)
        # In steps and not in records, so that a drag still fits when the history has thinned.
        last = max(timeline.steps - 1, record.step if record else 0)
        self._filling = True
        with self._slider.hold_sync():
            self._slider.max = last
            self._slider.value = last if self.step is None else self.step
        self._filling = False
        label = f"Step {self.position:,}" if record or timeline.steps else "No step yet"
        if record and record.step != self.position:
            label += f" <span>statistics of {record.step:,}</span>"
        elif record and self.step is None:
            label += " <span>the last, from 0</span>"
        self._label.value = label

    def _chosen(self, change: dict[str, int]) -> None:
        if not self._filling:
            self.step = None if change["new"] >= self._slider.max else change["new"]
            self._moved()
