"""Puts a failed forward pass into words: the row, both shapes, and the fix where it is plain."""

from operator import attrgetter
from textwrap import shorten
from typing import Any, NamedTuple

from torch import nn

from workbench.catalog.graph import Graph
from workbench.catalog.kind import Kind
from workbench.catalog.onnx.operator import Operator
from workbench.catalog.registry import kind_of
from workbench.errors import TableError, describe_row, first_line
from workbench.execution.observers import ModuleCall
from workbench.model.arguments import inputs_of
from workbench.rows.options import format_shape


class SizeFix(NamedTuple):
    """The option that disagrees with an axis of the row's input, and the two sizes."""

    option: str
    axis: int
    has: int
    needs: int


def size_fix(call: ModuleCall) -> SizeFix | None:
    kind, shape = kind_of(type(call.module)), call.input
    if not (kind and kind.reads and _is_one_shape(shape) and _rank_fits(kind, call)):
        return None
    option, axis = kind.reads
    size = kind.read.get(option, attrgetter(option))(call.module)
    if isinstance(size, tuple) and len(size) == 1:  # A norm's shape.
        size = size[0]
    if isinstance(size, int) and -len(shape) <= axis < len(shape) and shape[axis] != size:
        return SizeFix(option, axis, size, shape[axis])
    return None


def explain(
    error: Exception, call: ModuleCall, source: str | None = None, operation: str = ""
) -> str:
    """Why `call` failed. `source` is the row that fed it, and `operation` what torch was doing."""
    shape = call.input
    if isinstance(error, TableError) and isinstance(call.module, Graph | Operator):
        return error.cause
    if fix := size_fix(call):
        expected = list(shape)
        expected[fix.axis] = fix.has
        giver = "it gets" if source is None else f"{describe_row(source)} gives it"
        return (
            f"It expects {format_shape(expected)} ({fix.option}={fix.has}), but {giver} "
            f"{format_shape(shape)}. To match them, set {fix.option}={fix.needs}."
        )
    given = (
        "" if shape is None else f" on input {shorten(format_shape(shape), 120, placeholder=' …')}"
    )
    cause = f"It fails{given}{operation}: {first_line(error).rstrip('.')}."
    if kind_of(type(call.module)) is None and _lacks_row(error, call.module):
        cause += " If its forward needs a row that was removed, undo and replace it by identity."
    if not call.path and isinstance(error, TypeError) and "forward() " in str(error):
        names = ", ".join(inputs_of(call.module).names)
        cause += f" Its inputs are {names}: give a tuple of them, or a dict by name." * bool(names)
    return cause


def _lacks_row(error: Exception, module: nn.Module) -> bool:
    """Whether it is how a module, or a list or dict of them, says that it has no such child."""
    if isinstance(error, AttributeError):
        return isinstance(error.obj, nn.Module)
    if isinstance(error, KeyError):
        return any(isinstance(part, nn.ModuleDict) for part in module.modules())
    return isinstance(error, IndexError) and str(error).endswith("out of range")


def _is_one_shape(shape: Any) -> bool:
    return shape is not None and all(isinstance(size, int) for size in shape)


def _rank_fits(kind: Kind, call: ModuleCall) -> bool:
    """With the wrong number of axes, matching one size would cure nothing."""
    any_rank = (
        nn.Linear | nn.GroupNorm | nn.BatchNorm1d | nn.SyncBatchNorm | nn.LayerNorm | nn.RMSNorm
    )
    return isinstance(call.module, any_rank) or len(call.input) == len(kind.inputs[0])
