"""Annotations that say what an operator's inputs may be, and the errors that operators raise."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor

from workbench.errors import TableError

# By the number that ONNX gives each.
DTYPES: dict[int, torch.dtype] = {
    number: getattr(torch, name)
    for number, name in {
        **dict(enumerate(("float32", "uint8", "int8", "uint16", "int16", "int32", "int64"), 1)),
        **dict(enumerate(("bool", "float16", "float64", "uint32", "uint64", "complex64"), 9)),
        **dict(enumerate(("complex128", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz"), 15)),
        **dict(enumerate(("float8_e5m2", "float8_e5m2fnuz"), 19)),
    }.items()
}
FLOATS, INTEGERS, BOOLEANS, SEQUENCE = "floating-point", "integer", "boolean", "a sequence"


def category_of(dtype: torch.dtype | None) -> str:
    """A dtype's category. Precision is ignored, so that `half()` and autocast still work."""
    if dtype is None:
        return SEQUENCE
    return FLOATS if dtype.is_floating_point else BOOLEANS if dtype is torch.bool else INTEGERS


@dataclass(frozen=True)
class InputSpec:
    """What an operator accepts as one of its inputs."""

    categories: tuple[str, ...] = (FLOATS, INTEGERS, BOOLEANS)
    # Whether all inputs that are annotated alike must be of one sort.
    must_match: bool = False
    # Whether a file's floating-point weight in this place is a parameter.
    trains: bool = True
    # For a size, an axis or the like, which may be an option: it makes Python numbers of a tensor,
    # and a file has it in this dtype and rank.
    read: Callable[[Any], Any] | None = None
    dtype: torch.dtype | None = None
    rank: int = 0


def _several(value: Any) -> tuple[Any, ...]:
    values = value.tolist() if isinstance(value, Tensor) else value
    return tuple(values) if isinstance(values, list | tuple) else (values,)


def _one(value: Any) -> Any:
    (only,) = _several(value.reshape(-1) if isinstance(value, Tensor) else value)
    return only


Float = Annotated[Tensor, InputSpec((FLOATS,))]
Number = Annotated[Tensor, InputSpec((FLOATS, INTEGERS), must_match=True)]
Integer = Annotated[Tensor, InputSpec((INTEGERS,))]
Bool = Annotated[Tensor, InputSpec((BOOLEANS,))]
Alike = Annotated[Tensor, InputSpec(must_match=True)]
# Statistics, scales of quantisation, and tensors of which only the shape or the dtype is used.
Fixed = Annotated[Tensor, InputSpec(trains=False)]
Sequence = Annotated[list[Tensor], InputSpec((SEQUENCE,))]
Anything = Annotated[Any, InputSpec((FLOATS, INTEGERS, BOOLEANS, SEQUENCE))]

Ints = Annotated[tuple[int, ...], InputSpec((INTEGERS,), False, False, _several, torch.int64, 1)]
Int = Annotated[int, InputSpec((INTEGERS, FLOATS), False, False, _one, torch.int64)]
Floats = Annotated[
    tuple[float, ...], InputSpec((FLOATS,), False, False, _several, torch.float32, 1)
]
Boxes = Annotated[Any, InputSpec((FLOATS,), False, False, _several, torch.float32, 2)]
Real = Annotated[float, InputSpec(trains=False, read=_one, dtype=torch.float32)]


class OperatorError(Exception):
    """An operator cannot use the input or the option `name`. `cause` says why."""

    def __init__(self, name: str, cause: str) -> None:
        self.name, self.cause = name, cause


def invalid(name: str, why: str) -> OperatorError:
    return OperatorError(name, f"has an invalid value: {why}")


def wrong_shape(name: str, why: str) -> OperatorError:
    return OperatorError(name, f"has an incompatible shape: {why}")


def unsupported(name: str, why: str) -> OperatorError:
    return OperatorError(name, f"is valid but not supported: {why}")


# By operator, the positions of the inputs that its `factors` apply to, in turns.
SCALED_INPUTS: dict[str, tuple[int, ...]] = dict.fromkeys(("Reshape", "Expand", "Split"), (1,)) | {
    "ConstantOfShape": (0,),
    "Resize": (3,),
    "Slice": (1, 2),
}


def scaled(sizes: tuple[int, ...], factors: tuple[float, ...] | None) -> tuple[int, ...]:
    """A width edit gives a row `factors` if its sizes are computed, or shared with other rows."""
    if not factors:
        return sizes
    if len(factors) != len(sizes):
        raise wrong_shape("factors", f"it has {len(factors)} values for {len(sizes)} sizes")
    return tuple(round(size * factor) for size, factor in zip(sizes, factors, strict=True))


def required(name: str, value: Tensor | None) -> Tensor:
    """A required input that comes after an optional one."""
    if value is None:
        raise OperatorError(name, "is missing")
    return value


def axis_of(axis: int, rank: int, name: str = "axis") -> int:
    """An axis counted from the front. One that does not exist is refused."""
    if not -rank <= axis < rank:
        raise invalid(name, f"there is no axis {axis} among {rank}")
    return axis % rank


def dtype_of(value: Any) -> torch.dtype | None:
    """A dtype from torch's dtype, its name, or ONNX's number for it, where 0 means none."""
    if value is None or (isinstance(value, int | float | np.number) and value == 0):
        return None
    if isinstance(value, str):
        found = vars(torch).get(value.lower())
    else:
        found = DTYPES.get(value) if isinstance(value, int) else value
    if not isinstance(found, torch.dtype):
        raise TableError(f"The type {value!r} is not supported: torch has no dtype for it.")
    return found
