"""Tells observers what a watched loop does in every step, whether it is recorded or not."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.compiler import is_compiling
from torch.optim import Optimizer

from workbench import _torch
from workbench.model.read import unwrap
from workbench.monitoring import hooks
from workbench.monitoring.guard import Guard
from workbench.monitoring.passes import is_ignored_call
from workbench.monitoring.wrapping import Function, Wrapping


class LoopObserver:
    """Is told of a loop's events. Most come in every step, so its methods must be quick."""

    def forward_began(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """The loop calls the model, or one of its rows."""

    def forward_ended(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        """That call returns."""

    def loss_scaled(self, scaler: GradScaler, given: Any, scaled: Any) -> None:
        """A scaler has multiplied a loss, which may be another model's."""

    def backward_began(self, losses: Sequence[Tensor]) -> None:
        """`backward` is called on these tensors, which may be another model's."""

    def backward_ended(self, losses: Sequence[Tensor]) -> None:
        """That call returns."""

    def gradients_returned(self) -> None:
        """A call of `torch.autograd.grad` has ended."""

    def gradients_unscaled(self, optimizer: Optimizer) -> None:
        """A scaler has divided its factor out of an optimiser's gradients."""

    def before_update(self, optimizer: Optimizer | None) -> None:
        """The gradients are ready for an optimiser that is watched or has the model's weights.

        It is None where a step ends without an update.
        """

    def after_update(self, optimizer: Optimizer) -> None:
        """That optimiser has moved the weights."""

    def update_skipped(self, optimizer: Optimizer) -> None:
        """A scaler has found gradients that overflowed, and has not called the optimiser."""

    def other_stepped(self, optimizer: Optimizer) -> None:
        """An optimiser steps that is not watched and has none of the model's weights."""

    def step_ended(self) -> None:
        """A step is over, and is about to be counted."""

    def collect(self) -> None:
        """A reader wants the timeline up to date. This may wait for a device."""

    def close(self) -> None:
        """The run has ended."""


class _OutermostCall(threading.local):
    """The id of the model's module that the loop has called in this thread, or 0."""

    module = 0


class LoopEvents:
    """Hooks the forward and backward passes, and passes all events on to the observers."""

    def __init__(self, guard: Guard, is_row: Callable[[nn.Module], bool]) -> None:
        self._guard, self._is_row = guard, is_row
        # By the name of an event, the methods of the observers that do something with it.
        self._methods: defaultdict[str, list[Callable[..., None]]] = defaultdict(list)
        self._outermost = _OutermostCall()

    def add(self, observer: LoopObserver) -> None:
        for name, default in vars(LoopObserver).items():
            if not name.startswith("_") and getattr(type(observer), name) is not default:
                self._methods[name].append(getattr(observer, name))

    def start(self) -> None:
        hooks.listen(self)
        _backward.add(self)

    def stop(self) -> None:
        hooks.stop_listening(self)
        _backward.remove(self)

    def emit(self, event: Callable[..., None], *arguments: Any) -> None:
        """Call this method of `LoopObserver` on every observer."""
        for method in self._methods[event.__name__]:
            try:
                method(*arguments)
            except Exception as error:
                self._guard.failed(error)

    def enter(self, module: nn.Module, args: Any) -> None:
        # An error leaves its call standing, until the same module is called or a backward pass.
        if (outermost := self._outermost.module) and outermost != id(module):
            return
        if self._is_row(module) and not is_ignored_call():
            self._outermost.module = id(module)
            self.emit(LoopObserver.forward_began, unwrap(module), args)

    def leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if self._outermost.module == id(module) and not is_ignored_call():
            self._outermost.module = 0
            self.emit(LoopObserver.forward_ended, unwrap(module), args, kwargs, output)


def _wrap_backward(original: Function) -> Function:
    @_torch.never_compiled
    def run_backward(outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        listeners = () if is_compiling() or is_ignored_call() else _backward.listeners
        fills_in = kwargs.get("accumulate_grad")
        losses = [output for output in outputs if isinstance(output, Tensor)]
        for events in listeners if fills_in else ():
            events._outermost.module = 0
            events.emit(LoopObserver.backward_began, losses)
        result = original(outputs, *args, **kwargs)
        for events in listeners:
            if fills_in:
                events.emit(LoopObserver.backward_ended, losses)
            else:
                events.emit(LoopObserver.gradients_returned)
        return result

    return run_backward


# No hook sees the loss, or a backward pass that reaches no weight.
_backward = Wrapping[LoopEvents]({_torch.RUN_BACKWARD: _wrap_backward})
