"""Which tensors of a pass share their memory, and when that is read and written."""

import sys
from collections.abc import Iterable, Iterator

from workbench.analysis.spans import CallSpan
from workbench.analysis.trace import Trace
from workbench.execution.ops import Op, Value

# These may return their operand, but code that writes to their result counts on a copy.
_MAY_COPY = ("to", "type_as", "contiguous")


class Aliases:
    """Groups a trace's values by the first value in the same memory. In doubt, two share it."""

    def __init__(self, trace: Trace) -> None:
        self._ops = trace.ops
        self._bases: dict[Value, Value] = {}
        # By base, the positions of the operation that made it, and of its last read and write.
        self._made: dict[Value, int] = {}
        self._reads: dict[Value, int] = {}
        self._writes: dict[Value, int] = {}
        for at, op in enumerate(trace.ops):
            self._reads.update(dict.fromkeys(map(self._base, op.operands), at))
            if op.operands and (op.signature.returns_operand or _may_copy(op)):
                self._bases.update(dict.fromkeys(op.outputs or (), self._base(op.operands[0])))
            else:
                self._made.update(dict.fromkeys(op.outputs or (), at))
            if _writes(op):
                self._writes[self._base(op.operands[0])] = at
        self._reads.update(dict.fromkeys(map(self._base, trace.results), sys.maxsize))

    def _base(self, value: Value) -> Value:
        return self._bases.get(value, value)

    def ops_of(self, span: CallSpan) -> list[Op]:
        return self._ops[span.first_op : self._end(span)]

    def _end(self, span: CallSpan) -> int:
        return span.ends[0] if span.ends else len(self._ops)

    def is_in_place(self, span: CallSpan) -> bool:
        """Whether the call writes to a tensor that it was given. A row's own buffers are none."""
        written = (self._base(op.operands[0]) for op in self.ops_of(span) if _writes(op))
        given = (base for base in written if self._made.get(base, -1) < span.first_op)
        return any(span.call.operation or base.source is None for base in given)

    def is_view(self, span: CallSpan) -> bool:
        ops = self.ops_of(span)
        return bool(ops) and all(
            op.signature.returns_operand and not (_writes(op) or _may_copy(op)) for op in ops
        )

    def is_result_written_later(self, span: CallSpan) -> bool:
        return self._is_written_after(span, self._values(span, is_output=True))

    def is_operand_written_later(self, span: CallSpan) -> bool:
        return self._is_written_after(span, self._values(span, is_output=False))

    def is_read_after(self, span: CallSpan, value: Value) -> bool:
        """Whether its memory is read after the call. That of the model's own tensors always is."""
        base = self._base(value)
        return base.source is not None or self._reads.get(base, -1) >= self._end(span)

    def _values(self, span: CallSpan, *, is_output: bool) -> Iterator[Value]:
        for op in self.ops_of(span):
            yield from op.outputs or () if is_output else op.operands

    def _is_written_after(self, span: CallSpan, values: Iterable[Value]) -> bool:
        return any(self._writes.get(self._base(value), -1) >= self._end(span) for value in values)


def _writes(op: Op) -> bool:
    return bool(op.operands) and op.signature.is_mutable and op.signature.returns_operand


def _may_copy(op: Op) -> bool:
    return op.name in _MAY_COPY or "dropout" in op.name
