"""Reads an operation's settings, such as `dim`, for the row that takes its place."""

import ast
import inspect
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import get_testing_overrides

from workbench.catalog.kind import Kind
from workbench.editing.operations.targets import Target
from workbench.errors import TableError
from workbench.rows.options import is_literal

_NOT_SETTINGS = ("inplace", "bias")


def options_from(target: Target, input_at: int, kind: Kind) -> dict[str, Any]:
    """The fixed arguments that the kind has as options. `input_at` is the first tensor operand."""
    source, node = target.locations[0][:2]
    if not isinstance(node, ast.Call):
        return {}
    later = node.args[input_at + (not isinstance(node.func, ast.Attribute)) :]
    given = dict(zip(_parameters(target)[1:], later, strict=False))
    given |= {each.arg: each.value for each in node.keywords if each.arg}
    owner = source.function.__code__.co_varnames[:1] if not target.locations[0].steps else ()
    found, fixed = {}, {k: v for k, v in vars(target.module).items() if is_literal(v)}
    # The edit itself keeps a write in place, where other code counts on that. A new layer has
    # tensors of its own.
    for name in (name for name in kind.options if name in given and name not in _NOT_SETTINGS):
        match given[name]:
            case ast.Attribute(value=ast.Name(id=word), attr=key) if word in owner and key in fixed:
                found[name] = fixed[key]
            case other:
                try:
                    found[name] = ast.literal_eval(other)
                except (ValueError, TypeError):
                    cause = f"Its {name} is computed, as `{ast.unparse(other)}`."
                    fix = f"Give {kind.name} its options, with a value for {name}."
                    raise TableError(f"{cause} {fix}", row=target.path) from None
    return found


def _parameters(target: Target) -> list[str]:
    operation = target.calls[0].call.operation
    name = operation.name if operation else ""
    function: Any = getattr(functional, name, None) or getattr(torch, name, None)
    # A builtin has no signature, but torch keeps a stand-in that has.
    for each in (function, get_testing_overrides().get(function)):
        if inspect.isfunction(each) and "args" not in (names := inspect.signature(each).parameters):
            return list(names)
    return []
