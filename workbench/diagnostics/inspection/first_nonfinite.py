"""Checks every step of a run for NaN and infinity, and traces the first back to its origin.

The check comes between the backward pass and the update, so the step can be repeated on the weights
that it had. A GPU's answer comes a few steps late. There the batches of the steps under way are
kept, and so are the weights of a small model. The loop is told only the step, since repeating it
means waiting for the device. That is left until someone reads the run.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from workbench import _torch
from workbench.diagnostics.evidence import NonfiniteFailure
from workbench.diagnostics.inspection.failed_step import FailedStep
from workbench.diagnostics.inspection.replay import Replay, undisturbed
from workbench.diagnostics.nonfinite_origin import data_failure, find_origin
from workbench.diagnostics.run_evidence import NONFINITE
from workbench.errors import TableError
from workbench.execution.calls import module_paths, parameters_by_path
from workbench.execution.isolation import isolate
from workbench.execution.sums import Array
from workbench.memory import CPU, require_copy_memory, require_memory, size_of
from workbench.monitoring import readings
from workbench.monitoring.events import LoopObserver
from workbench.monitoring.facts import Fact
from workbench.monitoring.loss_passes import LossPass
from workbench.monitoring.tape import data_of, entries_behind
from workbench.monitoring.watcher import Watcher
from workbench.rows.row import parent_path

# On a GPU, the weights of so many steps are kept, if they have at most so many bytes.
_MAX_COPIES, _MAX_COPIED = 3, 2**28
# The weights of the failed step are kept for the user if they have at most so many bytes.
_MAX_KEPT = 2**30
# After so many skipped steps in a row, the cause may be other than the scaler's factor.
_SUSPICIOUS_SKIPS = 5


class _Step(NamedTuple):
    """What it takes to repeat a step."""

    number: int
    passes: Sequence[LossPass]
    # Whether the model still has the weights of that step. If not, a copy of them may be here.
    is_current: bool
    weights: Tensor | None = None
    is_updated: bool = False
    # Whether its values are on a device.
    is_late: bool = False
    # Whether only a scaler has found something, which is a fault if it recurs without the scaler.
    is_doubtful: bool = False


class NonfiniteCheck(LoopObserver):
    """Reads the loss and some gradients before each update, and some weights after it."""

    def __init__(self, watcher: Watcher, can_run_model: Callable[[], bool]) -> None:
        self._watcher, self._losses, self._can_run_model = watcher, watcher.losses, can_run_model
        self.failed: FailedStep | None = None
        self._suspect: _Step | None = None
        # The latest step that was checked, and the latest that is known to have been finite.
        self._step: _Step | None = None
        self._sound: _Step | None = None
        self._copies = self._skips = 0

    @property
    def _is_over(self) -> bool:
        """Only the first failure since the latest edit counts."""
        marks, failed = self._watcher.timeline.marks, self.failed
        is_current = failed and not (marks and marks[-1][0] > failed.failure.step)
        return bool(self._suspect or is_current)

    def before_update(self, optimizer: Optimizer | None) -> None:
        passes, self._step = self._losses.applied, None
        if self._is_over:
            return
        # A scaler's gradients overflow now and then, and it skips those steps.
        probes = [] if any(each.is_scaled for each in passes) else self._losses.probes()
        gradients = [gradient for probe in probes if (gradient := probe.grad) is not None]
        if checked := [each.loss for each in passes] + readings.finite_marks(gradients):
            is_late = any(map(readings.stays_on_device, _tensors_among(checked)))
            self._step = step = _Step(
                self._watcher.timeline.steps, passes, not is_late, is_late=is_late
            )
            if is_late:
                step = step._replace(weights=self._copy_of_weights())
            self._check(checked, step)

    def after_update(self, optimizer: Optimizer) -> None:
        self._skips = 0
        if self._step and not self._is_over:
            step = self._step._replace(is_current=False, is_updated=True)
            self._check(readings.finite_marks(self._losses.probes()), step)

    def update_skipped(self, optimizer: Optimizer) -> None:
        self._skips += 1  # The scaler has waited for the device, and the weights have not moved.
        if self._skips == _SUSPICIOUS_SKIPS and not self._is_over:
            steps = self._watcher.timeline.steps
            self._suspect = _Step(steps, self._losses.waiting(), True, is_doubtful=True)
            self.settle()

    def backward_ended(self, losses: Sequence[Tensor]) -> None:
        self.settle()

    def collect(self) -> None:
        """A loop may have stopped at a loss that is NaN, before its update."""
        if self._can_run_model() and not self._is_over:
            waiting = self._losses.waiting()
            if not all(math.isfinite(each.loss) for each in waiting):
                self._suspect = _Step(self._watcher.timeline.steps, waiting, True)
        self.settle(may_wait=True)

    def close(self) -> None:
        self._watcher.transfers.collect(wait=True)
        self.collect()
        self._step = self._sound = None

    def settle(self, *, may_wait: bool = False) -> None:
        """Trace a step that has been found out, if the model may be run now."""
        step = self._suspect
        if step is None or _torch.current_backward_id() >= 0 or not self._can_run_model():
            return
        if step.is_late and not may_wait:
            return
        self._suspect = None
        if (failed := self._trace(step, self._watcher.model())) is not None:
            self.failed = failed
            self._tell(failed.failure)

    def _tell(self, failure: NonfiniteFailure) -> None:
        fact = Fact(NONFINITE, failure.step, failure.path, failure.place, failure.details())
        self._watcher.timeline.drop_fact(NONFINITE)
        self._watcher.timeline.add_fact(fact)

    def _check(self, values: list[float | Tensor], step: _Step) -> None:
        if tensors := _tensors_among(values):
            merged = torch.stack([each.to(tensors[0].device, torch.float32) for each in tensors])
            self._watcher.transfers.when_arrived([merged], partial(self._arrived, step, values))
        else:
            self._judge(step, values)
        self.settle()

    def _arrived(self, step: _Step, values: list[float | Tensor], arrays: list[Array]) -> None:
        self._copies -= step.weights is not None
        arrived = iter(arrays[0].tolist())
        self._judge(step, [next(arrived) if isinstance(v, Tensor) else v for v in values])

    def _judge(self, step: _Step, values: Sequence[float | Tensor]) -> None:
        if self._is_over:
            return
        if not all(finite := list(map(math.isfinite, values))):
            self._suspect = step
            if step.is_late:
                what = "a gradient" if all(finite[: len(step.passes)]) else "the loss"
                seen = f"{'a weight' if step.is_updated else what} is NaN or infinite"
                advice = "`run.findings()` traces it to its origin."
                self._tell(
                    NonfiniteFailure(step.number, f"At step {step.number:,}, {seen}. {advice}")
                )
        elif not step.is_updated:
            self._sound = step._replace(is_current=False, weights=None, is_updated=True)

    @torch.no_grad()
    def _copy_of_weights(self) -> Tensor | None:
        weights = [] if self._copies >= _MAX_COPIES else _trainable(self._watcher.model())
        places = {(weight.device, weight.dtype, type(weight)) for weight in weights}
        if (
            len(places) != 1
            or size_of(weights) > _MAX_COPIED
            or not readings.is_readable(weights[0])
        ):
            return None
        self._copies += 1
        return torch.cat([weight.reshape(-1) for weight in weights])

    def _trace(self, step: _Step, model: nn.Module | None) -> FailedStep | None:
        passes = sorted(step.passes, key=lambda each: math.isfinite(each.loss))
        can_repeat = model is not None and (step.is_current or step.weights is not None)
        origin, culprit = None, next(iter(passes), None)
        for each in passes if can_repeat and model else ():
            with suppress(Exception):  # What the step's values show is still worth telling.
                if origin := _repeat(model, each, step):  # type: ignore[arg-type]
                    culprit = each
                    break
        if step.is_doubtful and not (origin and origin.function):
            return None
        if origin and origin.stage == "weights" and (sound := self._sound):
            return self._trace(sound, model)  # No probe showed what that step had done.
        if origin is None:
            origin, culprit = _without_repeating(step, passes, model)
        description = f"At step {step.number:,}, {origin.description}."
        failure = origin._replace(step=step.number, description=description)
        if culprit and culprit.value and not failure.place and failure.stage != "update":
            caller = entries_behind(culprit.value)[0].caller
            failure = failure._replace(place=caller.place if caller else None)
        weights = _state(model, step) if model and can_repeat else None
        rows = module_paths(model) if model else []
        in_eval = frozenset(path for path, module in rows if not module.training)
        return FailedStep(failure, culprit.value if culprit else None, weights, in_eval)


def _tensors_among(values: Sequence[float | Tensor]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor)]


def _trainable(model: nn.Module | None) -> list[nn.Parameter]:
    return [] if model is None else [p for p in model.parameters() if p.requires_grad]


def _weights_of(model: nn.Module, step: _Step) -> dict[Tensor, Tensor]:
    """By parameter, its values at that step, where they have been copied."""
    weights = [] if step.weights is None else _trainable(model)
    parts = step.weights.split([w.numel() for w in weights]) if step.weights is not None else ()
    return {weight: part.view(weight.shape) for weight, part in zip(weights, parts, strict=True)}


def _repeat(model: nn.Module, culprit: LossPass, step: _Step) -> NonfiniteFailure | None:
    if culprit.value is None:
        return None
    require_copy_memory(list(model.parameters()), "Repeating the step needs", "")
    earlier = _weights_of(model, step)
    with undisturbed(model):
        replay = Replay.of(model, culprit.value)
        trial, data = replay.trial, [constant.tensor for constant in data_of(replay.entries)]
        with isolate(trial.rows, "all", trial.settings.loss, trial.batches) as sandbox:
            for weight, values in earlier.items():
                sandbox.stand_ins(weight).data.copy_(values)
            with torch.enable_grad():
                return find_origin(trial, sandbox, 0, replay.as_recorded, data=data)


def _without_repeating(
    step: _Step, passes: Sequence[LossPass], model: nn.Module | None
) -> tuple[NonfiniteFailure, LossPass | None]:
    """What the batch, the loss and the weights show by themselves."""
    first = next(iter(passes), None)
    for each in passes:
        for constant in data_of(entries_behind(each.value)) if each.value else ():
            if failure := data_failure(constant.tensor, "the batch"):
                return failure, each
    if first and not math.isfinite(first.loss):
        what = f"the loss is {float(first.loss)}, though the batch is finite"
        return NonfiniteFailure(0, what, stage="forward or loss"), first
    weights: dict[str, Any] = parameters_by_path(module_paths(model)) if model else {}
    values = {path: p if step.is_updated else p.grad for path, p in weights.items()}
    known = {p: v for p, v in values.items() if v is not None and readings.is_readable(v)}
    is_bad = (p for p, v in known.items() if not (v.is_sparse or bool(v.isfinite().all())))
    path = next(is_bad, "") if step.is_current or step.is_updated else ""
    if step.is_updated:
        what = f"the loss was finite, but the update left NaN or inf in {path or 'a weight'}"
        return NonfiniteFailure(0, what, parent_path(path), stage="update"), first
    what = f"the loss is finite, but the gradient of {path or 'a weight'} is not"
    return NonfiniteFailure(0, what, parent_path(path), stage="backward"), first


def _state(model: nn.Module, step: _Step) -> dict[str, Tensor] | None:
    """A copy of the state dict before the step, in the host's memory."""
    state = {n: t for n, t in model.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}
    earlier, size = _weights_of(model, step), size_of(state.values())
    if size > _MAX_KEPT or not all(map(readings.is_readable, model.parameters())):
        return None
    try:
        require_memory(size, CPU, "A copy of the weights needs")
    except TableError:
        return None
    kept = {name: earlier.get(t, t).detach().to(CPU, copy=True) for name, t in state.items()}
    for name, tensor in kept.items():
        # The failed pass has already written to the batch norms' statistics.
        if name.endswith(("running_mean", "running_var")):
            fresh = float(name.endswith("var"))
            tensor.nan_to_num_(fresh, fresh, fresh)
    return kept
