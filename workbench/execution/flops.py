"""FLOPs of the products that torch's counter has no formula for. A multiply-add counts as two."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

Formula = Callable[[Sequence[Any], Any], int]


def own_flops(func: Any, args: Sequence[Any], result: Any) -> int | None:
    """The cost of one call of an operation, or None if there is no formula for it here."""
    name = func.__name__.partition(".")[0]
    if getattr(func, "namespace", "") == "quantized":
        return _quantized(name, args, result)
    formula = _FORMULAS.get(name)
    return 2 * formula(args, result) if formula else None


def _quantized(name: str, args: Sequence[Any], result: Any) -> int | None:
    if name.startswith(("linear", "matmul")) and not name.endswith(("pack", "pack_fp16")):
        return 2 * _product(0)(args, result)
    if name.startswith("conv") and _has_weights(packed := args[2 if "add" in name else 1]):
        # Each value on the side of the weight's first axis meets one slice of the weight.
        values = args[0] if "transpose" in name else result
        return 2 * int(values.numel() * math.prod(packed.weight().shape[1:]))
    if name.endswith("_cell_dynamic"):
        return 2 * _steps(args[0]) * sum(int(packed.unpack()[0].numel()) for packed in args[2:4])
    return None


def _has_weights(value: Any) -> bool:
    return not isinstance(value, Tensor) and hasattr(value, "weight")


def _product(position: int) -> Formula:
    """For a product that sums over the last axis of the operand at this position."""
    return lambda args, result: int(result.numel() * args[position].shape[-1])


def _steps(inputs: Tensor) -> int:
    """The time steps of all samples together. A packed sequence has no padding among them."""
    return math.prod(inputs.shape[:-1])


def _layers_of(args: Sequence[Any]) -> Sequence[Any]:
    """A recurrent operation's weights come just before its first flag."""
    flag = next(at for at, arg in enumerate(args) if isinstance(arg, bool))
    layers: Sequence[Any] = args[flag - 1]
    return layers


def _recurrent(args: Sequence[Any], result: Any) -> int:
    return _steps(args[0]) * sum(w.numel() for w in _layers_of(args) if w.ndim == 2)


def _quantized_recurrent(args: Sequence[Any], result: Any) -> int:
    # A cell gives its two packed matrices only as the last part of its saved state.
    packed = (matrix for cell in _layers_of(args) for matrix in cell.__getstate__()[0][-1])
    return _steps(args[0]) * sum(int(matrix.unpack()[0].numel()) for matrix in packed)


def _bilinear(args: Sequence[Any], result: Any) -> int:
    first, weight, second = args[:3]
    return _steps(first) * int(weight.numel() + weight.shape[0] * second.shape[-1])


_FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), _recurrent),
    **dict.fromkeys(("quantized_lstm", "quantized_gru"), _quantized_recurrent),
    **dict.fromkeys(("mv", "dot", "vdot", "_int_mm", "_weight_int8pack_mm"), _product(0)),
    **dict.fromkeys(("_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu"), _product(0)),
    "addmv": _product(1),
    "addbmm": lambda args, result: len(args[1]) * _product(1)(args, result),
    "_trilinear": _bilinear,
}
