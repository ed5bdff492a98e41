"""Finds the steps of a user's training loop, and records those that are due."""

import warnings
from collections.abc import Callable, Container
from functools import partial

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from workbench.execution.isolation import is_isolated
from workbench.model.distributed import is_distributed
from workbench.model.read import unwrap
from workbench.monitoring import hooks
from workbench.monitoring.audit.context import Context
from workbench.monitoring.audit.observers import audit
from workbench.monitoring.backward import BackwardTracker
from workbench.monitoring.events import LoopEvents, LoopObserver
from workbench.monitoring.guard import Guard
from workbench.monitoring.loss_passes import LossPasses
from workbench.monitoring.loss_scaling import LossScaling
from workbench.monitoring.metric_log import MetricLog
from workbench.monitoring.module_group import ModelReference, Watched
from workbench.monitoring.module_index import ModuleIndex
from workbench.monitoring.optimizers import Optimizers, OptimizerSet, Rounds
from workbench.monitoring.passes import PassRecorder
from workbench.monitoring.rank_aggregator import RankAggregator
from workbench.monitoring.schedule import Every, RecordingSchedule
from workbench.monitoring.step_readings import StepReadings
from workbench.monitoring.stepping import parameter_ids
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
    """Connects the hooks on the passes, the optimisers and the scaler to a timeline.

    It keeps neither the model nor the optimisers alive, and stops when all are gone.
    """

    def __init__(
        self,
        model: Watched,
        optimizers: Optimizers,
        every: Every,
        scaler: GradScaler | None,
        timeline: Timeline | None = None,
        *,
        is_audited: bool = True,
    ) -> None:
        self.timeline = timeline or Timeline()
        self.timeline.is_live = True
        self.schedule = RecordingSchedule(every)
        self._guard = Guard(self.schedule, self.timeline.notes)
        self._ranks = RankAggregator(self.timeline, self.schedule, self._guard)
        self.transfers = TransferQueue(self.timeline, self._ranks, self.schedule)
        self.metrics = MetricLog(self.timeline, self.transfers, self._is_row, self._track_gradients)
        self.events = LoopEvents(self._guard, self._is_row)
        self.losses = LossPasses(lambda: self.model(), self.timeline, self.transfers)
        self.events.add(self.losses)
        self._optimizers = OptimizerSet(
            self._before_update, self._after_update, self._trains_model, self._lost
        )
        self._optimizers.on_other = partial(self.events.emit, LoopObserver.other_stepped)
        self._scaling = LossScaling(scaler, self._optimizers, self.events, self._skip_update)
        self._backward = BackwardTracker(self._backward_ended)
        self._rounds = Rounds(0)
        # In a recorded step, the first is set until the last update, and the second during each.
        self._passes: PassRecorder | None = None
        self._weights: WeightRecorder | None = None
        # The readings of the parameters that have been updated earlier in this round.
        self._updated: list[StepReadings] = []
        self._has_gradients = False
        # Whether backward passes are followed also in the steps that are not recorded.
        self._tracks_gradients = False
        self._dropped = 0
        # The ids of the model's modules.
        self._rows: Container[int] = ()
        self.model: Callable[[], nn.Module | None]
        # The warning is that such hooks fire for the wrapper too, which is harmless here.
        warnings.filterwarnings("ignore", _GLOBAL_HOOKS)
        self.follow(model, optimizers)
        if is_audited:
            parts = self.timeline, self.transfers, self._guard, self.losses
            for observer in audit(Context(lambda: self.model(), lambda: self.optimizers, *parts)):
                self.events.add(observer)

    @property
    def guard(self) -> Guard:
        return self._guard

    @property
    def optimizers(self) -> list[Optimizer]:
        return self._optimizers.watched

    @property
    def optimizer(self) -> Optimizer | None:
        """The first of the optimisers."""
        return next(iter(self.optimizers), None)

    def follow(self, model: Watched, optimizers: Optimizers) -> None:
        """Watch this model and these optimisers from the next step on."""
        self._detach()
        self.model = ModelReference(model, self._lost)
        self._optimizers.watch(optimizers)
        self._rounds = Rounds(self._optimizers.count)
        self.events.start()
        self._scaling.start()
        self.schedule.hurry()
        self._begin_step()

    def close(self) -> None:
        if not self.timeline.is_live:
            return
        self.timeline.is_live = False
        if self._rounds.has_begun:
            self.end_step_without_update()
        self.events.emit(LoopObserver.close)
        self._detach()
        self.events.stop()
        self._scaling.stop()
        self.metrics.close()
        self._guard.protect(self.transfers.reduce)
        self.timeline.notify()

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
        self.events.emit(LoopObserver.before_update, None)
        self._read_weights(None, is_last=True)
        self._end_round()

    def abandon_step(self) -> None:
        """Discard the readings of a step that failed, so that they do not count for the next."""
        self._discard_readings()
        if self.timeline.is_live:
            self._begin_step()

    def collect(self) -> None:
        """Bring the timeline up to date for a reader. This may wait for a device."""
        self.transfers.collect(wait=True)
        if self.timeline.is_live:
            self.events.emit(LoopObserver.collect)
            self.transfers.collect(wait=True)
        self.metrics.show_waiting()

    def _lost(self, _: object) -> None:
        # An optimiser that outlives its model may go on stepping, which is a fault to name.
        if self.model() is None and not self.optimizers:
            self.close()

    def _detach(self) -> None:
        self._discard_readings()
        self._backward.follow(())
        self._optimizers.close()

    def _discard_readings(self) -> None:
        self._take_readings()
        self._weights, self._updated = None, []

    def _begin_step(self) -> None:
        self._has_gradients, self._dropped = False, 0
        if self.schedule.is_due(self.timeline.steps):
            self._passes = PassRecorder(self.model, self._guard, self._after_forward)
            hooks.listen(self._passes, leaves_first=True)
        self._scaling.begin_step(is_recorded=self._passes is not None)
        if self._optimizers.count and not (self._passes or self._tracks_gradients):
            self._backward.follow(())  # The optimiser alone can count the steps.
        elif not self._backward.is_following:
            self._guard.run(self._attach)

    def _attach(self, index: ModuleIndex | None = None) -> None:
        if (model := self.model()) is not None:
            index = index or ModuleIndex(model)
            self._backward.follow(self._trained(index))
            self._ranks.detect(model, index.parameters)
            self.schedule.time_devices_of(index.parameters.values())
            self._rows = index.paths
            self.timeline.modules = self.timeline.modules | index.modules

    def _trained(self, index: ModuleIndex) -> list[Tensor]:
        """The optimisers' parameters. A pass that misses them trains something else."""
        # During a pass, FSDP puts other parameters in the place of those that it trains.
        held = () if is_distributed() else parameter_ids(*self.optimizers)
        parameters = list(index.parameters.values())
        return [p for p in parameters if id(p) in held] or parameters

    def _trains_model(self, optimizer: Optimizer) -> bool:
        model = self.model()
        return model is not None and not parameter_ids(optimizer).isdisjoint(
            map(id, model.parameters())
        )

    def _is_row(self, module: nn.Module) -> bool:
        inner = unwrap(module)
        return id(inner) in self._rows or inner is self.model()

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
        if self._has_gradients and not (has_added or self._rounds.has_begun):
            self._guard.run(self._drop_batches, task)
        self._has_gradients = True
        self.metrics.backward_ended()
        if self._passes:
            self._guard.run(self._passes.confirm, task)
            self._guard.run(self._scaling.backward_ended, task, self._device)
        if not self._optimizers.count:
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
        if self._optimizers.count and self._optimizers.calls and self._dropped == _MOST_DROPPED:
            self._guard.note(_NO_STEPS)

    def _before_update(self, optimizer: Optimizer) -> None:
        self._begin_update(optimizer, optimizer)

    def _after_update(self, optimizer: Optimizer) -> None:
        self.events.emit(LoopObserver.after_update, optimizer)
        self._end_update(optimizer)

    def _skip_update(self, optimizer: Optimizer) -> None:
        self.events.emit(LoopObserver.update_skipped, optimizer)
        if self._optimizers.position_of(optimizer) is not None:
            self._begin_update(optimizer, None)
            if self._weights:
                self._weights.collected.skipped = True
            self._end_update(optimizer)

    def _begin_update(self, optimizer: Optimizer, updating: Optimizer | None) -> None:
        position = self._optimizers.position_of(optimizer)
        if position is not None and self._rounds.is_repeat(position):
            self._count_step()
            self.timeline.notify()
        self.events.emit(LoopObserver.before_update, updating)
        if position is not None:
            self._rounds.wake(position)
            self._read_weights(updating, is_last=self._rounds.is_last(position))

    def _end_update(self, optimizer: Optimizer) -> None:
        if (position := self._optimizers.position_of(optimizer)) is None:
            return
        self._rounds.add(position)
        if not self._rounds.has_begun:
            self._end_round()
        elif self._weights:
            self._guard.run(self._weights.read_updates)
            self._updated.insert(0, self._weights.collected)
            self._weights = None

    def _take_readings(self) -> StepReadings | None:
        passes, self._passes = self._passes, None
        if passes is None:
            return None
        hooks.stop_listening(passes)
        return passes.close()

    def _read_weights(self, optimizer: Optimizer | None, *, is_last: bool) -> None:
        if self._passes and is_last:
            self._guard.run(self._read_all_weights, optimizer)
        elif self._passes and optimizer:
            self._guard.run(self._read_own_weights, optimizer)

    def _read_own_weights(self, optimizer: Optimizer) -> None:
        """The passes stay open, since a generator's gradient comes after its critic's update."""
        if (model := self.model()) is not None:
            index, held = ModuleIndex(model), parameter_ids(optimizer)
            own = {path: p for path, p in index.parameters.items() if id(p) in held}
            self._record_weights(own, index, optimizer, StepReadings())

    def _read_all_weights(self, optimizer: Optimizer | None) -> None:
        model, passes, collected = self.model(), self._passes, self._take_readings()
        if model is None or passes is None or collected is None:
            return
        # During a pass, FSDP puts other parameters in the place of those that it trains.
        index = passes.index if passes.index and not is_distributed() else ModuleIndex(model)
        is_hidden = self._has_gradients and not (collected.readings or passes.has_seen_rows)
        self.metrics.sees_forward = not is_hidden
        if is_hidden:
            self._guard.note(_NO_ROWS)
            self._attach(index)
        elif hidden := [path for path in index.compiled if path not in passes.repeated]:
            self._guard.note(_COMPILED.format(", ".join(map(repr, hidden[:5]))))
        done = {path for earlier in self._updated for path, _, _ in earlier.readings}
        rest = {path: p for path, p in index.parameters.items() if path not in done}
        others = parameter_ids(*self.optimizers) - parameter_ids(optimizer) if optimizer else ()
        # Their optimisers have had no turn, so they have no update.
        if idle := {path: rest.pop(path) for path, p in list(rest.items()) if id(p) in others}:
            self._updated.append(self._record_weights(idle, index, None, StepReadings()).collected)
            self._updated[-1].skipped = False
        lacking = self._record_weights(rest, index, optimizer, collected).not_optimised
        if optimizer:
            self.timeline.not_optimised = lacking
            is_odd = lacking or any(p.requires_grad and p.grad is None for p in rest.values())
            # It takes two records to say that a weight never trains, and the loop may be short.
            if is_odd and not (self.schedule.wanted or is_distributed()):
                self.schedule.wanted = (self.timeline.steps + 2,)

    def _record_weights(
        self,
        parameters: dict[str, Tensor],
        index: ModuleIndex,
        optimizer: Optimizer | None,
        collected: StepReadings,
    ) -> WeightRecorder:
        self._weights = WeightRecorder(
            parameters, index.embeddings, optimizer, collected, self._guard
        )
        self._scaling.allow_for_scale(collected, parameters, optimizer)
        return self._weights

    def _end_round(self) -> None:
        self._take_readings()  # The optimiser never called its closure.
        weights, self._weights = self._weights, None
        if weights:
            self._guard.run(weights.read_updates)
            self._guard.run(self._send, weights.collected)
            self.schedule.recorded(self.timeline.steps)
        self._updated = []
        self._count_step()
        if self.timeline.is_live:
            self._begin_step()
        self.timeline.notify()
        self.metrics.begin_step()

    def _count_step(self) -> None:
        self.events.emit(LoopObserver.step_ended)
        self.metrics.end_step()
        self._guard.protect(partial(self.transfers.collect, wait=False))
        self._rounds.end_step()
        self.timeline.steps += 1

    def _send(self, collected: StepReadings) -> None:
        if self._updated and (model := self.model()) is not None:
            collected.add_parameters(self._updated, ModuleIndex(model).parameters)
        if collected.readings:
            self.transfers.send(collected)
