"""Operators that make values from nothing but sizes. Without a tensor to go by, on the host."""

from typing import Any

import torch
from torch import Tensor

from workbench.catalog.holders import as_tensor
from workbench.catalog.onnx.operator import Operator, operator
from workbench.catalog.onnx.types import (
    Fixed,
    Ints,
    dtype_of,
    invalid,
    misshapen,
)
from workbench.catalog.option import plain


class _Constant(Operator):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.made = constant(**self.attributes) if "value" in self.attributes else None

    def forward(self, *inputs: Any) -> Any:
        return super().forward(*inputs) if self.made is None or inputs else self.made


def _numbers(value: Any) -> Any:
    if value is not None:
        as_tensor("value", value, real=False)
    return plain(value)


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
    convert={"value": _numbers, "dtype": dtype_of, "input": plain},
)
def constant_of_shape(input: Ints, *, value: Any = 0.0, dtype: torch.dtype | None = None) -> Tensor:
    if min(input, default=0) < 0:
        raise invalid("input", f"a size cannot be negative, as in {input}")
    return torch.full(input, value, dtype=dtype, device="cpu")


@operator("Range", differentiable=False)
def range_(start: Fixed, limit: Fixed, delta: Fixed, *, stash_type: int = 1) -> Tensor:
    first, last, step = start.item(), limit.item(), delta.item()
    if not step:
        raise invalid("delta", "it cannot be 0")
    steps = torch.arange(max(int(-((first - last) // step)), 0), device=start.device)
    return (first + step * (steps.double() if start.dtype is torch.float64 else steps)).to(
        start.dtype
    )


@operator("EyeLike", differentiable=False)
def eye_like(input: Fixed, *, dtype: torch.dtype | None = None, k: int = 0) -> Tensor:
    if input.ndim != 2:
        raise misshapen("input", f"it has {input.ndim} axes, not 2")
    return torch.ones_like(input, dtype=dtype).triu(k).tril(k)


def generator(seed: float | None, device: torch.device) -> torch.Generator | None:
    """With a seed, each call draws the same."""
    return None if seed is None else torch.Generator(device).manual_seed(hash(seed))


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
    return input.new_empty(input.shape, dtype=dtype).normal_(
        mean, scale, generator=generator(seed, input.device)
    )


@operator("RandomUniformLike", **_RANDOM)
def random_uniform_like(
    input: Fixed,
    *,
    dtype: torch.dtype | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return input.new_empty(input.shape, dtype=dtype).uniform_(
        low, high, generator=generator(seed, input.device)
    )


@operator("RandomNormal", **_RANDOM)
def random_normal(
    *,
    shape: Ints,
    dtype: torch.dtype = torch.float32,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return random_normal_like(torch.empty(shape), dtype=dtype, mean=mean, scale=scale, seed=seed)


@operator("RandomUniform", **_RANDOM)
def random_uniform(
    *,
    shape: Ints,
    dtype: torch.dtype = torch.float32,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return random_uniform_like(torch.empty(shape), dtype=dtype, low=low, high=high, seed=seed)
