"""Hears of the end of each backward pass that fills in a model's gradients."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from workbench import _torch


class BackwardEnds:
    """`ended` gets the pass's number, and whether it added to the gradients of the one before."""

    def __init__(self, ended: Callable[[int, bool], None]) -> None:
        self._ended = ended
        self._hooks: dict[int, tuple[weakref.ref[Tensor], RemovableHandle]] = {}
        self._task = -1
        # One parameter with its gradient and that one's version, as the last pass left them.
        self._witness: tuple[weakref.ref[Tensor], weakref.ref[Tensor], int] | None = None
        self._first: weakref.ref[Tensor] | None = None
        self._has_added: bool | None = None

    @property
    def is_following(self) -> bool:
        return bool(self._hooks)

    def follow(self, parameters: Iterable[Tensor]) -> None:
        """Edits replace parameters, and loops unfreeze them, so this is called again and again."""
        old, self._hooks = self._hooks, {}
        for parameter in parameters:
            if id(parameter) in old and old[id(parameter)][0]() is parameter:
                self._hooks[id(parameter)] = old.pop(id(parameter))
            elif parameter.requires_grad and not is_lazy(parameter):
                handle = parameter.register_post_accumulate_grad_hook(self._accumulated)
                self._hooks[id(parameter)] = weakref.ref(parameter), handle
        for _, handle in old.values():
            handle.remove()

    def adopt_gradients(self) -> bool:
        """Takes the present gradients as those of a pass that was not heard, if there are any."""
        for reference, _ in self._hooks.values():
            parameter = reference()
            if parameter is not None and parameter.grad is not None and parameter.grad.any():
                self._remember(parameter)
                return True
        return False

    def allow_for_clipping(self) -> None:
        """Clipping between two passes changes the gradients in place, as clearing them may."""
        if self._witness and (parameter := self._witness[0]()) is not None:
            gradient = self._witness[1]()
            if gradient is None or gradient is not parameter.grad:
                return
            if gradient._version != self._witness[2] and gradient.any():
                self._remember(parameter)

    def _remember(self, parameter: Tensor) -> None:
        if (gradient := parameter.grad) is not None:
            self._witness = weakref.ref(parameter), weakref.ref(gradient), gradient._version

    def _accumulated(self, parameter: Tensor) -> None:
        if (task := _torch.current_backward_id()) != self._task:
            self._task, self._first = task, weakref.ref(parameter)
            self._wait()
        if self._has_added is None and self._witness and self._witness[0]() is parameter:
            self._has_added = self._is_witness_intact(additions=1)

    def _wait(self, *_: Any) -> None:
        # Twice, so as to come after DistributedDataParallel has averaged the gradients.
        _torch.after_backward(lambda: _torch.after_backward(self._end))

    def _end(self) -> None:
        if (outer := _torch.current_autograd_node()) is not None:
            # This was a reentrant checkpoint's own pass. The real one goes on from its node.
            for node, _ in outer.next_functions:
                if node is not None:
                    _once(node, self._wait)
            return
        if self._first is None:
            return
        has_added = self._has_added
        if has_added is None:
            has_added = self._is_witness_intact(additions=0)
        first, self._first, self._has_added, self._witness = self._first(), None, None, None
        if first is not None:
            self._remember(first)
        self._ended(_torch.current_backward_id(), has_added)

    def _is_witness_intact(self, additions: int) -> bool:
        if self._witness is None:
            return False
        parameter, gradient, version = self._witness[0](), self._witness[1](), self._witness[2]
        if parameter is None or gradient is None or parameter.grad is not gradient:
            return False
        return bool(gradient._version <= version + additions)


def _once(node: torch.autograd.graph.Node, hook: Callable[[], None]) -> None:
    def fire(_: Any) -> None:
        handle.remove()
        hook()

    handle = node.register_prehook(fire)
