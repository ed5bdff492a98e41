"""Cuts a training step into segments, in each of which one row's own code is running."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from workbench import _torch
from workbench.execution.autograd_graph import NodeOwners, walk
from workbench.execution.observers import RowCall
from workbench.execution.operations import Operation

# "recompute" is a checkpoint's part of the backward pass, and "idle" is Workbench's own work.
Phase = Literal["forward", "backward", "recompute", "optimizer", "idle"]


class Segment(NamedTuple):
    """A stretch of a step. The loss and the optimiser belong to the root."""

    phase: Phase
    path: str = ""

    @property
    def reported_phase(self) -> Phase:
        return "backward" if self.phase == "recompute" else self.phase


class Segmenter(NodeOwners):
    """Lists a step's segments, and calls `mark` as each one begins.

    In the backward pass, the running row is the one that made the running autograd node.
    """

    def __init__(self, mark: Callable[[], None]) -> None:
        super().__init__()
        self.segments: list[Segment] = []
        self.operations: dict[str, Operation] = {}
        # By path, how many calls a row has made.
        self.calls_made: Counter[str] = Counter()
        self._mark = mark
        self._module_paths: dict[int, str] = {}
        self._interrupted: list[Segment] = []

    def begin(self, phase: Phase, path: str = "") -> None:
        self.segments.append(Segment(phase, path))
        self._mark()

    def enter(self, call: RowCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().enter(call, args, kwargs)
        if call.operation:
            self.operations[call.path] = call.operation
        else:
            self._module_paths.setdefault(id(call.module), call.path)
        if call.caller:
            self.calls_made[call.caller.path] += 1
        self.begin("forward", call.path)

    def leave(self, call: RowCall, output: Any) -> None:
        self.begin("forward", call.caller.path if call.caller else "")
        super().leave(call, output)

    def rerun(self, module: nn.Module) -> None:
        """What a checkpoint computes again is part of those rows' backward pass."""
        self._interrupted.append(current := self.segments[-1])
        phase = "recompute" if current.phase == "backward" else current.phase
        self.begin(phase, self._module_paths.get(id(module), current.path))

    def end_rerun(self, module: nn.Module) -> None:
        self.begin(*self._interrupted.pop())

    def end_forward(self, loss: Tensor | None) -> None:
        """Prepare to follow the backward pass of `loss`."""
        self.begin("idle")
        if loss is None or loss.grad_fn is None:
            return
        loss.grad_fn.register_prehook(self._begin_backward)
        for node in walk(loss.grad_fn) if self._module_paths else ():
            # A parameter's gradient is accumulated straight after the last node that adds to it.
            if not hasattr(node, "variable"):
                maker = self._call_of(node)
                node.register_prehook(partial(self._begin_node, maker.path if maker else ""))

    def _begin_backward(self, gradients: Any) -> None:
        _torch.after_backward(partial(self.begin, "idle"))
        self.begin("backward")

    def _begin_node(self, path: str, gradients: Any) -> None:
        if path != self.segments[-1].path:
            self.begin("backward", path)
