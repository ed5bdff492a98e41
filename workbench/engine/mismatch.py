"""Puts a failed forward pass into words: the row, both shapes, and the fix where it is plain."""

from typing import Any

from torch import nn

from workbench.catalog.registry import kind_of
from workbench.engine.calls import Call
from workbench.rows.errors import describe_row, first_line
from workbench.rows.options import format_shape


def explain(error: Exception, call: Call, source: str | None = None, operation: str = "") -> str:
    """Why `call` failed. `source` is the row that fed it, and `operation` what torch was doing."""
    shape = call.input
    kind = kind_of(type(call.module))
    if kind and kind.reads and _is_one_shape(shape):
        option, axis = kind.reads
        size = getattr(call.module, option)
        if (
            -len(shape) <= axis < len(shape)
            and shape[axis] != size
            and _rank_fits(kind.inputs[0], call)
        ):
            expected = list(shape)
            expected[axis] = size
            giver = "it gets" if source is None else f"{describe_row(source)} gives it"
            return (
                f"It expects {format_shape(expected)} ({option}={size}), but {giver} "
                f"{format_shape(shape)}. To match them, set {option}={shape[axis]}."
            )
    given = "" if shape is None else f" on input {format_shape(shape)}"
    cause = f"It fails{given}{operation}: {first_line(error).rstrip('.')}."
    if kind is None and isinstance(error, AttributeError | LookupError):
        cause += " If its forward needs a row that was removed, undo and replace it by identity."
    return cause


def _is_one_shape(shape: Any) -> bool:
    return shape is not None and all(isinstance(size, int) for size in shape)


def _rank_fits(usual: tuple[int, ...], call: Call) -> bool:
    """With the wrong number of axes, matching one size would cure nothing."""
    any_rank = isinstance(call.module, nn.Linear | nn.GroupNorm | nn.BatchNorm1d)
    return any_rank or len(call.input) == len(usual)
