"""The interface through which an analysis follows a pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn

from workbench.execution.operations import Operation

if TYPE_CHECKING:
    from workbench.execution.recorder import Recorder


class Site(NamedTuple):
    """A place in a pass: a row or an operation, and which of its calls, counting from 0."""

    path: str
    call: int = 0


class RowCall(NamedTuple):
    """One call of a row. `input` is the shape of what it got, and `caller` the call around it.

    In a pass with operations, those are rows too. Their `module` is their owner's.
    """

    path: str
    number: int
    module: nn.Module
    input: Any
    caller: "RowCall | None"
    operation: Operation | None = None

    @property
    def row(self) -> str:
        """The path in the table: an operation's owner, or else its own."""
        return self.operation.owner if self.operation else self.path

    @property
    def site(self) -> Site:
        return Site(self.path, self.number)


@dataclass
class Execution:
    """One pass of a model. `run` fills it in as the pass goes on, and returns it."""

    model: nn.Module
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    # The calls under way, the outermost first. After an error, the last is where it arose.
    stack: list[RowCall] = field(default_factory=list)
    output: Any = None
    loss: Tensor | None = None
    # The copies that stood in for the model's parameters, by path, with their gradients.
    parameters: dict[str, nn.Parameter] = field(default_factory=dict)
    # Tensors from outside the model whose `.grad` backward may fill. Others' stay as they are.
    leaves: list[Tensor] = field(default_factory=list)
    # The operations of a pass on fake or recorded tensors.
    recorder: "Recorder | None" = None

    @property
    def running(self) -> str | None:
        """The path of the row whose own code is running, if any is."""
        return self.stack[-1].path if self.stack else None


class Observer:
    """Follows a pass. An analysis overrides the methods that it needs, and is given to `run`."""

    def around_pass(self, execution: Execution) -> AbstractContextManager[Any]:
        """A context around all of the pass: copying the inputs, forward, the loss and backward."""
        return nullcontext()

    def around_forward(self, execution: Execution) -> AbstractContextManager[Any]:
        """A context around the model's call alone. The arguments are ready by then."""
        return nullcontext()

    def enter(self, call: RowCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A row is about to run. Return a value to skip the row, and have that as its output."""
        return None

    def leave(self, call: RowCall, output: Any) -> Any:
        """A row has returned. Later rows may overwrite the output in place, so copy what counts.

        Return a value to have the pass go on with that instead.
        """

    def rerun(self, module: nn.Module) -> None:
        """A row is about to run after the forward pass, as a checkpoint's rows do in backward."""

    def end_rerun(self, module: nn.Module) -> None:
        """That row has returned, or the checkpoint has stopped it because it has all it needs."""


class CallValues(NamedTuple):
    """What a `Collector` has kept of one call."""

    call: RowCall
    input: Any
    output: Any


class Collector(Observer):
    """Keeps `read` of each call's `(args, kwargs)` and of its output, in the order of return."""

    def __init__(self, read: Callable[[Any], Any] = lambda value: value) -> None:
        self.calls: list[CallValues] = []
        self._read = read
        self._inputs: dict[Site, Any] = {}

    def enter(self, call: RowCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._inputs[call.site] = self._read((args, kwargs))

    def leave(self, call: RowCall, output: Any) -> None:
        self.calls.append(CallValues(call, self._inputs.pop(call.site), self._read(output)))
