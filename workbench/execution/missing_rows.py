"""Tells an input whose axes are wrongly arranged from one that only has the wrong size."""

import math
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from torch import nn

from workbench.catalog.kind import Kind
from workbench.catalog.registry import kind_of
from workbench.execution.observers import RowCall
from workbench.execution.ops import Op

Shape = tuple[int, ...]

_ANY_RANK = nn.Linear | nn.GroupNorm | nn.SyncBatchNorm | nn.LayerNorm | nn.RMSNorm
# By a part of an operation's name: the axis on which it leaves the features.
_FEATURE_AXES = {
    **dict.fromkeys(("conv", "batch_norm", "group_norm", "pool", "upsample"), 1),
    **dict.fromkeys(("linear", "addmm", "embedding", "layer_norm", "rms_norm"), -1),
    **dict.fromkeys(("permute", "transpose", "view", "reshape", "flatten", "squeeze"), None),
}


class ExpectedInput(NamedTuple):
    """The size that a row's option asks of one axis of its input, and the shape that it got."""

    kind: Kind
    option: str
    axis: int
    size: int
    shape: Shape

    @classmethod
    def of(cls, call: RowCall) -> "ExpectedInput | None":
        kind, shape = kind_of(type(call.module)), call.input
        if not (kind and kind.reads and shape and all(isinstance(size, int) for size in shape)):
            return None
        option, axis = kind.reads
        size = kind.read.get(option, attrgetter(option))(call.module)
        if isinstance(size, tuple) and len(size) == 1:  # A norm's shape.
            size = size[0]
        return cls(kind, option, axis, size, tuple(shape)) if isinstance(size, int) else None

    def takes_rank(self, rank: int) -> bool:
        if issubclass(self.kind.cls, nn.BatchNorm1d):
            return rank in (2, 3)
        is_taken = issubclass(self.kind.cls, _ANY_RANK) or rank == len(self.kind.inputs[0])
        return is_taken and -rank <= self.axis < rank

    def takes(self, shape: Shape) -> bool:
        return self.takes_rank(len(shape)) and shape[self.axis] == self.size


class MissingRow(NamedTuple):
    """A row that would rearrange an input's axes for the row that fails on it."""

    kind: str
    options: dict[str, Any]
    output: Shape


def missing_row(call: RowCall, features: int | None = None) -> MissingRow | None:
    """The row to put before a failed call. `features` is the input's axis of them, if known."""
    expected = ExpectedInput.of(call)
    if expected is None or expected.takes(shape := expected.shape):
        return None
    reshapes, permutes = list(_reshapes(shape, expected.size)), list(_permutes(shape))
    # Features that are on the right axis have the wrong size, whatever size another axis has.
    is_in_order = features is not None and (features - expected.axis) % len(shape) == 0
    for row in reshapes if is_in_order else [*reshapes, *permutes]:
        if expected.takes(row.output):
            return row
    # The sizes differ as well, but no linear layer is meant to read the width of a feature map.
    is_image = features == 1 and len(shape) > 3
    return reshapes[0] if is_image and isinstance(call.module, nn.Linear) else None


def feature_axis(ops: Sequence[Op]) -> int | None:
    """The axis on which the last layer among these operations left its features, if known."""
    for op in reversed(ops):
        for part, axis in _FEATURE_AXES.items():
            if part in op.name:
                return axis
    return None


def _reshapes(shape: Shape, channels: int) -> Iterator[MissingRow]:
    """Each keeps the batch's axis. The plain flatten comes first."""
    for start in range(1, len(shape) - 1):
        options = {"start_dim": start} if start > 1 else {}
        yield MissingRow("flatten", options, (*shape[:start], math.prod(shape[start:])))
    if len(shape) > 3 and shape[1] == 1:
        yield MissingRow("squeeze", {"dim": 1}, (shape[0], *shape[2:]))
    yield MissingRow("unsqueeze", {"dim": 1}, (shape[0], 1, *shape[1:]))
    if len(shape) == 2 and channels:
        side = math.isqrt(shape[1] // channels)
        if math.prod(image := (channels, side, side)) == shape[1]:
            yield MissingRow("unflatten", {"dim": 1, "unflattened_size": image}, (shape[0], *image))


def _permutes(shape: Shape) -> Iterator[MissingRow]:
    """From channels first to channels last, and back."""
    last = len(shape) - 1
    for dims in ((0, *range(2, last + 1), 1), (0, last, *range(1, last))) if last > 1 else ():
        yield MissingRow("permute", {"dims": dims}, tuple(shape[dim] for dim in dims))
