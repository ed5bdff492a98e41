"""Checks labels and indices before the kernel that uses them runs.

On CUDA, an index out of range fails a device-side assertion. After that no tensor on the GPU can
be read, so the weights are lost with the process. MPS may give a wrong result without any error.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from workbench._torch import current_dispatch_mode, without_dispatch_modes
from workbench.errors import ErrorCode, TableError
from workbench.model.devices import model_placement

# The label that torch's losses skip, unless they are told another.
IGNORE_INDEX = -100
# Devices on which torch raises an ordinary error by itself.
_SAFE_DEVICES = ("cpu", "meta")


class OutOfRange(TableError):
    """A label, an index or a probability that the function it was passed to cannot take."""

    code = ErrorCode.OUT_OF_RANGE


class BoundsGuard(TorchFunctionMode):
    """Raises `OutOfRange` before a loss, an embedding or `one_hot` gets a value out of range.

    Each check waits for the device, so gathering, scattering and indexing, which some models do
    in every layer, are checked only with `indexing`.
    """

    def __init__(self, *, indexing: bool = False) -> None:
        super().__init__()
        self._checks = _CHECKS | _INDEXING_CHECKS if indexing else _CHECKS

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Reading a value would break a compiled graph.
        if not torch.compiler.is_compiling() and (check := self._checks.get(func)):
            # A fake or vmapped tensor has no value to read. If the call itself is malformed,
            # torch says so below, before it starts a kernel.
            with suppress(RuntimeError, TypeError, IndexError, AttributeError), _unrecorded():
                check(*args, **kwargs)
        return func(*args, **kwargs)


def bounds_checked(model: nn.Module, *, indexing: bool = False) -> AbstractContextManager[Any]:
    """A `BoundsGuard` for the model's forward pass, if its device needs one."""
    device = model_placement(model).device
    is_safe = device is None or device.type in _SAFE_DEVICES
    return nullcontext() if is_safe else BoundsGuard(indexing=indexing)


def _unrecorded() -> AbstractContextManager[Any]:
    """A check is no part of the model, so a dispatch mode that records operations must miss it."""
    # Disabling the modes imports much of the compiler.
    return without_dispatch_modes() if current_dispatch_mode() else nullcontext()


def _first_outside(values: Tensor, low: int, high: int, ignored: int | None = None) -> float | None:
    """The first value that is NaN, or is not from `low` to `high` inclusive."""
    # In a narrow integer type, the bounds themselves would overflow.
    values = values.detach() if values.is_floating_point() else values.long()
    is_bad = ~((values >= low) & (values <= high))
    if ignored is not None:
        is_bad &= values != ignored
    return values[is_bad][0].item() if is_bad.any() else None


def _check_labels(labels: Tensor, classes: int, ignored: int | None = None) -> None:
    if labels.is_floating_point():  # Class probabilities index nothing.
        return
    if (label := _first_outside(labels, 0, classes - 1, ignored)) is not None:
        hint = "" if ignored is None else f" The label {ignored} marks a target to ignore."
        raise OutOfRange(
            f"The label {label} is out of range: the output has {classes} classes, so labels go "
            f"from 0 to {classes - 1}.{hint}"
        )


def _cross_entropy(input: Tensor, target: Tensor, **named: Any) -> None:
    ignore_index = named.get("ignore_index", IGNORE_INDEX)  # Torch passes all others by name.
    _check_labels(target, input.shape[min(input.ndim - 1, 1)], ignore_index)


def _linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, target: Tensor, ignore_index: int | None = None, **_: Any
) -> None:
    ignored = IGNORE_INDEX if ignore_index is None else ignore_index
    _check_labels(target, len(linear_weight), ignored)


def _multi_margin(input: Tensor, target: Tensor, *_: Any, **__: Any) -> None:
    _check_labels(target, input.shape[-1])


def _multilabel_margin(input: Tensor, target: Tensor, *_: Any, **__: Any) -> None:
    _check_labels(target, input.shape[-1], -1)


def _one_hot(tensor: Tensor, num_classes: int = -1) -> None:
    _check_labels(tensor, int(tensor.max()) + 1 if num_classes == -1 else num_classes)


def _binary_cross_entropy(input: Tensor, target: Tensor, *_: Any, **__: Any) -> None:
    if (value := _first_outside(input, 0, 1)) is not None:
        raise OutOfRange(
            f"Binary cross-entropy takes probabilities from 0 to 1, but an output is {value:.4g}. "
            'For logits, use the loss "bcelogits".'
        )
    if (value := _first_outside(target, 0, 1)) is not None:
        raise OutOfRange(f"Binary cross-entropy takes targets from 0 to 1, but one is {value:.4g}.")


def _embedding(input: Tensor, weight: Tensor, *_: Any, **__: Any) -> None:
    if (index := _first_outside(input, 0, len(weight) - 1)) is not None:
        raise OutOfRange(
            f"The id {index} is out of range: the embedding has {len(weight)} entries, so ids go "
            f"from 0 to {len(weight) - 1}."
        )


def _check_index(index: Tensor, size: int, *, may_be_negative: bool) -> None:
    if (found := _first_outside(index, -size * may_be_negative, size - 1)) is not None:
        raise OutOfRange(f"The index {found} is out of range for a dimension of size {size}.")


def _along_dimension(input: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> None:
    _check_index(index, input.shape[dim], may_be_negative=False)


def _subscript(tensor: Tensor, key: Any, *_: Any) -> None:
    def is_mask(part: Any) -> bool:
        return isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8)

    def dimensions(part: Any) -> int:
        if part is None or part is Ellipsis or isinstance(part, bool):
            return 0
        return part.ndim if is_mask(part) else 1

    parts, dim = key if isinstance(key, tuple) else (key,), 0
    for part in parts:
        if part is Ellipsis:
            dim += tensor.ndim - sum(map(dimensions, parts))
        elif isinstance(part, Tensor) and not is_mask(part):
            _check_index(part, tensor.shape[dim], may_be_negative=True)
        dim += dimensions(part)


# Each check names its parameters as torch does, since a caller may pass them by keyword.
_CHECKS: dict[Any, Callable[..., None]] = {
    F.cross_entropy: _cross_entropy,
    F.nll_loss: _cross_entropy,
    F.multi_margin_loss: _multi_margin,
    F.multilabel_margin_loss: _multilabel_margin,
    F.binary_cross_entropy: _binary_cross_entropy,
    F.one_hot: _one_hot,
    F.embedding: _embedding,
    F.embedding_bag: _embedding,
}
if hasattr(F, "linear_cross_entropy"):  # Older versions of torch lack it.
    _CHECKS[F.linear_cross_entropy] = _linear_cross_entropy
_INDEXING_CHECKS: dict[Any, Callable[..., None]] = {
    Tensor.__getitem__: _subscript,
    Tensor.__setitem__: _subscript,
    **{
        function: _along_dimension
        for name in ("gather", "index_select", "index_add", "scatter", "scatter_add")
        for function in (getattr(torch, name), getattr(Tensor, name))
    },
    **dict.fromkeys((Tensor.index_add_, Tensor.scatter_, Tensor.scatter_add_), _along_dimension),
}
