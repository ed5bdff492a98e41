"""Operators that work along axes."""

import math
from collections.abc import Callable
from functools import partial, reduce

import torch
from torch import Tensor

from workbench.catalog.dtypes import to_float64, to_same_as
from workbench.catalog.onnx.operator import LATEST, operator
from workbench.catalog.onnx.types import Float, Int, Ints, Number, axis_of, invalid

Reducer = Callable[[Tensor, tuple[int, ...], bool], Tensor]


def _reduce(
    apply: Reducer,
    alone: Callable[[Tensor], Tensor],
    data: Tensor,
    axes: Ints | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    if not axes and (noop_with_empty_axes or not data.ndim):
        return alone(data)
    dims = sorted({axis_of(axis, data.ndim, "axes") for axis in axes or range(data.ndim)})
    reduced = apply(data, tuple(dims), bool(keepdims))
    return reduced if reduced.dtype is data.dtype else to_same_as(reduced, data)


def _reduction(name: str, apply: Reducer, alone: Callable[[Tensor], Tensor] = torch.clone) -> None:
    """Register a reduction. `alone` is all that it does when there is no axis to reduce."""
    operator(name)(partial(_reduce, apply, alone))


def _extreme(is_max: bool, data: Tensor, dims: tuple[int, ...], keep: bool) -> Tensor:
    if all(data.shape[dim] for dim in dims):
        return data.amax(dims, keep) if is_max else data.amin(dims, keep)
    least, most = _bounds(data.dtype)
    return torch.full_like(data.sum(dims, keep), least if is_max else most, dtype=data.dtype)


def _bounds(dtype: torch.dtype) -> tuple[float, float]:
    if dtype.is_floating_point:
        return -math.inf, math.inf
    return (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _product(data: Tensor, dims: tuple[int, ...], keep: bool) -> Tensor:
    return reduce(lambda x, dim: x.prod(dim, keep), reversed(dims), data)


def _real(data: Tensor) -> Tensor:
    return data if data.is_floating_point() else to_float64(data)


def _sum_of(each: Callable[..., Tensor], data: Tensor, dims: tuple[int, ...], keep: bool) -> Tensor:
    return each(data).sum(dims, keep)


def _log_of_sum(data: Tensor, dims: tuple[int, ...], keep: bool) -> Tensor:
    return data.sum(dims, keep).log()


def _log_sum_exp(data: Tensor, dims: tuple[int, ...], keep: bool) -> Tensor:
    return data.to(torch.promote_types(data.dtype, torch.float32)).logsumexp(dims, keep)


def _mean(data: Tensor, dims: tuple[int, ...], keep: bool) -> Tensor:
    return _real(data).mean(dims, keep)


def _length(data: Tensor, dims: tuple[int, ...], keep: bool) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(_real(data), 2, dims, keep)
    return length


_reduction("ReduceSum", torch.sum)
_reduction("ReduceL1", partial(_sum_of, torch.abs), torch.abs)
_reduction("ReduceL2", _length, torch.abs)
_reduction("ReduceLogSum", _log_of_sum, torch.log)
_reduction("ReduceLogSumExp", _log_sum_exp)
_reduction("ReduceMean", _mean)
_reduction("ReduceMax", partial(_extreme, True))
_reduction("ReduceMin", partial(_extreme, False))
_reduction("ReduceProd", _product)
_reduction("ReduceSumSquare", partial(_sum_of, torch.square), torch.square)


def _position_of(
    find: Callable[..., Tensor],
    data: Number,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Tensor:
    axis = axis_of(axis, data.ndim)
    if select_last_index:
        return data.shape[axis] - 1 - find(data.flip(axis), axis, bool(keepdims))
    return find(data, axis, bool(keepdims))


operator("ArgMax", differentiable=False)(partial(_position_of, torch.argmax))
operator("ArgMin", differentiable=False)(partial(_position_of, torch.argmin))


def across(
    apply: Callable[[Tensor, int], Tensor],
    input: Float,
    *,
    axis: int | None = None,
    opset: int = LATEST,
) -> Tensor:
    """Before opset 13 it takes all axes from `axis` on as one."""
    axis = axis_of((1 if opset < 13 else -1) if axis is None else axis, input.ndim)
    if opset < 13 and axis < input.ndim - 1:
        return apply(input.flatten(axis), -1).reshape(input.shape)
    return apply(input, axis)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return torch.zeros_like(x).scatter(axis, x.argmax(axis, keepdim=True), 1)


def log_softmax(x: Tensor, axis: int) -> Tensor:
    """Log-softmax that stays accurate near 0, where torch's own rounds to exactly 0."""
    logs = x.log_softmax(axis, torch.promote_types(x.dtype, torch.float32))
    is_likely = logs > math.log(0.75)
    others = logs.exp().masked_fill(is_likely, 0).sum(axis, keepdim=True).clamp(max=0.5)
    return torch.where(is_likely, (-others).log1p(), logs).to(x.dtype)


operator("Softmax")(partial(across, torch.softmax))
operator("LogSoftmax")(partial(across, log_softmax))
operator("Hardmax", differentiable=False)(partial(across, _hardmax))


def _accumulate(
    apply: Callable[..., Tensor],
    neutral: int,
    x: Number,
    axis: Int,
    *,
    exclusive: int = 0,
    reverse: int = 0,
) -> Tensor:
    axis = axis_of(axis, x.ndim)
    x = x.flip(axis) if reverse else x
    if exclusive and x.shape[axis]:
        first = torch.full_like(x.narrow(axis, 0, 1), neutral)
        x = torch.cat([first, x.narrow(axis, 0, x.shape[axis] - 1)], axis)
    totals = apply(x, axis, dtype=x.dtype)
    return totals.flip(axis) if reverse else totals


operator("CumSum")(partial(_accumulate, torch.cumsum, 0))
operator("CumProd")(partial(_accumulate, torch.cumprod, 1))


@operator("TopK", outputs=2)
def top_k(
    X: Number, K: Ints, *, axis: int = -1, largest: int = 1, sorted: int = 1, results: int = 1
) -> tuple[Tensor, Tensor]:
    axis = axis_of(axis, X.ndim)
    if len(K) != 1 or not 0 <= K[0] <= X.shape[axis]:
        raise invalid("K", f"it must be one number from 0 to {X.shape[axis]}, not {K}")
    # Of equals the first must come first, which `topk` does not promise.
    values, indices = X.sort(dim=axis, descending=bool(largest), stable=True)
    return values.narrow(axis, 0, K[0]), indices.narrow(axis, 0, K[0])
