"""Groups the operations of a pass by the module call that ran them.

After an edit, a call that the edit cannot have affected is copied from the previous pass instead of
being run.
"""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from workbench.execution.fake import FakeTensor
from workbench.execution.observers import Execution, Observer, RowCall
from workbench.execution.ops import Op, Value
from workbench.execution.recorder import Recorder
from workbench.model.nested import shape_of, tensors_in
from workbench.rows.options import are_immutable


class Omitted:
    """Stands for an argument that is an object, such as a cache, which a trace must not keep."""


@dataclass(slots=True)
class CallSpan:
    """One call of a row, with its range of operations. It has no `ends` if it did not return."""

    call: RowCall
    first_op: int
    # Its arguments, if they were all fake tensors.
    inputs: list[Value] | None
    # Its tensor arguments by position or name, if they were not.
    arguments: dict[int | str, Value]
    # The indices of the first operation and of the first span that come after this call.
    ends: tuple[int, int] | None = None
    output: Any = None
    memory: int = 0
    # What it returned, if that was one fake tensor.
    result: tuple[Value, torch.device] | None = None
    # If it has no `inputs`: its `(args, kwargs)`, with a Value for a tensor, or an `Omitted`.
    outline: tuple[Any, ...] = ()


@dataclass(frozen=True)
class PreviousPass:
    """A pass from before an edit, and the rows that must run again whatever they are given."""

    spans: Sequence[CallSpan]
    ops: Sequence[Op]
    touched: Collection[str]


class SpanRecorder(Observer):
    """Notes which of the recorded operations belong to each call."""

    recorder: Recorder

    def __init__(self, example: Any, previous: PreviousPass | None) -> None:
        self.found: list[CallSpan] = []
        self.last_returned: CallSpan | None = None
        self.inputs: list[Value] = []
        self._example, self._previous = example, previous
        self._open: dict[int, CallSpan] = {}

    def around_pass(self, execution: Execution) -> AbstractContextManager[Any]:
        assert execution.recorder is not None
        self.recorder = execution.recorder
        self.recorder.previous_ops = self._previous.ops if self._previous else ()
        self.inputs = list(map(self.recorder.value, tensors_in(self._example)))
        return nullcontext()

    def enter(self, call: RowCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Start a span. Returns the call's output if it can be copied from the previous pass."""
        is_plain = not kwargs and all(type(arg) is FakeTensor for arg in args)
        inputs = list(map(self.recorder.value, args)) if is_plain else None
        given: Sequence[tuple[Any, Any]] = () if is_plain else (*enumerate(args), *kwargs.items())
        tensors = {key: self.recorder.value(a) for key, a in given if isinstance(a, torch.Tensor)}
        span = CallSpan(call, len(self.recorder.ops), inputs, tensors)
        if not is_plain:
            span.outline = self._outline(args), {k: self._outline(v) for k, v in kwargs.items()}
        if (output := self._copy(span)) is None:
            self.found.append(span)
            self._open[id(call)] = span
        return output

    def _outline(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self.recorder.value(value)
        if type(value) in (tuple, list):
            return type(value)(map(self._outline, value))
        return value if are_immutable([value]) else Omitted()

    def leave(self, call: RowCall, output: Any) -> None:
        span = self.last_returned = self._open.pop(id(call))
        span.ends, span.output = (len(self.recorder.ops), len(self.found)), shape_of(output)
        for tensor in tensors_in(output):
            span.memory += tensor.numel() * tensor.itemsize
        if type(output) is FakeTensor:
            span.result = self.recorder.value(output), output.device

    def _copy(self, span: CallSpan) -> FakeTensor | None:
        """Copy the same call of the previous pass, if its row and its inputs are unchanged."""
        previous, number = self._previous, len(self.found)
        if previous is None or span.call.path in previous.touched or number >= len(previous.spans):
            return None
        old = previous.spans[number]
        is_same = old.call.path == span.call.path and old.first_op == span.first_op
        if not (is_same and old.inputs and old.inputs == span.inputs and old.ends and old.result):
            return None
        self.recorder.ops += previous.ops[old.first_op : old.ends[0]]
        self.found += previous.spans[number : old.ends[1]]
        self.last_returned = old
        output = FakeTensor(old.result[0].meta, old.result[1])
        self.recorder.bind(output, old.result[0])
        return output
