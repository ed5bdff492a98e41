"""A forward pass's readings, while it is not yet known whether it belongs to a training step."""

import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from workbench.monitoring.readings import Reading, Values, read


class Arrival(NamedTuple):
    # The backward pass that brought the gradient.
    task: int
    reading: Reading
    # The gradient itself, where the graph is retained for another loss or was before.
    tensor: Tensor | None


@dataclass(slots=True, eq=False)
class Output:
    """A container that returns its child's tensor shares this with the child."""

    value: Reading
    is_tapped: bool = False
    # It does not count until its backward pass turns out to have filled in the weights' gradients.
    arrival: Arrival | None = None
    gradient: Reading | None = None
    total: Tensor | None = None

    def has_arrived_since(self, task: int) -> bool:
        """A checkpoint's own backward pass has a later number than the one that it is in."""
        return self.arrival is not None and self.arrival.task >= task

    def count_arrival(self) -> None:
        assert self.arrival
        (_, self.gradient, tensor), self.arrival = self.arrival, None
        if self.total is not None and tensor is not None:
            self.gradient = read(tensor := self.total + tensor)
        self.total = tensor


class Call(NamedTuple):
    path: str
    outputs: list[Output]
    units: tuple[Values, int] | None


class Token:
    """Only the autograd graph holds this, so that it tells whether a backward pass may yet come."""


@dataclass(eq=False)
class Pending:
    is_training: bool
    calls: list[Call] = field(default_factory=list)
    seen: dict[int, tuple[weakref.ref[Tensor], int, Output]] = field(default_factory=dict)
    token: weakref.ref[Token] | None = None
    is_confirmed: bool = False

    def outputs(self) -> list[Output]:
        return [output for call in self.calls for output in call.outputs]
