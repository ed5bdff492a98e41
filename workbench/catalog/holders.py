"""Kinds that hold tensors under names of the user's choice. A definition has them as options."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from workbench.catalog.chain import Container
from workbench.catalog.registry import NO_OPTIONS, register
from workbench.errors import TableError, suggest
from workbench.rows.row import Row

CALLBACKS: dict[str, Callable[..., Any]] = {}


class Callback(Container):
    """`fn(module, x[, y[, z]])`, for a function given to `wb.register`. It runs the children."""

    def __init__(
        self, fn: str, inputs: tuple[str, ...] = ("tensor",), output: str = "tensor"
    ) -> None:
        super().__init__()
        self.fn, self.inputs, self.output = fn, inputs, output
        self.max_inputs = len(inputs)

    def forward(self, *inputs: Any) -> Any:
        return CALLBACKS[registered_name(self.fn)](self, *inputs)

    def extra_repr(self) -> str:
        return self.fn


def registered_name(fn: Any) -> str:
    """The name of a registered function, given that name or the function."""
    for name, function in CALLBACKS.items():
        if fn is function or (isinstance(fn, str) and fn == name):
            return name
    name = str(getattr(fn, "__name__", fn))[:60]
    hint = suggest(name, CALLBACKS, "Pass the function to wb.register first; text is never run.")
    raise TableError(f"No function is registered as {name!r}{hint}")


def _declared_inputs(value: Any) -> tuple[str, ...]:
    inputs = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not 1 <= len(inputs) <= 3 or any(word != "tensor" for word in inputs):
        raise TableError(f"inputs lists 'tensor' one to three times, not {value!r}.")
    return inputs


def as_tensor(name: str, value: Any, *, real: bool) -> Tensor:
    """A tensor from an option's numbers. With `real`, whole numbers become floats."""
    try:
        tensor = value if isinstance(value, Tensor) else torch.tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TableError(f"{name} must be an array of numbers: {error}.") from None
    whole = not (tensor.is_floating_point() or tensor.is_complex())
    by_numpy = isinstance(value, np.ndarray) and tensor.dtype == torch.float64
    is_cast = (real and whole) or by_numpy
    return tensor.to(torch.get_default_dtype()) if is_cast else tensor


def _joined(column: Mapping[str, Tensor] | None, given: Any, *, real: bool) -> Any:
    if not isinstance(given, Mapping):
        raise TableError(f"Tensors are given as a dict by name, not as {given!r}.")
    tensors = {str(name): as_tensor(name, value, real=real) for name, value in given.items()}
    return {**(column or {}), **tensors} if tensors else column


def _lists(tensors: Mapping[str, Tensor] | None) -> dict[str, Any]:
    return {name: tensor.tolist() for name, tensor in (tensors or {}).items()}


def _callback_columns(row: Row) -> Row:
    options = dict(row.options)
    parms = options.pop("parameters", None) or options.pop("parms", None) or {}
    buffers = options.pop("buffers", None) or {}
    options.pop("parms", None)
    return replace(
        row,
        options=options,
        parms=_joined(row.parms, parms, real=True),
        buffers=_joined(row.buffers, buffers, real=False),
    )


def _callback_options(row: Row) -> dict[str, Any]:
    columns = {"parameters": _lists(row.parms), "buffers": _lists(row.buffers)}
    return {name: values for name, values in columns.items() if values}


def _parmdict_columns(row: Row) -> Row:
    reserved = {key: value for key, value in row.options.items() if key.startswith("@")}
    return replace(row, options=reserved, parms=_joined(row.parms, row.plain_options, real=True))


register(
    "callback",
    Callback,
    "container",
    container=True,
    example={"fn": "square"},
    convert={"fn": registered_name, "inputs": _declared_inputs},
    choices={"output": ("tensor",)},
    to_columns=_callback_columns,
    to_options=_callback_options,
)
register(
    "parmdict",
    nn.ParameterDict,
    "container",
    signature=NO_OPTIONS,
    inputs=(),
    to_columns=_parmdict_columns,
    to_options=lambda row: _lists(row.parms),
    derive=lambda children, parms: {"_keys": dict.fromkeys(parms)},
)
