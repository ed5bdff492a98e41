"""Tells a training loop's steps apart, and records those that are due."""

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
from workbench.monitoring.backward import BackwardEnds
from workbench.monitoring.digest import Tally
from workbench.monitoring.guard import Guard
from workbench.monitoring.loss_scaling import LossScaling
from workbench.monitoring.metric_log import MetricLog
from workbench.monitoring.module_index import ModuleIndex
from workbench.monitoring.passes import Passes
from workbench.monitoring.rank_aggregator import Team
from workbench.monitoring.schedule import Every, RecordingSchedule
from workbench.monitoring.stepping import OptimizerSteps, innermost, parameter_ids
from workbench.monitoring.timeline import Timeline
from workbench.monitoring.transfer_queue import TransferQueue
from workbench.monitoring.weights import Weights

_NO_ROWS = (
    "Only weights, their gradients and updates are recorded, since no hook saw a row run. "
    "torch.compile, TorchScript and DataParallel hide the rows: watch a few steps without them."
)
_COMPILED = "torch.compile hides the activations and gradients of the rows in {}."
_MOST_DROPPED = 10
_NO_STEPS = (
    f"The gradients of {_MOST_DROPPED} batches running were cleared without a step of the "
    "optimiser that is watched. Is it the one that the loop uses?"
)
_GLOBAL_HOOKS = r"Using `torch.compile\(module\)` when there are global hooks"


class Watcher:
    """It keeps neither the model nor the optimiser alive, and stops when either is gone."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        every: Every,
        scaler: GradScaler | None,
    ) -> None:
        self.timeline = Timeline()
        self.timeline.is_live = True
        self.pace = RecordingSchedule(every)
        self._guard = Guard(self.pace, self.timeline.notes)
        self._team = Team(self.timeline, self.pace, self._guard)
        self.inbox = TransferQueue(self.timeline, self._team, self.pace.hurry)
        self.metrics = MetricLog(self.timeline, self.inbox, self._is_row, self._track_gradients)
        self._scaling = LossScaling(scaler, lambda: self.optimizer, self._skip_step)
        self._backward = BackwardEnds(self._backward_ended)
        self._steps: OptimizerSteps | None = None
        # Those of a step that is being recorded, and then its weights while they move.
        self._passes: Passes | None = None
        self._weights: Weights | None = None
        self._has_gradients = False
        # Whether backward passes are followed also in the steps that are not recorded.
        self._tracks_gradients = False
        self._dropped = 0
        # The ids of the model's modules.
        self._rows: Container[int] = ()
        self._optimizer: weakref.ref[Optimizer] | None = None
        self.model: Callable[[], nn.Module | None]
        # The warning is that such hooks fire for the wrapper too, which does ours no harm.
        warnings.filterwarnings("ignore", _GLOBAL_HOOKS)
        self.follow(model, optimizer)

    @property
    def optimizer(self) -> Optimizer | None:
        return self._optimizer() if self._optimizer else None

    def follow(self, model: nn.Module, optimizer: Optimizer | None) -> None:
        """Go on with these, from the next step."""
        self._release()
        self.model = weakref.ref(unwrap(model), lambda _: self.close())
        if optimizer is not None:
            optimizer = innermost(optimizer)
            self._steps = OptimizerSteps(optimizer, self._before_update, self._end_step)
            self._optimizer = weakref.ref(optimizer, lambda _: self.close())
        self._scaling.start()
        self.pace.hurry()
        self._begin_step()

    def close(self) -> None:
        self._release()
        self._scaling.stop()
        self.metrics.close()
        self.timeline.is_live = False

    def mark(self, text: str) -> None:
        """The model or its training has been changed between two steps."""
        self.timeline.mark(text)
        self.hurry()

    def hurry(self) -> None:
        """Between two steps: record the next, if the choice is ours."""
        self.pace.hurry()
        if self.timeline.is_live:
            self._take_on()
            if self._passes is None and not self._has_gradients:
                self._begin_step()

    def end_step_without_update(self) -> None:
        self._before_update(None)
        self._end_step()

    def abandon_step(self) -> None:
        """It failed part of the way, and its readings must not count towards the next."""
        self._take_tally()
        self._weights = None
        if self.timeline.is_live:
            self._begin_step()

    def collect(self) -> None:
        """Bring the timeline up to date for a reader. This may wait for a device."""
        self.inbox.collect(wait=True)
        self.metrics.show_waiting()

    def _release(self) -> None:
        self._take_tally()
        self._weights = None
        self._backward.follow(())
        if self._steps:
            self._steps.close()
        self._steps = self._optimizer = None

    def _begin_step(self) -> None:
        self._has_gradients, self._dropped = False, 0
        if self.pace.is_due(self.timeline.steps):
            self._passes = Passes(self.model, self._guard, self._after_forward)
            hooks.listen(self._passes)
        self._scaling.begin_step(is_recorded=self._passes is not None)
        if self._steps and not (self._passes or self._tracks_gradients):
            self._backward.follow(())  # The optimiser alone can count the steps.
        elif not self._backward.is_following:
            self._guard.run(self._take_on)

    def _take_on(self, roster: ModuleIndex | None = None) -> None:
        if (model := self.model()) is not None:
            roster = roster or ModuleIndex(model)
            self._backward.follow(self._trained(roster))
            self._team.notice(model, roster.parameters)
            self._rows = roster.paths
            self.timeline.modules = self.timeline.modules | roster.modules

    def _trained(self, roster: ModuleIndex) -> list[Tensor]:
        """The optimiser's share of the parameters. A pass that misses them is another one's."""
        # During a pass, FSDP puts other parameters in the place of those that it trains.
        held = parameter_ids(self.optimizer) if self.optimizer and not is_distributed() else ()
        parameters = list(roster.parameters.values())
        return [p for p in parameters if id(p) in held] or parameters

    def _is_row(self, module: nn.Module) -> bool:
        return id(module) in self._rows or unwrap(module) is self.model()

    def _after_forward(self, roster: ModuleIndex) -> None:
        self._take_on(roster)
        if self._has_gradients:
            self._backward.allow_for_clipping()

    def _track_gradients(self) -> bool:
        """Follow every backward pass from now on. Returns whether one has run since the step."""
        self._tracks_gradients = True
        self._guard.run(self._check_gradients)
        return self._has_gradients

    def _check_gradients(self) -> None:
        if not self._backward.is_following:
            self._take_on()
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
        """The gradients were cleared without a step."""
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
            self._weights.tally.skipped = True
        self._end_step()

    def _take_tally(self) -> Tally | None:
        passes, self._passes = self._passes, None
        if passes is None:
            return None
        hooks.stop_listening(passes)
        return passes.close()

    def _before_update(self, optimizer: Optimizer | None) -> None:
        if self._passes:
            self._guard.run(self._read_weights, optimizer)

    def _read_weights(self, optimizer: Optimizer | None) -> None:
        model, passes, tally = self.model(), self._passes, self._take_tally()
        if model is None or passes is None or tally is None:
            return
        # During a pass, FSDP puts other parameters in the place of those that it trains.
        roster = passes.roster if passes.roster and not is_distributed() else ModuleIndex(model)
        is_hidden = self._has_gradients and not tally.readings
        self.metrics.sees_forward = not is_hidden
        if is_hidden:
            self._guard.note(_NO_ROWS)
            self._take_on(roster)
        elif roster.compiled:
            self._guard.note(_COMPILED.format(", ".join(map(repr, roster.compiled[:5]))))
        self._weights = Weights(roster.parameters, roster.embeddings, optimizer, tally, self._guard)
        if optimizer:
            self.timeline.not_optimised = self._weights.not_optimised
        self._allow_for_scale(tally, roster.parameters, optimizer)

    def _allow_for_scale(
        self, tally: Tally, parameters: Mapping[str, Tensor], optimizer: Optimizer | None
    ) -> None:
        tally.scale = self._scaling.scale
        if tally.scale is not None:
            unscaled = self._scaling.unscaled_parameters()
            # Only a fused optimiser is handed gradients that still hold the scale.
            if optimizer and getattr(optimizer, "grad_scale", None) is None:
                unscaled |= parameter_ids(optimizer)
            tally.scaled = {path for path, p in parameters.items() if id(p) not in unscaled}
            # A fused optimiser withholds the step by itself.
            tally.skipped = getattr(optimizer, "found_inf", False) if optimizer else None

    def _end_step(self) -> None:
        self._take_tally()  # The optimiser never called its closure.
        weights, self._weights = self._weights, None
        if weights:
            self._guard.run(weights.read_updates)
            self._guard.run(self._send, weights.tally)
            self.pace.recorded(self.timeline.steps)
        self.metrics.end_step()
        self._scaling.end_step()
        self.inbox.collect(wait=False)
        self.timeline.steps += 1
        if self.timeline.is_live:
            self._begin_step()
        self.timeline.notify()
        self.metrics.begin_step()

    def _send(self, tally: Tally) -> None:
        if tally.readings:
            self.inbox.send(tally)
