"""Norms and dropout. They go by their own attributes, not by the module's train or eval mode."""

import torch
from torch import Tensor
from torch.nn import functional as F

from workbench.catalog.onnx.constants import random_like
from workbench.catalog.onnx.operator import operator
from workbench.catalog.onnx.types import Bool, Fixed, Float, Real, axis_of, invalid, unsupported


@operator("BatchNormalization", outputs=3)
def batch_normalization(
    X: Float,
    scale: Float,
    B: Float,
    input_mean: Fixed,
    input_var: Fixed,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    results: int = 1,
) -> tuple[Tensor, ...]:
    shape, others = (-1, *[1] * (X.ndim - 2)), (0, *range(2, X.ndim))
    var, mean, stats = input_var, input_mean, []
    are_fixed = not (mean.requires_grad or var.requires_grad)
    if training_mode:
        var, mean = torch.var_mean(X, others, correction=0)
        pairs = (input_mean, mean), (input_var, var)
        stats = [old.lerp(new.to(old), 1 - momentum) for old, new in pairs]
    elif results > 1:
        raise unsupported("results", "more than one needs training_mode=1")
    elif are_fixed and X.ndim > 1 and X.dtype == scale.dtype == var.dtype:
        return (F.batch_norm(X, mean, var, scale, B, eps=epsilon),)
    gain = scale * (var + epsilon).rsqrt()
    return ((X - mean.view(shape)) * gain.view(shape) + B.view(shape)).to(X.dtype), *stats


@operator("InstanceNormalization")
def instance_normalization(
    input: Float, scale: Float, B: Float, *, epsilon: float = 1e-5
) -> Tensor:
    return torch.group_norm(input, input.shape[1], scale, B, epsilon)


@operator("LayerNormalization", outputs=3)
def layer_normalization(
    X: Float,
    Scale: Float,
    B: Float | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    results: int = 1,
) -> tuple[Tensor, ...]:
    shape = X.shape[axis_of(axis, X.ndim) :]
    if Scale.shape == shape and (B is None or B.shape == shape):
        Y = F.layer_norm(X, shape, Scale, B, epsilon)
    else:
        Y = F.layer_norm(X, shape, eps=epsilon) * Scale + (0 if B is None else B)
    if results == 1:
        return (Y,)
    var, mean = torch.var_mean(X.float(), tuple(range(-len(shape), 0)), correction=0, keepdim=True)
    return Y, mean, (var + epsilon).rsqrt()


@operator("LRN")
def lrn(
    X: Float, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    x = X.to(torch.promote_types(X.dtype, torch.float32))
    squares = F.pad(x.square().movedim(1, -1), ((size - 1) // 2, size // 2)).unfold(-1, size, 1)
    return (x * (bias + alpha * squares.mean(-1).movedim(-1, 1)).pow(-beta)).to(X.dtype)


@operator("LpNormalization")
def lp_normalization(input: Float, *, axis: int = -1, p: int = 2) -> Tensor:
    return F.normalize(input, p, axis_of(axis, input.ndim), torch.finfo(input.dtype).tiny)


@operator("Dropout", outputs=2, deterministic=False)
def dropout(
    data: Float,
    ratio: Real | None = None,
    training_mode: Bool | None = None,
    *,
    seed: int | None = None,
    results: int = 1,
) -> tuple[Tensor, ...]:
    ratio = 0.5 if ratio is None else ratio
    if not 0 <= ratio < 1:
        raise invalid("ratio", f"it must be from 0 to under 1, not {ratio}")
    if training_mode is None or not training_mode or not ratio:
        return (data,) if results == 1 else (data, torch.ones_like(data, dtype=torch.bool))
    kept = random_like(data, torch.float32, seed, Tensor.uniform_, 0, 1) >= ratio
    return data * kept / (1 - ratio), kept
