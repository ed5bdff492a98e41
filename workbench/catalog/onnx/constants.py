"""Operators that make constant or random tensors. Without an input tensor, they use the CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from workbench.catalog.dtypes import device_for
from workbench.catalog.holders import as_tensor
from workbench.catalog.onnx.operator import Operator, operator
from workbench.catalog.onnx.types import Fixed, Floats, Ints, dtype_of, invalid, scaled, wrong_shape
from workbench.catalog.option import to_python_value


class _Constant(Operator):
    """Makes its tensor once, and returns that same tensor from each call."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.made = constant(**self.attributes) if "value" in self.attributes else None

    def forward(self, *inputs: Any) -> Any:
        return super().forward(*inputs) if self.made is None or inputs else self.made


def _numbers(value: Any) -> Any:
    if value is not None:
        as_tensor("value", value, real=False)
    return to_python_value(value)


@operator(
    "Constant",
    base=_Constant,
    differentiable=False,
    convert={"value": _numbers, "dtype": dtype_of},
    example={"value": 1.0},
)
def constant(
    tensor: Tensor | None = None, *, value: Any = None, dtype: torch.dtype | None = None
) -> Tensor:
    """A few numbers as `value`, or a tensor that the row holds as `tensor`."""
    if value is not None:
        return torch.tensor(value, dtype=dtype, device="cpu")
    if tensor is None:
        raise invalid("value", "there is none")
    return tensor


@operator(
    "ConstantOfShape",
    differentiable=False,
    convert={"value": _numbers, "dtype": dtype_of, "input": to_python_value},
)
def constant_of_shape(
    input: Ints,
    *,
    value: Any = 0.0,
    dtype: torch.dtype | None = None,
    factors: Floats | None = None,
) -> Tensor:
    input = scaled(input, factors)
    if min(input, default=0) < 0:
        raise invalid("input", f"a size cannot be negative, as in {input}")
    return torch.full(input, value, dtype=dtype, device="cpu")


@operator("Range", differentiable=False)
def range_(start: Fixed, limit: Fixed, delta: Fixed, *, stash_type: int = 1) -> Tensor:
    first, last, step = start.item(), limit.item(), delta.item()
    if not step:
        raise invalid("delta", "it cannot be 0")
    steps = torch.arange(max(int(-((first - last) // step)), 0), device=start.device)
    steps = steps.double() if start.dtype is torch.float64 else steps
    return (first + step * steps).to(start.dtype)


@operator("EyeLike", differentiable=False)
def eye_like(input: Fixed, *, dtype: torch.dtype | None = None, k: int = 0) -> Tensor:
    if input.ndim != 2:
        raise wrong_shape("input", f"it has {input.ndim} axes, not 2")
    ones = torch.ones_like(input, dtype=dtype, device=device_for(dtype, input.device))
    return ones.triu(k).tril(k)


def random_like(
    like: Tensor,
    dtype: torch.dtype | None,
    seed: float | None,
    fill: Callable[..., Tensor],
    *args: float,
) -> Tensor:
    """A tensor filled by `fill`. A seed gives the same values in each call, on any device."""
    dtype = dtype or like.dtype
    device = device_for(dtype, like.device)
    if seed is None:
        return fill(torch.empty(like.shape, dtype=dtype, device=device), *args)
    values = torch.empty(like.shape, dtype=dtype, device="cpu")
    return fill(values, *args, generator=torch.Generator("cpu").manual_seed(hash(seed))).to(device)


_RANDOM: Any = {"deterministic": False, "differentiable": False}


@operator("RandomNormalLike", **_RANDOM)
def random_normal_like(
    input: Fixed,
    *,
    dtype: torch.dtype | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return random_like(input, dtype, seed, Tensor.normal_, mean, scale)


@operator("RandomUniformLike", **_RANDOM)
def random_uniform_like(
    input: Fixed,
    *,
    dtype: torch.dtype | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return random_like(input, dtype, seed, Tensor.uniform_, low, high)


@operator("RandomNormal", **_RANDOM)
def random_normal(
    *,
    shape: Ints,
    dtype: torch.dtype = torch.float32,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return random_like(torch.empty(shape, device="cpu"), dtype, seed, Tensor.normal_, mean, scale)


@operator("RandomUniform", **_RANDOM)
def random_uniform(
    *,
    shape: Ints,
    dtype: torch.dtype = torch.float32,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return random_like(torch.empty(shape, device="cpu"), dtype, seed, Tensor.uniform_, low, high)
