"""Finds the GradScaler of a training loop, and tells how it has scaled a step's gradients.

Frameworks keep their scaler to themselves, and a scaler has no hooks. So three of `GradScaler`'s
methods are wrapped for as long as anything is being watched. The wrappers change no result.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.compiler import is_compiling
from torch.optim import Optimizer

from workbench import _torch
from workbench.model.nested import tensors_in
from workbench.monitoring.stepping import innermost, parameter_ids


class LossScaling:
    """What a scaler has done to the current step of one watched loop.

    `on_skip` is called when a scaler skips the step of the optimiser that `optimizer` returns.
    """

    def __init__(
        self,
        given: GradScaler | None,
        optimizer: Callable[[], Optimizer | None],
        on_skip: Callable[[], None],
    ) -> None:
        self._given = given if given and given.is_enabled() else None
        self._optimizer, self._on_skip = optimizer, on_skip
        self._steps = 0
        self.begin_step(is_recorded=False)

    def start(self) -> None:
        _listeners.add(self)
        for name in _WRAPPERS.keys() - _originals.keys():
            original = _originals[name] = getattr(GradScaler, name)
            setattr(GradScaler, name, wraps(original)(_WRAPPERS[name](original)))

    def stop(self) -> None:
        _listeners.discard(self)
        while _originals and not _listeners:
            setattr(GradScaler, *_originals.popitem())

    def begin_step(self, *, is_recorded: bool) -> None:
        self._is_recorded = is_recorded
        # The factor in the gradients of the latest backward pass.
        self.scale: Tensor | None = None
        # The latest backward pass that began at a scaled loss, and its scaler.
        self._scaled_pass: tuple[int, GradScaler] | None = None
        self._unscaled: list[weakref.ref[Optimizer]] = []

    def end_step(self) -> None:
        self._steps += 1

    def backward_ended(self, task: int, device: Callable[[], torch.device]) -> None:
        found = self._scaled_pass
        scaler = found[1] if found and found[0] == task else self._given
        self.scale = scaler.scale(torch.ones((), device=device())) if scaler else None
        self._unscaled.clear()

    def unscaled_parameters(self) -> set[int]:
        """The ids of those whose gradients no longer hold the scale. Each optimiser has its own."""
        optimizers = filter(None, (reference() for reference in self._unscaled))
        return set().union(*map(parameter_ids, optimizers))

    def _loss_scaled(self, scaler: GradScaler, losses: Iterable[Tensor]) -> None:
        for loss in losses if self._is_recorded else ():
            if loss.grad_fn is not None:
                loss.grad_fn.register_prehook(partial(self._backward_began, scaler))

    def _backward_began(self, scaler: GradScaler, _: Any) -> None:
        self._scaled_pass = _torch.current_backward_id(), scaler

    def _gradients_unscaled(self, optimizer: Optimizer) -> None:
        if self._is_recorded and self.scale is not None:
            self._unscaled.append(weakref.ref(optimizer))

    def _scaler_stepped(self, optimizer: Optimizer, steps_before: int) -> None:
        if innermost(optimizer) is not self._optimizer():
            self._gradients_unscaled(optimizer)  # A fused one does that in its step.
        elif self._steps == steps_before:
            self._on_skip()


def _active(scaler: GradScaler) -> list[LossScaling]:
    return [] if is_compiling() or not scaler.is_enabled() else list(_listeners)


def _wrap_scale(original: Callable[..., Any]) -> Callable[..., Any]:
    def scale(self: GradScaler, outputs: Any) -> Any:
        scaled = original(self, outputs)
        for listener in _active(self):
            listener._loss_scaled(self, tensors_in(scaled))
        return scaled

    return scale


def _wrap_unscale(original: Callable[..., Any]) -> Callable[..., Any]:
    def unscale_(self: GradScaler, optimizer: Optimizer) -> None:
        original(self, optimizer)
        for listener in _active(self):
            listener._gradients_unscaled(optimizer)

    return unscale_


def _wrap_step(original: Callable[..., Any]) -> Callable[..., Any]:
    def step(self: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        before = [(listener, listener._steps) for listener in _active(self)]
        result = original(self, optimizer, *args, **kwargs)
        for listener, steps in before:
            listener._scaler_stepped(optimizer, steps)
        return result

    return step


_WRAPPERS = {"scale": _wrap_scale, "unscale_": _wrap_unscale, "step": _wrap_step}
_originals: dict[str, Callable[..., Any]] = {}
_listeners: set[LossScaling] = set()
