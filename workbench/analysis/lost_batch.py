"""Finds a reshape such as `view(-1, 400)` that changes the number of samples without an error."""

import math
from itertools import accumulate
from operator import mul

from workbench.analysis.trace import Trace
from workbench.execution.ops import Op
from workbench.rows.options import format_shape

_RESHAPES = ("view", "reshape", "unsafe_view")


def lost_batch(trace: Trace) -> dict[str, str]:
    """The row of such a reshape with the cause, if the model then returns that many samples."""
    inputs = [value.shape for value in trace.inputs if value.shape]
    outputs = [value.shape for value in trace.results if value.shape]
    if not inputs or not outputs or (samples := inputs[0][0]) == (returned := outputs[0][0]):
        return {}
    is_image = len(inputs[0]) == 4
    for at, op in enumerate(trace.ops):
        if op.name in _RESHAPES and op.outputs and op.outputs[0].shape[:1] == (returned,):
            before, after = op.operands[0].shape, op.outputs[0].shape
            is_suspect = before[:1] == (samples,) and _cuts_samples(op, is_image=is_image)
            # At the very end it may list a sample's boxes or characters on purpose.
            if is_suspect and any(map(_has_weights, trace.ops[at:])):
                cause = (
                    f"Its {op.name} of {format_shape(before)} to {format_shape(after)} turns "
                    f"{samples} sample{'s' * (samples > 1)} into {returned}: it expects "
                    f"{math.prod(after[1:])} values for each, and gets {math.prod(before[1:])}."
                )
                return {op.path: cause}
    return {}


def _cuts_samples(op: Op, *, is_image: bool) -> bool:
    """Joining whole axes to the batch is usual, as for time steps, but not an image's channels."""
    assert op.outputs is not None
    before, after = op.operands[0].shape, op.outputs[0].shape
    if not isinstance(asked := op.args[1], list) or len(asked) < 2 or asked[0] != -1:
        return False
    if after[0] not in accumulate(before, mul):
        # Channels in groups keep the places as they are.
        return not (len(before) == len(after) > 2 and before[2:] == after[2:])
    return is_image and (len(before), len(after)) == (4, 2) and after[1] == math.prod(before[2:])


def _has_weights(op: Op) -> bool:
    return any(value.source is not None and len(value.shape) > 1 for value in op.operands[1:])
