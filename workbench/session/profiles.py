"""Sets up the training step that is profiled, with a copy of the user's optimiser."""

from collections import defaultdict
from functools import partial
from typing import Any

from torch.optim import LBFGS, Optimizer

from workbench.analysis.profiling.step import Workload
from workbench.editing.live_optimizers import parameters_of
from workbench.errors import TableError
from workbench.execution.isolation import Sandbox
from workbench.execution.losses import Loss
from workbench.session.inputs import Batch
from workbench.training.optimizers import (
    OptimizerLike,
    copy_optimizer,
    make_optimizer,
    require_optimizer,
)

# The name of a session's profile among its measurements.
PROFILE = "profile"


def workload_of(
    example: Any, target: Any, loss: Loss | None, optimizer: OptimizerLike | None, backward: bool
) -> Workload:
    if optimizer is None or not backward:
        return Workload(example, target, loss, None, backward)
    require_optimizer(optimizer)
    if _is_lbfgs(optimizer):
        raise TableError(
            "The memory of LBFGS grows with its history, so one step does not show it.",
            hint="Pass optimizer=None.",
        )
    return Workload(example, target, loss, partial(_optimizer_for, optimizer, loss), backward)


def workload_for(batch: Batch, optimizer: OptimizerLike | None, backward: bool = True) -> Workload:
    """A bench's step. An optimiser that cannot be profiled is left out, as the summary says."""
    if batch.example is None:
        hint = "Give the Workbench an example or data=."
        raise TableError("There is no example or data to profile.", hint=hint)
    optimizer = None if _is_lbfgs(optimizer) else optimizer
    return workload_of(batch.example, batch.target, batch.loss, optimizer, backward)


def _is_lbfgs(optimizer: OptimizerLike | None) -> bool:
    return isinstance(optimizer, LBFGS) or str(optimizer).lower() == "lbfgs"


def _optimizer_for(given: OptimizerLike, loss: Loss | None, sandbox: Sandbox) -> Optimizer:
    """The user's own optimiser is copied with its groups and options, but not with its state."""
    if isinstance(given, Optimizer):
        memo: dict[int, Any] = {id(given.state): defaultdict(dict)}
        for parameter in parameters_of(given):
            made = sandbox.stand_ins(parameter)
            # An optimiser that the model itself holds has the stand-ins already.
            is_own = id(made) in sandbox.stand_ins.originals
            memo[id(parameter)] = made if is_own else parameter.detach()
        given = copy_optimizer(given, memo)
    return make_optimizer(given, sandbox.model, None, loss)
