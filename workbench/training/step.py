"""One step of training. `fit`, the training thread, jobs and diagnosis all take this one."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import LBFGS, Optimizer

from workbench.editing.live_optimizers import parameters_of
from workbench.model import interrupts
from workbench.model.devices import model_placement
from workbench.training.data import Batch
from workbench.training.objective import Score
from workbench.training.recovery import has_finite_gradients


@dataclass
class TrainingStep:
    """Computes a batch's gradients, clips them, and updates the weights if all is finite."""

    model: nn.Module
    loss_module: nn.Module
    optimizer: Optimizer
    # Runs the forward pass and the loss.
    score: Callable[[Batch], Score]
    backward: Callable[[Tensor], None]
    clip: float | None = None
    scaler: GradScaler = field(default_factory=lambda: GradScaler("cpu", enabled=False))
    # Gives a context for the optimiser's update.
    around_update: Callable[[], AbstractContextManager[Any]] = nullcontext

    def __call__(self, batch: Batch, before_update: Callable[[Score], None]) -> bool:
        """Returns False if the batch was skipped because its loss or a gradient is not finite.

        `before_update` is called when the gradients are ready and the weights have not moved.
        """
        score = self._compute_gradients(batch)
        before_update(score)
        # An enabled scaler checks the gradients itself, and must see them to lower its scale.
        is_finite = self.scaler.is_enabled() or has_finite_gradients(self.optimizer)
        if not (is_finite and math.isfinite(score.loss.item())):
            return False
        if isinstance(self.optimizer, LBFGS):
            known = [score]  # Its first evaluation has been made already.
            self.optimizer.step(
                lambda: (known.pop() if known else self._compute_gradients(batch)).loss
            )
        else:
            with self.around_update():
                with default_device_of(self.model):
                    self.scaler.step(self.optimizer)
                self.scaler.update()
        return True

    def zero_grad(self) -> None:
        for owner in (self.model, self.loss_module, self.optimizer):
            owner.zero_grad()

    # A caller may hold interrupts back, so that no update is left half done. They may come here.
    @interrupts.allowed()
    def _compute_gradients(self, batch: Batch) -> Score:
        self.zero_grad()
        score = self.score(batch)
        self.backward(self.scaler.scale(score.loss))
        if self.clip and score.loss.isfinite():
            self.scaler.unscale_(self.optimizer)
            # Only the optimiser's own, since the gradients of any others are still scaled.
            nn.utils.clip_grad_norm_(list(parameters_of(self.optimizer)), self.clip)
        return score._replace(loss=score.loss.detach())


def default_device_of(model: nn.Module) -> AbstractContextManager[Any]:
    """A context for optimisers, which make their step counters on the default device."""
    if (default := torch.get_default_device().type) == "cpu":
        return nullcontext()
    device = model_placement(model).device or torch.device("cpu")
    return nullcontext() if device.type == default else device
