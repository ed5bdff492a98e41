"""Keeps a step that fails from harming the weights, the optimiser or its gradient scaler."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.parameter import is_lazy
from torch.optim import LBFGS, Optimizer

from workbench.editing.live_optimizers import parameters_of

# What a scaler sets on a fused optimiser for one step, and removes only if the step succeeds.
_FUSED_ATTRIBUTES = {"grad_scale", "found_inf"}


def has_finite_gradients(optimizer: Optimizer) -> bool:
    """Whether all are finite. A finite loss can have a NaN gradient, as a square root has at 0."""
    gradients = (p.grad for p in parameters_of(optimizer) if p.grad is not None)
    dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    # The norm is quick, but can overflow where no value does.
    if not dense or nn.utils.get_total_norm(dense).isfinite():
        return True
    return all(gradient.isfinite().all() for gradient in dense)


def running_statistics(modules: Iterable[nn.Module]) -> list[Tensor]:
    norms = (module for module in modules if vars(module).get("track_running_stats"))
    return [buffer for norm in norms for buffer in norm.buffers(False) if not is_lazy(buffer)]


def save_running_statistics(modules: Iterable[nn.Module]) -> Callable[[], None]:
    """Return a function that restores them. One NaN would otherwise stay in a batch norm."""
    saved = [(buffer, buffer.clone()) for buffer in running_statistics(modules)]

    def restore() -> None:
        for buffer, values in saved:
            buffer.copy_(values)

    return restore


@contextmanager
def recovering(optimizer: Optimizer, scaler: GradScaler) -> Iterator[None]:
    """Wraps one training step. After an error or an interrupt, it clears what the step left."""
    parameters = list(parameters_of(optimizer))
    started = {id(parameter) for parameter, state in optimizer.state.items() if state}
    attributes = _FUSED_ATTRIBUTES - vars(optimizer).keys()
    # L-BFGS moves the weights to trial points between its evaluations of the loss.
    weights = [p.detach().clone() for p in parameters] if isinstance(optimizer, LBFGS) else []
    try:
        yield
    except BaseException:
        for name in attributes:
            vars(optimizer).pop(name, None)
        # A first step that fails may leave one of Adam's moments unmade.
        for parameter in [p for p in optimizer.state if id(p) not in started]:
            del optimizer.state[parameter]
        if weights:
            optimizer.state.clear()
            for parameter, values in zip(parameters, weights, strict=True):
                parameter.detach().copy_(values)
        if scaler.is_enabled():
            # It may have noted that it has unscaled the gradients, and would not do so again.
            # `update` clears that note, and needs the scale that the first `scale` creates.
            scaler.scale(torch.ones((), device=parameters[0].device))
            scaler.update(scaler.get_scale())
        raise
