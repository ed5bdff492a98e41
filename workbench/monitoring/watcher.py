"""Finds the steps of a user's training loop, and records those that are due."""

import warnings
import weakref
from collections.abc import Callable, Container, Mapping

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from workbench.execution.isolation import is_isolated
from workbench.model.distributed import is_distributed
from workbench.model.read import unwrap
from workbench.monitoring import hooks
from workbench.monitoring.backward import BackwardTracker
from workbench.monitoring.guard import Guard
from workbench.monitoring.loss_scaling import LossScaling
from workbench.monitoring.metric_log import MetricLog
from workbench.monitoring.module_index import ModuleIndex
from workbench.monitoring.passes import PassRecorder
from workbench.monitoring.rank_aggregator import RankAggregator
from workbench.monitoring.schedule import Every, RecordingSchedule
from workbench.monitoring.step_readings import StepReadings
from workbench.monitoring.stepping import OptimizerSteps, innermost, parameter_ids
from workbench.monitoring.timeline import Timeline
from workbench.monitoring.transfer_queue import TransferQueue
from workbench.monitoring.weights import WeightRecorder

_NO_ROWS = (
    "Only weights, their gradients and updates are recorded, since no hook saw a row run. "
    "Compiled functions, TorchScript and DataParallel hide the rows: watch a few steps without "
    "them. A module that torch.compile has wrapped does show its rows, in a single process."
)
_COMPILED = "torch.compile hides the activations and gradients of the rows in {}."
_MOST_DROPPED = 10
_NO_STEPS = (
    f"The gradients of {_MOST_DROPPED} batches running were cleared without a step of the "
    "optimiser that is watched. Is it the one that the loop uses?"
)
_GLOBAL_HOOKS = r"Using `torch.compile\(module\)` when there are global hooks"


class Watcher:
    """Connects the hooks on the passes, the optimiser and the scaler to a timeline.

    It keeps neither the model nor the optimiser alive, and stops when either is gone.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        every: Every,
        scaler: GradScaler | None,
    ) -> None:
        self.timeline = Timeline()
        self.timeline.is_live = True
        self.schedule = RecordingSchedule(every)
        self._guard = Guard(self.schedule, self.timeline.notes)
        self._ranks = RankAggregator(self.timeline, self.schedule, self._guard)
        self.transfers = TransferQueue(self.timeline, self._ranks, self.schedule.hurry)
        self.metrics = MetricLog(self.timeline, self.transfers, self._is_row, self._track_gradients)
        self._scaling = LossScaling(scaler, lambda: self.optimizer, self._skip_step)
        self._backward = BackwardTracker(self._backward_ended)
        self._steps: OptimizerSteps | None = None
        # In a recorded step, the first is set until the update, and the second during it.
        self._passes: PassRecorder | None = None
        self._weights: WeightRecorder | None = None
        self._has_gradients = False
        # Whether backward passes are followed also in the steps that are not recorded.
        self._tracks_gradients = False
        self._dropped = 0
        # The ids of the model's modules.
        self._rows: Container[int] = ()
        self._optimizer: weakref.ref[Optimizer] | None = None
        self.model: Callable[[], nn.Module | None]
        # The warning is that such hooks fire for the wrapper too, which is harmless here.
        warnings.filterwarnings("ignore", _GLOBAL_HOOKS)
        self.follow(model, optimizer)

    @property
    def optimizer(self) -> Optimizer | None:
        return self._optimizer() if self._optimizer else None

    def follow(self, model: nn.Module, optimizer: Optimizer | None) -> None:
        """Watch this model and optimiser from the next step on."""
        self._detach()
        self.model = weakref.ref(unwrap(model), self._lost)
        if optimizer is not None:
            optimizer = innermost(optimizer)
            self._steps = OptimizerSteps(optimizer, self._before_update, self._end_step)
            self._optimizer = weakref.ref(optimizer, self._lost)
        self._scaling.start()
        self.schedule.hurry()
        self._begin_step()

    def close(self) -> None:
        self._detach()
        self._scaling.stop()
        self.metrics.close()
        self.timeline.is_live = False

    def mark(self, text: str) -> None:
        """Note that the model or its training has been changed between two steps."""
        self.timeline.mark(text)
        self.hurry()

    def hurry(self) -> None:
        """With `every="auto"`, record the next step. Call this between two steps."""
        self.schedule.hurry()
        if self.timeline.is_live:
            self._attach()
            if self._passes is None and not self._has_gradients:
                self._begin_step()

    def end_step_without_update(self) -> None:
        self._before_update(None)
        self._end_step()

    def abandon_step(self) -> None:
        """Discard the readings of a step that failed, so that they do not count for the next."""
        self._take_readings()
        self._weights = None
        if self.timeline.is_live:
            self._begin_step()

    def collect(self) -> None:
        """Bring the timeline up to date for a reader. This may wait for a device."""
        self.transfers.collect(wait=True)
        self.metrics.show_waiting()

    def _lost(self, _: object) -> None:
        if self.timeline.is_live:
            self.close()

    def _detach(self) -> None:
        self._take_readings()
        self._weights = None
        self._backward.follow(())
        if self._steps:
            self._steps.close()
        self._steps = self._optimizer = None

    def _begin_step(self) -> None:
        self._has_gradients, self._dropped = False, 0
        if self.schedule.is_due(self.timeline.steps):
            self._passes = PassRecorder(self.model, self._guard, self._after_forward)
            hooks.listen(self._passes)
        self._scaling.begin_step(is_recorded=self._passes is not None)
        if self._steps and not (self._passes or self._tracks_gradients):
            self._backward.follow(())  # The optimiser alone can count the steps.
        elif not self._backward.is_following:
            self._guard.run(self._attach)

    def _attach(self, index: ModuleIndex | None = None) -> None:
        if (model := self.model()) is not None:
            index = index or ModuleIndex(model)
            self._backward.follow(self._trained(index))
            self._ranks.detect(model, index.parameters)
            self._rows = index.paths
            self.timeline.modules = self.timeline.modules | index.modules

    def _trained(self, index: ModuleIndex) -> list[Tensor]:
        """The optimiser's parameters. A pass that misses them trains something else."""
        # During a pass, FSDP puts other parameters in the place of those that it trains.
        held = parameter_ids(self.optimizer) if self.optimizer and not is_distributed() else ()
        parameters = list(index.parameters.values())
        return [p for p in parameters if id(p) in held] or parameters

    def _is_row(self, module: nn.Module) -> bool:
        return id(module) in self._rows or unwrap(module) is self.model()

    def _after_forward(self, index: ModuleIndex) -> None:
        self._attach(index)
        if self._has_gradients:
            self._backward.allow_for_clipping()

    def _track_gradients(self) -> bool:
        """Follow every backward pass from now on. Returns whether one has run since the step."""
        self._tracks_gradients = True
        self._guard.run(self._check_gradients)
        return self._has_gradients

    def _check_gradients(self) -> None:
        if not self._backward.is_following:
            self._attach()
            self._has_gradients = self._backward.adopt_gradients()
        elif self._has_gradients:
            self._backward.allow_for_clipping()

    def _backward_ended(self, task: int, has_added: bool) -> None:
        if is_isolated() or self._weights:
            return
        if self._has_gradients and not has_added:
            self._guard.run(self._drop_batches, task)
        self._has_gradients = True
        self.metrics.backward_ended()
        if self._passes:
            self._guard.run(self._passes.confirm, task)
            self._guard.run(self._scaling.backward_ended, task, self._device)
        if self._steps is None:
            self.end_step_without_update()

    def _device(self) -> torch.device:
        model = self.model()
        return next(model.parameters()).device if model is not None else torch.device("cpu")

    def _drop_batches(self, task: int) -> None:
        """Forget the batches whose gradients were cleared without a step."""
        self.metrics.gradients_cleared()
        if self._passes:
            self._passes.forget_confirmed(task)
            self._dropped += 1
        if self._steps and self._dropped == _MOST_DROPPED:
            self._guard.note(_NO_STEPS)

    def _skip_step(self) -> None:
        """A scaler has found gradients that overflowed, and has not called the optimiser."""
        self._before_update(None)
        if self._weights:
            self._weights.collected.skipped = True
        self._end_step()

    def _take_readings(self) -> StepReadings | None:
        passes, self._passes = self._passes, None
        if passes is None:
            return None
        hooks.stop_listening(passes)
        return passes.close()

    def _before_update(self, optimizer: Optimizer | None) -> None:
        if self._passes:
            self._guard.run(self._read_weights, optimizer)

    def _read_weights(self, optimizer: Optimizer | None) -> None:
        model, passes, collected = self.model(), self._passes, self._take_readings()
        if model is None or passes is None or collected is None:
            return
        # During a pass, FSDP puts other parameters in the place of those that it trains.
        index = passes.index if passes.index and not is_distributed() else ModuleIndex(model)
        is_hidden = self._has_gradients and not collected.readings
        self.metrics.sees_forward = not is_hidden
        if is_hidden:
            self._guard.note(_NO_ROWS)
            self._attach(index)
        elif hidden := [path for path in index.compiled if path not in passes.repeated]:
            self._guard.note(_COMPILED.format(", ".join(map(repr, hidden[:5]))))
        self._weights = WeightRecorder(
            index.parameters, index.embeddings, optimizer, collected, self._guard
        )
        if optimizer:
            self.timeline.not_optimised = self._weights.not_optimised
        self._allow_for_scale(collected, index.parameters, optimizer)

    def _allow_for_scale(
        self, collected: StepReadings, parameters: Mapping[str, Tensor], optimizer: Optimizer | None
    ) -> None:
        collected.scale = self._scaling.scale
        if collected.scale is not None:
            unscaled = self._scaling.unscaled_parameters()
            # Only a fused optimiser is handed gradients that still hold the scale.
            if optimizer and getattr(optimizer, "grad_scale", None) is None:
                unscaled |= parameter_ids(optimizer)
            collected.scaled = {path for path, p in parameters.items() if id(p) not in unscaled}
            # A fused optimiser skips the step by itself.
            collected.skipped = getattr(optimizer, "found_inf", False) if optimizer else None

    def _end_step(self) -> None:
        self._take_readings()  # The optimiser never called its closure.
        weights, self._weights = self._weights, None
        if weights:
            self._guard.run(weights.read_updates)
            self._guard.run(self._send, weights.collected)
            self.schedule.recorded(self.timeline.steps)
        self.metrics.end_step()
        self._scaling.end_step()
        self.transfers.collect(wait=False)
        self.timeline.steps += 1
        if self.timeline.is_live:
            self._begin_step()
        self.timeline.notify()
        self.metrics.begin_step()

    def _send(self, collected: StepReadings) -> None:
        if collected.readings:
            self.transfers.send(collected)
