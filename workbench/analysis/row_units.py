"""The channels and the attention heads of a row, as a trace shows them."""

import math
from typing import NamedTuple

from workbench import conventions
from workbench.analysis.spans import CallSpan
from workbench.analysis.trace import Trace
from workbench.execution.missing_rows import feature_axis

_FUSED = "scaled_dot_product_attention"
_PRODUCTS = ("matmul", "bmm", "einsum")


class Channels(NamedTuple):
    """Where a row's output has its channels or features, and how many."""

    axis: int
    size: int


def channels_of(trace: Trace, path: str) -> list[Channels | None]:
    """For each call, on the axis where the last layer before it has left them."""
    return [_channels(trace, span) for span in trace.spans if span.call.path == path]


def _channels(trace: Trace, span: CallSpan) -> Channels | None:
    shapes = span.output if span.output and isinstance(span.output[0], tuple) else [span.output]
    if not (span.ends and (shape := next(filter(None, shapes), None))):
        return None
    axis = feature_axis(trace.ops[: span.ends[0]]) or (1 if len(shape) > 3 else -1)
    return Channels(axis, shape[axis]) if len(shape) > 2 else Channels(-1, shape[-1])


def heads_of(trace: Trace, path: str) -> int:
    """The number of heads, if the row has just one attention in it, and else 0."""
    span = next((span for span in trace.spans if span.call.path == path), None)
    ops = trace.ops[span.first_op : span.ends[0]] if span and span.ends else []
    last = max((at for at, op in enumerate(ops) if op.name in _PRODUCTS), default=0)
    found = {
        op.path: op.operands[0].shape
        for at, op in enumerate(ops)
        if op.name == _FUSED or (op.name == "softmax" and at < last)
    }
    if len(found) != 1 or span is None or span.call.operation:
        return 0
    ((row, shape),) = found.items()
    if len(shape) > 3:
        return math.prod(shape[1:-2])
    # The samples and their heads share an axis.
    module = next(each.call.module for each in trace.spans if each.call.path == row)
    counts = (getattr(module, name, None) for name in conventions.HEAD_COUNTS)
    return next((count for count in counts if isinstance(count, int)), 1)
