"""A forward pass's readings, while it is not yet known whether it belongs to a training step."""

import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from workbench.monitoring.compiled import CompiledCall
from workbench.monitoring.readings import Reading, Values, read


class ArrivedGradient(NamedTuple):
    """The gradient of an output, as a backward pass delivered it."""

    # The backward pass that brought the gradient.
    task: int
    reading: Reading
    # The gradient itself, where the graph is retained for another loss or was before.
    tensor: Tensor | None


@dataclass(slots=True, eq=False)
class RecordedOutput:
    """The readings of one tensor. A container that returns its child's tensor shares them."""

    value: Reading
    is_hooked: bool = False
    # It does not count until its backward pass turns out to have filled in the weights' gradients.
    arrival: ArrivedGradient | None = None
    gradient: Reading | None = None
    total: Tensor | None = None

    def has_arrived_since(self, task: int) -> bool:
        """Whether this backward pass brought a gradient, or a checkpoint's later pass within it."""
        return self.arrival is not None and self.arrival.task >= task

    def count_arrival(self) -> None:
        assert self.arrival
        (_, self.gradient, tensor), self.arrival = self.arrival, None
        if self.total is not None and tensor is not None:
            self.gradient = read(tensor := self.total + tensor)
        self.total = tensor


class RecordedCall(NamedTuple):
    """The outputs of one call of a row and, for an activation, its units' counts."""

    path: str
    outputs: list[RecordedOutput]
    units: tuple[Values, int] | None


class GraphToken:
    """Only the autograd graph holds this, so a backward pass can come only while it is alive."""


@dataclass(eq=False)
class PendingPass:
    """One forward pass. It is confirmed when a backward pass that trains has come through it."""

    is_training: bool
    calls: list[RecordedCall] = field(default_factory=list)
    seen: dict[int, tuple[weakref.ref[Tensor], int, RecordedOutput]] = field(default_factory=dict)
    token: weakref.ref[GraphToken] | None = None
    is_confirmed: bool = False
    # The calls whose rows were hidden, each with its position among `calls`.
    compiled: list[tuple[int, CompiledCall]] = field(default_factory=list)

    def outputs(self) -> list[RecordedOutput]:
        return [output for call in self.calls for output in call.outputs]
