"""Hooks a tensor's gradient, whatever later operations do to the tensor in place."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

Receiver = Callable[[Tensor], None]


def on_gradient(tensor: Tensor, receive: Receiver) -> RemovableHandle | None:
    """Call `receive` with the tensor's gradient, if it gets one.

    Only a leaf outlives its graph, so only for a leaf is there a handle that removes the hook.
    """
    if not tensor.requires_grad:
        return None
    node, base = tensor.grad_fn, tensor._base
    if node is None:
        handle: RemovableHandle = tensor.register_hook(lambda g: _deliver(receive, 0, [g]))
        return handle
    if base is not None and base.grad_fn is not None and base.dtype == tensor.dtype:
        view = _ViewHook(tensor, base, receive)
        base.grad_fn.register_prehook(partial(_deliver, view.through_base, base.output_nr))
        receive = view.directly
    node.register_prehook(partial(_deliver, receive, tensor.output_nr))
    return None


def _deliver(receive: Receiver, position: int, gradients: Sequence[Tensor | None]) -> None:
    if (gradient := gradients[position]) is not None:
        receive(gradient.detach() if gradient.requires_grad else gradient)


@cache
def _empty(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(0, dtype=dtype, device=device)


class _ViewHook:
    """Gets a view's gradient from its base's hook, if the view was changed in place.

    A linear layer's output for a 3-d input is a view. An in-place operation rewrites the view's
    history, so its own hooks miss what flows that way. Its base's hooks see all of it.
    """

    def __init__(self, view: Tensor, base: Tensor, receive: Receiver) -> None:
        self._receive = receive
        # It shares the view's version counter, without keeping its memory alive.
        self._alias, self._version = view.detach(), view._version
        is_plain = type(view) is Tensor
        self._alias.data = _empty(view.dtype, view.device) if is_plain else view.new_empty(0)
        self._base = base.shape, base.stride()
        self._view = view.shape, view.stride(), view.storage_offset() - base.storage_offset()

    def directly(self, gradient: Tensor) -> None:
        if self._alias._version == self._version:
            self._receive(gradient)

    def through_base(self, gradient: Tensor) -> None:
        if self._alias._version != self._version:
            laid_out = gradient.new_empty_strided(*self._base).copy_(gradient)
            self._receive(laid_out.as_strided(*self._view))
