"""Operators that work value by value, and products of matrices."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from workbench.catalog.dtypes import to_dtype, to_float64, to_same_as
from workbench.catalog.onnx.operator import operator
from workbench.catalog.onnx.types import (
    Alike,
    Bool,
    Fixed,
    Float,
    Integer,
    Number,
    Real,
    invalid,
    wrong_shape,
)


def _on_floats(name: str, apply: Callable[[Tensor], Tensor], **facts: Any) -> None:
    @operator(name, kernel=apply, **facts)
    def function(X: Float) -> Tensor:
        return apply(X)


def _on_numbers(name: str, apply: Callable[[Tensor], Tensor], **facts: Any) -> None:
    @operator(name, kernel=apply, **facts)
    def function(X: Number) -> Tensor:
        return apply(X)


def _on_two(name: str, apply: Callable[[Tensor, Tensor], Tensor], **facts: Any) -> None:
    @operator(name, kernel=apply, **facts)
    def function(A: Number, B: Number) -> Tensor:
        return apply(A, B)


def _on_truths(name: str, apply: Callable[[Tensor, Tensor], Tensor]) -> None:
    @operator(name, kernel=apply, differentiable=False)
    def function(A: Bool, B: Bool) -> Tensor:
        return apply(A, B)


def _fold(apply: Callable[[Tensor, Tensor], Tensor], *data: Number) -> Tensor:
    return reduce(apply, data)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return a / b
    if not b.all():
        raise invalid("B", "whole numbers cannot be divided by 0")
    return a.div(b, rounding_mode="trunc")


_CURVES = """Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Expm1 Log Log1p Reciprocal Sigmoid
    Sin Sinh Sqrt Tan Tanh"""
for _name in _CURVES.split():
    _on_floats(_name, getattr(torch, _name.lower()))
_on_floats("HardSwish", F.hardswish)
_on_floats("Softplus", F.softplus)
for _name in ("Ceil", "Floor", "Round", "IsNaN"):
    _on_floats(_name, getattr(torch, _name.lower()), differentiable=False)
for _name in ("Abs", "Neg", "Relu"):
    _on_numbers(_name, getattr(torch, _name.lower()))
_on_numbers("Sign", torch.sign, differentiable=False)

_on_two("Add", torch.add)
_on_two("Sub", torch.sub)
_on_two("Mul", torch.mul)
_on_two("Div", _divide)
_on_two("Greater", torch.gt, differentiable=False)
_on_two("GreaterOrEqual", torch.ge, differentiable=False)
_on_two("Less", torch.lt, differentiable=False)
_on_two("LessOrEqual", torch.le, differentiable=False)
for _name in ("And", "Or", "Xor"):
    _on_truths(_name, getattr(torch, f"logical_{_name.lower()}"))
    _on_two(f"Bitwise{_name}", getattr(torch, f"bitwise_{_name.lower()}"), differentiable=False)
_on_numbers("BitwiseNot", torch.bitwise_not, differentiable=False)
operator("Max")(partial(_fold, torch.maximum))
operator("Min")(partial(_fold, torch.minimum))
operator("Sum")(partial(_fold, torch.add))
_on_floats("Det", torch.det)


@operator("BitShift", differentiable=False)
def bit_shift(X: Integer, Y: Integer, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return X << Y if direction == "LEFT" else X >> Y


@operator("BitCast", differentiable=False)
def bit_cast(input: Fixed, *, to: torch.dtype) -> Tensor:
    if to.itemsize != input.itemsize:
        raise invalid("to", f"{to} has not as many bits as {input.dtype}")
    return input.view(to)


@operator("Mean")
def mean(*data: Float) -> Tensor:
    return reduce(torch.add, data) / len(data)


@operator("Equal", differentiable=False)
def equal(A: Alike, B: Alike) -> Tensor:
    return A == B


@operator("Not", differentiable=False)
def not_(X: Bool) -> Tensor:
    return ~X


@operator("IsInf", differentiable=False)
def is_inf(X: Float, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (X.isneginf() & bool(detect_negative)) | (X.isposinf() & bool(detect_positive))


@operator("Where")
def where(condition: Bool, X: Alike, Y: Alike) -> Tensor:
    return torch.where(condition, X, Y)


@operator("Mod")
def mod(A: Number, B: Number, *, fmod: int = 0) -> Tensor:
    if not (B.is_floating_point() or B.all()):
        raise invalid("B", "whole numbers cannot be divided by 0")
    return A.fmod(B) if fmod else A.remainder(B)


@operator("Pow")
def power(X: Number, Y: Fixed) -> Tensor:
    if not X.is_floating_point():
        return to_same_as(to_float64(X) ** to_float64(Y) if Y.is_floating_point() else X**Y, X)
    # torch has quick ways for squares and roots, but only if it is given a number.
    is_number = type(Y) is Tensor and Y.is_cpu and not (Y.ndim or Y.requires_grad)
    return X ** float(Y) if is_number else (X**Y).to(X.dtype)


@operator("Clip")
def clip(input: Number, min: Real | None = None, max: Real | None = None) -> Tensor:
    return input if min is None and max is None else input.clamp(min, max)


@operator("Elu")
def elu(X: Float, *, alpha: float = 1.0) -> Tensor:
    return F.elu(X, alpha)


@operator("Gelu")
def gelu(X: Float, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    if approximate == "tanh" or X.dtype is not torch.float32:
        return F.gelu(X, approximate=approximate)
    # Far below zero, torch's own keeps only three digits, since it adds erf to 1.
    return torch.erfc(X * -(0.5**0.5)).mul(X).mul_(0.5)


@operator("HardSigmoid")
def hard_sigmoid(X: Float, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (alpha * X + beta).clamp(0, 1)


@operator("LeakyRelu")
def leaky_relu(X: Float, *, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(X, alpha)


@operator("PRelu")
def prelu(X: Number, slope: Number) -> Tensor:
    return torch.where(X < 0, X * slope, X)


@operator("Cast")
def cast(input: Tensor, *, to: torch.dtype, saturate: int = 1, round_mode: str = "up") -> Tensor:
    if saturate and to.is_floating_point and to.itemsize == 1:
        input = input.float().clamp(torch.finfo(to).min, torch.finfo(to).max)
    elif to is torch.float8_e4m3fn:  # It has no infinity, and torch may saturate by itself.
        input = input.float().where(input.float().abs() <= 464, torch.nan)
    return to_dtype(input, to)


@operator("CastLike")
def cast_like(
    input: Tensor, target_type: Fixed, *, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    return cast(input, to=target_type.dtype, saturate=saturate)


@operator("MatMul")
def matmul(A: Number, B: Number) -> Tensor:
    if A.is_cpu or A.is_floating_point():
        return A @ B
    return (A.cpu() @ B.cpu()).to(A.device)  # GPUs multiply no matrices of whole numbers.


@operator("Gemm")
def gemm(
    A: Number,
    B: Number,
    C: Number | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if B.ndim != 2:
        raise wrong_shape("B", f"it has {B.ndim} axes, not 2")
    A, B = A.mT if transA and A.ndim > 1 else A, B.T if transB else B
    C = C if beta else None
    if not A.is_floating_point():
        product = matmul(A, B)
        if alpha == 1 and (C is None or beta == 1):
            return product if C is None else (product + C).to(A.dtype)
        added = 0 if C is None else beta * to_float64(C)
        return to_same_as(alpha * to_float64(product) + added, A)
    if C is not None and A.ndim == 2:
        return torch.addmm(C, A, B, alpha=alpha, beta=beta)
    product = A @ B if alpha == 1 else alpha * (A @ B)
    return product if C is None else product.add(C.expand_as(product), alpha=beta)


@operator("Einsum")
def einsum(*Inputs: Number, equation: str) -> Tensor:
    if Inputs[0].is_floating_point():
        return torch.einsum(equation, *Inputs)
    return torch.einsum(equation, *(tensor.cpu() for tensor in Inputs)).to(Inputs[0])
