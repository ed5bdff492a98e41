"""Detects the end of each backward pass that fills in a model's gradients."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from workbench import _torch


class BackwardTracker:
    """Calls `on_end` with a backward pass's id, and whether it added to earlier gradients."""

    def __init__(self, on_end: Callable[[int, bool], None]) -> None:
        self._on_end = on_end
        self._hooks: dict[int, tuple[weakref.ref[Tensor], RemovableHandle]] = {}
        self._task = -1
        # One parameter, its gradient and the gradient's version counter after the last pass.
        # They show whether the gradients have been cleared since.
        self._last_gradient: tuple[weakref.ref[Tensor], weakref.ref[Tensor], int] | None = None
        self._first: weakref.ref[Tensor] | None = None
        self._has_added: bool | None = None

    @property
    def is_following(self) -> bool:
        return bool(self._hooks)

    def follow(self, parameters: Iterable[Tensor]) -> None:
        """Hook exactly these parameters. It is called often, since edits and loops change them."""
        old, self._hooks = self._hooks, {}
        for parameter in parameters:
            if id(parameter) in old and old[id(parameter)][0]() is parameter:
                self._hooks[id(parameter)] = old.pop(id(parameter))
            elif parameter.requires_grad and not is_lazy(parameter):
                handle = parameter.register_post_accumulate_grad_hook(self._on_accumulated)
                self._hooks[id(parameter)] = weakref.ref(parameter), handle
        for _, handle in old.values():
            handle.remove()

    def adopt_gradients(self) -> bool:
        """Treat existing gradients as those of an unseen pass, and return whether there are any."""
        for reference, _ in self._hooks.values():
            parameter = reference()
            if parameter is not None and parameter.grad is not None and parameter.grad.any():
                self._remember(parameter)
                return True
        return False

    def allow_for_clipping(self) -> None:
        """Treat gradients that changed in place, and are not zero, as clipped and not cleared."""
        if self._last_gradient and (parameter := self._last_gradient[0]()) is not None:
            gradient = self._last_gradient[1]()
            if gradient is None or gradient is not parameter.grad:
                return
            if gradient._version != self._last_gradient[2] and gradient.any():
                self._remember(parameter)

    def _remember(self, parameter: Tensor) -> None:
        if (gradient := parameter.grad) is not None:
            self._last_gradient = weakref.ref(parameter), weakref.ref(gradient), gradient._version

    def _on_accumulated(self, parameter: Tensor) -> None:
        if (task := _torch.current_backward_id()) != self._task:
            self._task, self._first = task, weakref.ref(parameter)
            self._queue_end()
        if (
            self._has_added is None
            and self._last_gradient
            and self._last_gradient[0]() is parameter
        ):
            self._has_added = self._is_last_gradient_intact(additions=1)

    def _queue_end(self, *_: Any) -> None:
        # Queued twice, so that it runs after DistributedDataParallel has averaged the gradients.
        _torch.after_backward(lambda: _torch.after_backward(self._end))

    def _end(self) -> None:
        if (outer := _torch.current_autograd_node()) is not None:
            # This was a reentrant checkpoint's inner pass. The outer one continues from its node.
            for node, _ in outer.next_functions:
                if node is not None:
                    _hook_once(node, self._queue_end)
            return
        if self._first is None:
            return
        has_added = self._has_added
        if has_added is None:
            has_added = self._is_last_gradient_intact(additions=0)
        first, self._first, self._has_added, self._last_gradient = self._first(), None, None, None
        if first is not None:
            self._remember(first)
        self._on_end(_torch.current_backward_id(), has_added)

    def _is_last_gradient_intact(self, additions: int) -> bool:
        if self._last_gradient is None:
            return False
        parameter, gradient, version = (
            self._last_gradient[0](),
            self._last_gradient[1](),
            self._last_gradient[2],
        )
        if parameter is None or gradient is None or parameter.grad is not gradient:
            return False
        return bool(gradient._version <= version + additions)


def _hook_once(node: torch.autograd.graph.Node, hook: Callable[[], None]) -> None:
    def fire(_: Any) -> None:
        handle.remove()
        hook()

    handle = node.register_prehook(fire)
