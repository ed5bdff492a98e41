"""Remakes what only running code had made. Generated source copies it, so lines end by 88."""

import inspect
import sys
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from torch import nn


def nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_code(constant)


def local_function(outer: Any, name: str, /, **variables: Any) -> FunctionType:
    """Make the function `name` that `outer` defines, around its variables."""
    outer = inspect.unwrap(outer)
    found = [
        code
        for code in nested_code(outer.__code__)
        if code.co_name == name and set(code.co_freevars) == set(variables)
    ]
    if len(found) != 1:
        raise ValueError(f"{outer.__qualname__} no longer defines the same {name}.")
    cells = tuple(CellType(variables[key]) for key in found[0].co_freevars)
    return FunctionType(found[0], outer.__globals__, closure=cells)


def register_outputs(model: nn.Module) -> None:
    """Tell transformers which outputs a model records, as its constructor does."""
    home = sys.modules.get("transformers.modeling_utils")
    registry = getattr(home, "_CAN_RECORD_REGISTRY", {})
    dict.setdefault(registry, str(type(model)), model._can_record_outputs)
