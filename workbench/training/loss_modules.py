"""Trains a loss that is a module, such as one with a learnt temperature, along with the model."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from workbench.editing.live_optimizers import parameters_of
from workbench.execution.losses import Loss


def _trained_modules(loss: Loss | None, model: nn.Module) -> list[nn.Module]:
    """The loss and its parts, without the model and without any part that is in eval mode.

    Such a part is a fixed network, as a teacher or a perceptual loss's feature extractor is.
    Training it would let the loss fall without the model getting any better.
    """
    found = [loss] if isinstance(loss, nn.Module) else []
    for module in found:
        found += [c for c in module.children() if c.training and c is not model and c not in found]
    return found


def loss_parameters(loss: Loss | None, model: nn.Module) -> list[nn.Parameter]:
    """The parameters to train that the loss has and the model has not."""
    own = (p for module in _trained_modules(loss, model) for p in module.parameters(recurse=False))
    shared = set(model.parameters())
    return [p for p in dict.fromkeys(own) if p.requires_grad and p not in shared]


@contextmanager
def loss_mode(loss: Loss | None, model: nn.Module, *, training: bool) -> Iterator[None]:
    """Puts the parts of a loss that are trained into train or eval mode, and back afterwards."""
    before = [(module, module.training) for module in _trained_modules(loss, model)]
    try:
        for module, _ in before:
            module.training = training
        yield
    finally:
        for module, mode in before:
            module.training = mode


class LossModule:
    """Gives a loss the model's device, and puts its parameters in the optimiser."""

    def __init__(self, loss: Loss | None, optimizer: Optimizer) -> None:
        self.module = loss if isinstance(loss, nn.Module) else nn.Module()
        self._optimizer = optimizer
        self._added: list[nn.Parameter] = []

    def move_to(self, device: torch.device) -> None:
        moving = [p for p in self.module.parameters() if p.device != device]
        self.module.to(device)
        for state in filter(None, map(self._optimizer.state.get, moving)):
            for name, value in state.items():
                if isinstance(value, Tensor) and name != "step":
                    state[name] = value.to(device)

    def join_optimizer(self, model: nn.Module) -> None:
        """Adds the loss's parameters to an optimiser that the user made without any of them.

        They join its first group, since a scheduler has counted the groups already.
        """
        own = loss_parameters(self.module, model)
        if not own or set(own) & set(parameters_of(self._optimizer)):
            return
        self._added, group = own, self._optimizer.param_groups[0]
        group["params"] += own
        if "param_names" in group:
            names = {parameter: name for name, parameter in self.module.named_parameters("loss")}
            group["param_names"] += [names[parameter] for parameter in own]
        self._parameters_changed()

    def leave_optimizer(self) -> None:
        """Takes the added parameters out again, so that the optimiser's saved states load."""
        added, self._added = set(self._added), []
        if not added:
            return
        for group in self._optimizer.param_groups:
            for at in reversed([at for at, p in enumerate(group["params"]) if p in added]):
                self._optimizer.state.pop(group["params"].pop(at), None)
                if "param_names" in group:
                    del group["param_names"][at]
        self._parameters_changed()

    def _parameters_changed(self) -> None:
        if isinstance(self._optimizer, LBFGS):  # Its history is of all parameters as one vector.
            self._optimizer.state.clear()
            self._optimizer._numel_cache = None
