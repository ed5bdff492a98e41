"""Puts a failed forward pass into words: the row, both shapes, and the fix where it is plain."""

from operator import attrgetter
from textwrap import shorten
from typing import Any, NamedTuple, TypeGuard

from torch import nn

from workbench.catalog.graph import Graph
from workbench.catalog.kind import Kind
from workbench.catalog.onnx.operator import Operator
from workbench.catalog.registry import kind_of
from workbench.errors import TableError, describe_row, first_line
from workbench.execution.observers import ModuleCall
from workbench.library_errors import Symptom, has_symptom
from workbench.model.arguments import inputs_of
from workbench.rows.options import format_shape


class SizeFix(NamedTuple):
    """The option that disagrees with an axis of the row's input, and the two sizes."""

    option: str
    axis: int
    has: int
    needs: int


def size_fix(call: ModuleCall) -> SizeFix | None:
    """The option to change, if the call's input has another size than its row expects."""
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
    """Why `call` failed, and what to do about it if that is plain."""
    return describe_failure(error, call, source, operation) + _advice(error, call)


def describe_failure(
    error: Exception, call: ModuleCall, source: str | None, operation: str, subject: str = "It"
) -> str:
    """Why `call` failed, as a sentence that begins with `subject`.

    `source` is the row that fed it, and `operation` says what torch was doing.
    """
    shape = call.input
    if _explains_itself(error, call):
        return error.cause
    if fix := size_fix(call):
        expected = list(shape)
        expected[fix.axis] = fix.has
        giver = "it gets" if source is None else f"{describe_row(source)} gives it"
        return (
            f"{subject} expects {format_shape(expected)} ({fix.option}={fix.has}), but {giver} "
            f"{format_shape(shape)}."
        )
    given = (
        "" if shape is None else f" on input {shorten(format_shape(shape), 120, placeholder=' …')}"
    )
    return f"{subject} fails{given}{operation}: {first_line(error).rstrip('.')}."


def _explains_itself(error: Exception, call: ModuleCall) -> TypeGuard[TableError]:
    return isinstance(error, TableError) and isinstance(call.module, Graph | Operator)


def _advice(error: Exception, call: ModuleCall) -> str:
    if _explains_itself(error, call):
        return ""
    if fix := size_fix(call):
        return f" To match them, set {fix.option}={fix.needs}."
    if kind_of(type(call.module)) is None and _lacks_row(error, call.module):
        return " If its forward needs a row that was removed, undo and replace it by identity."
    if (
        not call.path
        and isinstance(error, TypeError)
        and has_symptom(error, Symptom.WRONG_FORWARD_ARGUMENTS)
        and (names := ", ".join(inputs_of(call.module).names))
    ):
        return f" Its inputs are {names}: give a tuple of them, or a dict by name."
    return ""


def _lacks_row(error: Exception, module: nn.Module) -> bool:
    """Whether the error is that of a module, list or dict that has no such child."""
    if isinstance(error, AttributeError):
        return isinstance(error.obj, nn.Module)
    if isinstance(error, KeyError):
        return any(isinstance(part, nn.ModuleDict) for part in module.modules())
    return isinstance(error, IndexError) and has_symptom(error, Symptom.INDEX_OUT_OF_RANGE)


def _is_one_shape(shape: Any) -> bool:
    return shape is not None and all(isinstance(size, int) for size in shape)


def _rank_fits(kind: Kind, call: ModuleCall) -> bool:
    """With the wrong number of axes, matching one size would cure nothing."""
    any_rank = (
        nn.Linear | nn.GroupNorm | nn.BatchNorm1d | nn.SyncBatchNorm | nn.LayerNorm | nn.RMSNorm
    )
    return isinstance(call.module, any_rank) or len(call.input) == len(kind.inputs[0])
