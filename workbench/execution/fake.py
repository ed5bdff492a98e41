"""Tensors without values, and what an operation would make of them.

Torch's own FakeTensorMode takes as long as a small real pass. Here each distinct operation runs
once on the meta device, and after that costs a lookup.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter
from torch.utils.flop_counter import flop_registry

from workbench import _torch
from workbench._torch import DispatchMode
from workbench.execution.flops import own_flops
from workbench.library_errors import Symptom, has_symptom

aten = torch.ops.aten

# Several times faster to test for than `is_lazy`.
LAZY: tuple[type, ...] = (UninitializedBuffer, UninitializedParameter)
_RECURRENT = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)


class NeedsValues(Exception):
    """The pass cannot go on without real values."""


class TensorMeta(NamedTuple):
    """The shape, strides and dtype of a tensor."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        if type(tensor) in LAZY or tensor.is_nested:
            return cls((), (), tensor.dtype)
        if tensor.layout != torch.strided:
            return cls(tuple(tensor.shape), (0,) * tensor.ndim, tensor.dtype)
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)


class FakeTensor(Tensor):
    """A tensor without values. It names a real device, so that `forward` takes its usual path."""

    __torch_function__ = _torch.no_torch_function

    def __new__(cls, meta: TensorMeta, device: torch.device) -> Self:
        fake: Self = _torch.make_wrapper_subclass(
            cls, meta.shape, meta.stride, dtype=meta.dtype, device=device
        )
        # A compiled extension that reads it gets an exception, and not a null pointer.
        _torch.forbid_data_pointer(fake)
        return fake

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise RuntimeError("This tensor has no values. It is left over from finding shapes.")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FakeTensor(size={tuple(self.shape)}, dtype={self.dtype})"


class MetaResult(NamedTuple):
    """An operation's result, with a `TensorMeta` for each tensor, and its FLOPs."""

    result: Any
    flops: int
    # Whether the result is the first operand itself, as for an operation in place.
    is_operand: bool


@lru_cache(maxsize=16384)
def run_on_meta(
    func: Any, args: tuple[Any, ...], kwargs: tuple[tuple[str, Any], ...]
) -> MetaResult:
    """Run an operation on the meta device, and cache the result.

    A tensor is given as its `TensorMeta`, a list as a tuple, and anything else as `(type, value)`,
    so that the cache tells 1 from 1.0.
    """
    operands = [_unfreeze(arg) for arg in args]
    counter = _FlopCounter()  # type: ignore[no-untyped-call]
    try:
        with counter:
            if func in _RECURRENT:
                result = _run_recurrent(func, operands)
            else:
                result = func(*operands, **{name: _unfreeze(value) for name, value in kwargs})
    except Exception as error:
        if isinstance(error, NotImplementedError) or has_symptom(error, Symptom.NEEDS_VALUES):
            raise NeedsValues from error
        raise
    is_operand = isinstance(result, Tensor) and bool(operands) and result is operands[0]
    if is_operand and TensorMeta.of(result) != args[0]:
        raise NeedsValues  # A fake tensor cannot change its shape in place.
    flops = own_flops(func, operands, result) if func in _RECURRENT else counter.flops
    return MetaResult(_metas(result), flops or 0, is_operand)


def _unfreeze(frozen: Any) -> Any:
    if isinstance(frozen, TensorMeta):
        return torch.empty_strided(frozen.shape, frozen.stride, dtype=frozen.dtype, device="meta")
    if frozen and isinstance(frozen[0], type):
        return torch.device("meta") if frozen[0] is torch.device else frozen[1]
    return [_unfreeze(item) for item in frozen]


def _metas(result: Any) -> Any:
    if isinstance(result, list | tuple):
        return type(result)(map(_metas, result))
    if isinstance(result, Tensor) and (result.is_nested or result.layout != torch.strided):
        raise NeedsValues
    return TensorMeta.of(result) if isinstance(result, Tensor) else result


def _run_recurrent(func: Any, operands: Sequence[Any]) -> Any:
    """Run one time step only. The meta device would run them all, and they are alike."""
    inputs, *others = operands
    time = int(others[-1])  # batch_first
    output, *states = func(inputs.narrow(time, 0, 1), *others)
    steps = output.new_empty(inputs.shape[time], inputs.shape[1 - time], output.shape[-1])
    return steps.transpose(0, time), *states


class _FlopCounter(DispatchMode):
    """Decomposes composite operations, and applies torch's FLOP formulas to their parts."""

    flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        formula = flop_registry.get(func.overloadpacket)
        if formula is None and (kernel := _torch.composite_kernel(func)):
            with self:
                return kernel(*args, **kwargs)
        if func is aten.native_batch_norm.default:  # Its meta kernel takes milliseconds.
            statistics = args[0].shape[1] if args[5] else 0  # It has them only in training.
            return torch.empty_like(args[0]), *(args[0].new_empty(statistics) for _ in range(2))
        result = func(*args, **kwargs)
        if not formula:
            self.flops += own_flops(func, args, result) or 0
        else:
            if args[0].dtype != args[1].dtype:
                raise NeedsValues  # The meta device lets this pass, and real ones mostly do not.
            self.flops += formula(*args, **kwargs, out_val=result)
        return result
