"""Puts a failed forward pass into words: the row, both shapes, and the fix where it is plain."""

from textwrap import shorten
from typing import NamedTuple, TypeGuard

from torch import nn

from workbench.catalog.graph import Graph
from workbench.catalog.onnx.operator import Operator
from workbench.catalog.registry import kind_of
from workbench.errors import TableError, describe_row, first_line
from workbench.execution.missing_rows import ExpectedInput, missing_row
from workbench.execution.observers import ModuleCall
from workbench.library_errors import Symptom, has_symptom
from workbench.model.arguments import inputs_of
from workbench.rows.options import format_options, format_shape


class SizeFix(NamedTuple):
    """The option that disagrees with an axis of the row's input, and the two sizes."""

    option: str
    axis: int
    has: int
    needs: int


def size_fix(call: ModuleCall) -> SizeFix | None:
    """The option to change, if the call's input has another size than its row expects."""
    expected = ExpectedInput.of(call)
    if not expected or not expected.takes_rank(len(shape := expected.shape)):
        return None
    fix = SizeFix(expected.option, expected.axis, expected.size, shape[expected.axis])
    return None if fix.has == fix.needs else fix


def explain(
    error: Exception,
    call: ModuleCall,
    source: str | None = None,
    operation: str = "",
    features: int | None = None,
) -> str:
    """Why `call` failed, and what to do about it if that is plain."""
    advice = input_advice(call, features) or _advice(error, call)
    return f"{describe_failure(error, call, source, operation, features)} {advice}".rstrip()


def input_advice(call: ModuleCall, features: int | None = None) -> str:
    """What would make the call's row take its input, or "". See `missing_row` for `features`."""
    if row := missing_row(call, features):
        options = f"({format_options(row.options)})" if row.options else ""
        return f"Insert {row.kind}{options} before it, which gives {format_shape(row.output)}."
    fix = size_fix(call)
    return f"To match them, set {fix.option}={fix.needs}." if fix else ""


def describe_failure(
    error: Exception,
    call: ModuleCall,
    source: str | None,
    operation: str,
    features: int | None,
    subject: str = "It",
) -> str:
    """Why `call` failed, as a sentence that begins with `subject`.

    `source` is the row that fed it, and `operation` says what torch was doing.
    """
    shape = call.input
    if _explains_itself(error, call):
        return error.cause
    giver = "it gets" if source is None else f"{describe_row(source)} gives it"
    if (row := missing_row(call, features)) and (wanted := ExpectedInput.of(call)):
        article = "An" if row.kind.startswith("un") else "A"
        return (
            f"{subject} has {wanted.option}={wanted.size}, but {giver} {format_shape(shape)}. "
            f"{article} {row.kind} is missing."
        )
    if fix := size_fix(call):
        expected = list(shape)
        expected[fix.axis] = fix.has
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
    if kind_of(type(call.module)) is None and _lacks_row(error, call.module):
        return "If its forward needs a row that was removed, undo and replace it by identity."
    if (
        not call.path
        and isinstance(error, TypeError)
        and has_symptom(error, Symptom.WRONG_FORWARD_ARGUMENTS)
        and (names := ", ".join(inputs_of(call.module).names))
    ):
        return f"Its inputs are {names}: give a tuple of them, or a dict by name."
    return ""


def _lacks_row(error: Exception, module: nn.Module) -> bool:
    """Whether the error is that of a module, list or dict that has no such child."""
    if isinstance(error, AttributeError):
        return isinstance(error.obj, nn.Module)
    if isinstance(error, KeyError):
        return any(isinstance(part, nn.ModuleDict) for part in module.modules())
    return isinstance(error, IndexError) and has_symptom(error, Symptom.INDEX_OUT_OF_RANGE)
