"""Tells whether the figures of a training run still describe the model."""

from weakref import ref

from torch import nn

from workbench._torch import version_of
from workbench.monitoring.timeline import Timeline


class FiguresAge:
    """Remembers the parameters as of a run's latest step, without keeping them alive."""

    def __init__(self) -> None:
        self._step: tuple[ref[Timeline], int] | None = None
        # It is None once the model has changed.
        self._parameters: list[tuple[int, int]] | None = None

    def is_outdated(self, timeline: Timeline) -> bool:
        return self._parameters is None and self._step == (ref(timeline), timeline.steps)

    def check(self, timeline: Timeline, model: nn.Module) -> None:
        """A change without a step of the run is the work of other code."""
        parameters = [(id(parameter), version_of(parameter)) for parameter in model.parameters()]
        if self._step != (step := (ref(timeline), timeline.steps)):
            self._step, self._parameters = step, parameters
        elif parameters != self._parameters:
            self._parameters = None

    def outdate(self, timeline: Timeline) -> None:
        self._step, self._parameters = (ref(timeline), timeline.steps), None
