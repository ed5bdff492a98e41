"""What a pass does "without" a row: it hands the row's input on, or zeros in the output's place.

A row is bypassed if its output has the shape of an input, as a block's or a norm's has. The
exception is the whole branch of a residual connection. Bypassing that would add the input twice.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.execution.observers import Execution, Observer, RowCall
from workbench.execution.ops import Op, Value
from workbench.model.nested import is_real_or_complex, map_tensors, tensors_in

# A branch may first be added to one beside it, as in `x + (attention + mlp)`.
_MOST_JOINS = 2


class Bypass(NamedTuple):
    """Which input takes the place of which output, by their positions among the float tensors."""

    input: int
    output: int


class _Call(NamedTuple):
    """A row's float inputs and outputs, and the positions of its operations."""

    inputs: list[Value]
    outputs: list[Value]
    ops: range


def _floats(value: Any) -> list[Tensor]:
    return [t for t in tensors_in(value) if is_real_or_complex(t) and not t.is_nested]


class RemovalProbe(Observer):
    """Follows a pass that records its operations, and decides from it how to remove each row."""

    def __init__(self) -> None:
        # Each row's first call, in the order of return.
        self.calls: dict[str, _Call] = {}
        self._entered: dict[str, tuple[list[Value], int]] = {}
        self._ops: Sequence[Op] = ()
        self._makers: dict[Value, int] = {}
        self._readers: dict[Value, list[Op]] = defaultdict(list)

    def around_pass(self, execution: Execution) -> AbstractContextManager[Any]:
        assert execution.recorder is not None
        self._value, self._ops = execution.recorder.value, execution.recorder.ops
        return nullcontext()

    def enter(self, call: RowCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if call.number == 0:
            self._entered[call.path] = [*map(self._value, _floats((args, kwargs)))], len(self._ops)

    def leave(self, call: RowCall, output: Any) -> None:
        if call.number == 0:
            inputs, start = self._entered[call.path]
            outputs = [*map(self._value, _floats(output))]
            self.calls[call.path] = _Call(inputs, outputs, range(start, len(self._ops)))
        if not call.path:
            for at, op in enumerate(self._ops):
                self._makers.update((v, at) for v in op.outputs or () if v not in op.operands)
                for value in op.operands:
                    self._readers[value].append(op)

    def bypass(self, path: str) -> Bypass | None:
        """How to bypass a row that has float outputs, or None if they are to be zeros."""
        inputs, outputs, ops = self.calls[path]
        results = self.calls[""].outputs
        # What follows a recurrent layer may read only its last state.
        output = next((v for v in outputs if v in self._readers or v in results), outputs[0])
        fitting = [value for value in inputs if value.shape == output.shape]
        skipped = self._upstream(output, lambda at: at in ops)
        source = next((value for value in fitting if value in skipped), None)
        if source is None and fitting and not self._is_branch(fitting[0], output):
            source = fitting[0]
        return None if source is None else Bypass(inputs.index(source), outputs.index(output))

    def _is_branch(self, source: Value, output: Value) -> bool:
        """Whether the output is added to where the input came from, with no other layer between."""
        forks = self._upstream(source, lambda at: not _is_join(self._ops[at]))
        forks = {value for value in forks if prod(value.shape) == prod(source.shape)}
        return any(not forks.isdisjoint(self._upstream(other)) for other in self._addends(output))

    def _upstream(self, value: Value, passes: Callable[[int], bool] = lambda _: True) -> set[Value]:
        """The values that lead to this one without a matrix product or a convolution."""
        found, pending = set(), [value]
        while pending:
            if (value := pending.pop()) not in found:
                found.add(value)
                at = self._makers.get(value)
                if at is not None and passes(at) and not self._ops[at].flops:
                    pending += self._ops[at].operands
        return found

    def _addends(self, output: Value) -> Iterator[Value]:
        """What the output is next added to, after such steps as dropout, a norm or a scale."""
        seen, pending = {output}, [(output, 0)]
        while pending:
            value, joins = pending.pop()
            for op in (op for op in self._readers.get(value, ()) if not op.flops):
                if is_join := _is_join(op):
                    yield from (other for other in op.operands if other not in seen)
                if joins + is_join < _MOST_JOINS:
                    pending += ((v, joins + is_join) for v in op.outputs or () if v not in seen)
                    seen.update(op.outputs or ())


def _is_join(op: Op) -> bool:
    """Whether it adds two tensors of one shape, neither of which is a weight."""
    is_weight = any(isinstance(value.source, torch.nn.Parameter) for value in op.operands)
    is_pair = len(op.operands) == 2 and op.operands[0].shape == op.operands[1].shape
    return op.name in ("add", "sub") and is_pair and not is_weight


class Removal(Observer):
    """Removes one row from a pass. It is both an observer and, by `patch`, that row's patch."""

    def __init__(self, path: str, bypass: Bypass | None) -> None:
        self._path, self._bypass = path, bypass
        # For each call under way: its input, and a copy, since the row may overwrite that.
        self._inputs: list[tuple[Tensor, Tensor] | None] = []

    def enter(self, call: RowCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if call.path == self._path and self._bypass:
            found = _floats((args, kwargs))[self._bypass.input :]
            self._inputs.append((found[0], found[0].clone()) if found else None)

    def patch(self, output: Any) -> Any:
        pair = self._inputs.pop() if self._bypass else None
        found = _floats(output)[self._bypass.output :] if self._bypass else []
        if not (pair and found and found[0].shape == pair[0].shape):
            return map_tensors(_zeroed, output)
        (given, copy), made = pair, found[0]
        if made is not given:
            return map_tensors(lambda t: copy.to(made) if t is made else t, output)
        # The caller of an operation in place need not look at its result.
        if not torch.equal(given, copy):
            given.copy_(copy)
        return output


def _zeroed(tensor: Tensor) -> Tensor:
    # Unlike `zeros_like`, this keeps the graph that a forward's own derivative needs.
    return tensor.nan_to_num() * 0 if is_real_or_complex(tensor) else tensor
