"""A trial's few steps of training, and how they went."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, median

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from workbench.diagnostics.magnitudes import is_finite, norm
from workbench.diagnostics.nonfinite_origin import Origin, find_origin
from workbench.diagnostics.pass_analysis import PassAnalysis, examine
from workbench.diagnostics.trial import Trial
from workbench.execution.isolation import Sandbox
from workbench.execution.run import backpropagate
from workbench.training.data import Batch
from workbench.training.loop import running_statistics
from workbench.training.recovery import parameters_of

# Later on, a rate that is too large has inflated the weights that updates are measured by.
_MEASURED_STEPS = 5


@dataclass
class TrainingResult:
    lr: float
    # The copy's parameters by path, as the last step left them and their gradients.
    weights: dict[str, nn.Parameter]
    # The paths of those that the optimiser has, that ever had a gradient, and one that was not 0.
    optimised: set[str]
    reached: set[str] = field(default_factory=set)
    moved: set[str] = field(default_factory=set)
    losses: list[float] = field(default_factory=list)
    # The norm of an update over that of its weight: of the median layer, and of any.
    typical_update: float = 0.0
    largest_update: float = 0.0
    # Whether its last step was not finite, which ended it, and why.
    has_failed: bool = False
    origin: Origin | None = None
    # The first batch again, after the last step.
    end: PassAnalysis | None = None

    @property
    def final_loss(self) -> float:
        return math.inf if self.has_failed else final_loss(self.losses)


def final_loss(losses: Sequence[float]) -> float:
    """The mean of the last quarter, since one batch's loss is noisy."""
    return fmean(losses[-(len(losses) // 4 or 1) :])


def train(trial: Trial, lr: float | None = None, *, in_depth: bool = False) -> TrainingResult:
    """Only `in_depth` finds the course's `origin` and `end`."""
    with trial.copy() as sandbox, warnings.catch_warnings(action="ignore"):
        optimizer, weights = trial.optimizer(sandbox, lr), dict(trial.model.named_parameters())
        held = set(parameters_of(optimizer))
        optimised = {path for path, parameter in weights.items() if parameter in held}
        course = TrainingResult(float(optimizer.param_groups[0]["lr"]), weights, optimised)
        for step in range(trial.steps):
            batch = trial.batches[step % len(trial.batches)]
            rewind = running_statistics(trial.model)
            with trial.seeded(step):
                loss = _gradients(trial, sandbox, batch)
                if _note(course, loss):
                    _update(trial, sandbox, batch, optimizer, course)
                    continue
            course.has_failed = True
            rewind()
            with trial.seeded(step):
                course.origin = find_origin(trial, sandbox, batch) if in_depth else None
            return course
        course.end = examine(trial, sandbox) if in_depth else None
    return course


def _gradients(trial: Trial, sandbox: Sandbox, batch: Batch) -> Tensor:
    for owner in (trial.model, trial.settings.loss):
        if isinstance(owner, nn.Module):
            owner.zero_grad()
    loss = trial.objective.score(trial.model, batch).loss
    backpropagate(loss, sandbox)
    return loss.detach()


def _note(course: TrainingResult, loss: Tensor) -> bool:
    """Returns whether all is finite."""
    course.losses.append(loss.item())
    gradients = {path: p.grad for path, p in course.weights.items() if p.grad is not None}
    course.reached.update(gradients)
    course.moved.update(p for p in gradients.keys() - course.moved if norm(gradients[p]) != 0)
    return all(map(is_finite, [loss, *gradients.values()]))


def _update(
    trial: Trial, sandbox: Sandbox, batch: Batch, optimizer: Optimizer, course: TrainingResult
) -> None:
    moving = [course.weights[path] for path in course.optimised & course.moved]
    # A bias starts at or near 0, and any update is large beside that.
    moving = [parameter for parameter in moving if parameter.ndim > 1] or moving
    before = [(p, p.detach().clone()) for p in moving if len(course.losses) <= _MEASURED_STEPS]
    if trial.settings.clip:
        nn.utils.clip_grad_norm_(parameters_of(optimizer), trial.settings.clip)
    if isinstance(optimizer, LBFGS):
        optimizer.step(lambda: _gradients(trial, sandbox, batch))
    else:
        optimizer.step()
    with torch.no_grad():
        ratios = [norm(now - old) / size for now, old in before if (size := norm(old))]
    if ratios := [math.inf if math.isnan(ratio) else ratio for ratio in ratios]:
        course.typical_update = max(course.typical_update, median(ratios))
        course.largest_update = max(course.largest_update, *ratios)
