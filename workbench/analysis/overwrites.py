"""Finds an operation in place that overwrites what the backward pass needs, without running one.

The recorded operations give suspects at little cost. Only if there are any does a second pass
run, with autograd, whose own version counters decide.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from workbench.analysis.trace import Trace
from workbench.errors import describe_row, first_line
from workbench.execution.observers import Execution, Observer
from workbench.execution.ops import Op, Value
from workbench.execution.run import ForwardError, Tensors, run
from workbench.library_errors import Symptom, has_symptom

# The backward of these needs neither their inputs nor their outputs.
_SAVE_NOTHING = ("add", "sub", "cat", "stack", "clone", "copy", "sum", "mean", "dropout", "neg")
# The backward of these may need their inputs, but not their outputs.
_SAVE_INPUTS = (
    *("linear", "conv", "matmul", "addmm", "bmm", "mm", "mul", "div", "embedding", "pad"),
    *("batch_norm", "layer_norm", "group_norm", "instance_norm", "gelu", "silu", "upsample"),
    *("max_pool", "avg_pool", "adaptive_", "zeros", "ones", "empty", "full", "new_"),
)
# Autograd forbids any write to one of the several views that these return.
_SPLITS = ("split", "chunk", "unbind")


def overwritten(trace: Trace) -> dict[str, str]:
    """The row whose write in place would make training fail, with the cause."""
    suspects = [] if trace.has_safe_writes else list(_suspects(trace.ops))
    if not suspects:
        trace.has_safe_writes = True
        return {}
    model, saved = trace.rows[0][1], _SavedTensors()
    tensors: Tensors = "fake" if trace.kind == "fake" else "shared"
    operations = trace.dataflow.names if trace.dataflow else None
    try:
        # The output holds the graph, and the graph holds what is still needed.
        execution = run(
            model,
            trace.example,
            tensors=tensors,
            autograd=True,
            observers=[saved],
            operations=operations,
        )
    except ForwardError as failure:
        # Any other failure is one of fake tensors.
        if not has_symptom(failure.error, Symptom.IN_PLACE_WRITE):
            return {}
        cause = f"It writes in place, which fails in training: {first_line(failure.error)}"
        return {failure.call.path: cause}
    spoilt = saved.overwritten_rows()
    del execution
    for writer, reader in suspects:
        if reader.path in spoilt:
            return {writer.path: _describe(trace, writer, reader)}
    return {}


def _describe(trace: Trace, writer: Op, reader: Op) -> str:
    owner = "its own" if reader.path == writer.path else f"{describe_row(reader.path)}'s"
    has_option = getattr(dict(trace.rows).get(writer.path), "inplace", False)
    cure = "Set inplace=False." if has_option else f"Its {writer.name} must make a new tensor."
    return (
        f"It overwrites in place a tensor that {owner} {reader.name} needs for the backward pass, "
        f"so training would fail. {cure}"
    )


def _suspects(ops: list[Op]) -> Iterator[tuple[Op, Op]]:
    """Each write in place, with each earlier operation that may have saved that tensor."""
    if not any(op.signature.is_mutable for op in ops):
        return
    # A view, and a tensor that was written to, are the same memory as what they came from.
    bases: dict[Value, Value] = {}
    readers: dict[Value, list[Op]] = defaultdict(list)
    for op in ops:
        name, outputs = op.name, op.outputs or []
        operands = [bases.get(value, value) for value in op.operands]
        if op.signature.is_mutable and operands and operands[0].meta.dtype.is_floating_point:
            yield from ((op, reader) for reader in readers[operands[0]])
            if isinstance(operands[0].source, nn.Parameter):
                yield op, op
        is_alias = op.signature.returns_operand or "dropout" in name
        if is_alias and operands:
            bases.update(dict.fromkeys(outputs, operands[0]))
        is_view = is_alias and not (op.signature.is_mutable or name.startswith(_SPLITS))
        if not (is_view or name in _SAVE_NOTHING):
            made = [] if name.startswith(_SAVE_INPUTS) else [bases.get(v, v) for v in outputs]
            # An operation in place saves a copy of what it overwrites, if it needs that.
            for value in (*operands[op.signature.is_mutable :], *made):
                readers[value].append(op)


@dataclass(eq=False)
class _Saved:
    """A tensor that autograd keeps, with its version then and the row that was running."""

    tensor: Tensor
    version: int
    path: str | None


class _SavedTensors(Observer):
    """Notes each tensor that autograd keeps for the backward pass."""

    def __init__(self) -> None:
        self._saved: weakref.WeakSet[_Saved] = weakref.WeakSet()

    def around_forward(self, execution: Execution) -> AbstractContextManager[Any]:
        stack = execution.stack

        def pack(tensor: Tensor) -> _Saved:
            # The detached tensor shares the version counter, and makes no cycle with the graph.
            saved = _Saved(tensor.detach(), tensor._version, stack[-1].path if stack else None)
            self._saved.add(saved)
            return saved

        return torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved.tensor)

    def overwritten_rows(self) -> set[str | None]:
        return {saved.path for saved in self._saved if saved.tensor._version != saved.version}
