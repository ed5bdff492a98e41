"""Runs one process's part of a batch so that it gives what it would in the whole batch."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from workbench._torch import DispatchMode
from workbench.model.nested import map_tensors, tensors_in

_BATCH_NORM = inspect.signature(F.batch_norm)


@dataclass(frozen=True)
class BatchShard:
    """The samples of a batch that one process takes."""

    start: int
    size: int
    total: int
    # A process that is left without samples runs one all the same, since the others wait for it.
    is_counted: bool

    @classmethod
    def of(cls, total: int, rank: int, processes: int) -> Self:
        start, stop = (-(-total * at // processes) for at in (rank, rank + 1))
        return cls(start, stop - start, total, True) if stop > start else cls(0, 1, total, False)

    def take(self, batch: Any) -> Any:
        return map_tensors(lambda tensor: tensor.narrow(0, self.start, self.size), batch)

    @contextmanager
    def as_in_full_batch(self) -> Iterator[None]:
        with _SyncedBatchNorm(self), _FullBatchNoise(self):
            yield


class _SyncedBatchNorm(TorchFunctionMode):
    """Gives batch norms the whole batch's statistics.

    torch's SyncBatchNorm does not run on a CPU, and would replace the user's modules.
    """

    def __init__(self, shard: BatchShard) -> None:
        super().__init__()
        self._is_counted = shard.is_counted

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.batch_norm:
            (given := _BATCH_NORM.bind(*args, **kwargs)).apply_defaults()
            if given.arguments.pop("training"):
                return self._normalise(*given.arguments.values())
        return func(*args, **kwargs)

    def _normalise(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        momentum: float,
        eps: float,
    ) -> Tensor:
        values = x.movedim(1, -1).to(torch.promote_types(x.dtype, torch.float32))
        var, mean = (m.double() for m in torch.var_mean(values.flatten(0, -2), 0, correction=0))
        own = torch.stack([torch.ones_like(mean), mean, var + mean**2])
        count, total, squares = _AllReduce.apply(own * (x.numel() // len(mean) * self._is_counted))
        mean = total / count
        var = (squares / count - mean**2).clamp(min=0)
        for running, value in ((running_mean, mean), (running_var, var * count / (count - 1))):
            if running is not None:
                running.lerp_(value.detach().to(running), momentum)
        result: Tensor = (values - mean.to(values)) * (var + eps).rsqrt().to(values)
        result = result if weight is None else result * weight
        return (result if bias is None else result + bias).movedim(-1, 1).to(x.dtype)


class _AllReduce(torch.autograd.Function):
    """A differentiable sum over all processes."""

    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        dist.all_reduce(total := value.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return _AllReduce.forward(ctx, *gradients)


class _FullBatchNoise(DispatchMode):
    """Every process has the same seed, draws the whole batch's noise, and keeps its own part."""

    def __init__(self, shard: BatchShard) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._shard = shard

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, shard = kwargs or {}, self._shard
        is_random = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        if not (is_random and isinstance(args[0], Tensor | list)) or tensors_in(args[1:]):
            return func(*args, **kwargs)
        first, *others = args
        shape = list(first.shape if isinstance(first, Tensor) else first)
        # Samples lie along an axis of their own, or along the first with their heads or tokens.
        axis = shape.index(shard.size) if shard.size in shape else 0
        if not shape or shape[axis] % shard.size:
            return func(*args, **kwargs)
        each = shape[axis] // shard.size
        shape[axis] = each * shard.total

        def own(tensor: Tensor) -> Tensor:
            return tensor.narrow(axis, each * shard.start, each * shard.size)

        whole: Any = shape
        if isinstance(first, Tensor):  # Noise is drawn in the order of memory.
            order = sorted(range(first.ndim), key=first.stride, reverse=True)
            whole = torch.empty_permuted(shape, order, dtype=first.dtype, device=first.device)
            own(whole.zero_()).copy_(first)
        result = func(whole, *others, **kwargs)
        if result is whole:
            return first.copy_(own(whole))
        return map_tensors(lambda tensor: own(tensor).clone(), result)
