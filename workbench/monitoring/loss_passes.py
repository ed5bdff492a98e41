"""Finds the loss of each step from its backward passes, and keeps what it takes to repeat them."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from workbench.model.nested import tensors_in
from workbench.monitoring.events import LoopObserver
from workbench.monitoring.readings import copy_scalar, is_readable
from workbench.monitoring.tape import Tape, Value
from workbench.monitoring.timeline import FOUND, Timeline
from workbench.monitoring.transfer_queue import TransferQueue

# The batches of so many backward passes are kept, of those that make up one update.
_MAX_KEPT = 64
# The parameters that are looked at in every step: how many, and with how many values in all.
_PROBES, _PROBED_VALUES = 16, 2**15
# A model or a first layer with no more values than this is looked at whole.
_FEW_VALUES = 2**18
# They are chosen again after so many steps, since a loop may thaw or replace rows.
_PROBE_STEPS = 100


class LossPass(NamedTuple):
    """One call of `backward`."""

    step: int
    # Without a scaler's factor.
    loss: float | Tensor
    # How it was computed. None if that was hidden, as in a compiled function.
    value: Value | None
    is_scaled: bool = False


class LossPasses(LoopObserver):
    """Follows each loss from the model to its update, and logs the sum of an update's losses.

    Attributes:
        latest: The last pass whose batch is known.
        applied: The passes of the update that is under way, or of the last one.
    """

    def __init__(
        self, model: Callable[[], nn.Module | None], timeline: Timeline, transfers: TransferQueue
    ) -> None:
        self._model, self._timeline, self._transfers = model, timeline, transfers
        self.tape = Tape()
        self.latest: LossPass | None = None
        self.applied: list[LossPass] = []
        self._pending: list[LossPass] = []
        self._updates = 0
        # By the id of a loss that a scaler has made, the loss that it was given.
        self._unscaled: dict[int, Tensor] = {}
        self._probes: list[weakref.ref[Tensor]] = []
        self._probed_at = 0
        # The probes' gradients when the latest backward pass began or ended.
        self._gradients: list[Any] = []

    def probes(self) -> list[Tensor]:
        """A few small trainable parameters from all over the model, which stand for the rest.

        A NaN in a backward pass reaches all parameters before its origin, and so some of these.
        """
        found = [p for reference in self._probes if (p := reference()) is not None]
        is_due = self._timeline.steps >= self._probed_at + _PROBE_STEPS
        if is_due or not found or len(found) < len(self._probes):
            model, self._probed_at = self._model(), self._timeline.steps
            found = [] if model is None else _choose_probes(model)
            self._probes = list(map(weakref.ref, found))
        return found

    def forward_began(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        self.tape.pause()
        if torch.is_grad_enabled():
            first = next(iter(self.probes() or tensors_in(args)), None)
            self.tape.row_began(torch.device("cpu") if first is None else first.device)

    def forward_ended(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        self.tape.row_ended(module, args, kwargs, output)

    def loss_scaled(self, scaler: GradScaler, given: Any, scaled: Any) -> None:
        self._unscaled = dict(zip(map(id, tensors_in(scaled)), tensors_in(given), strict=False))

    def backward_began(self, losses: Sequence[Tensor]) -> None:
        self.tape.stop()
        self.tape.latest = None
        unscaled, self._unscaled = self._unscaled, {}
        before, self._gradients = self._gradients, self._read_gradients()
        if before != self._gradients or (before and not any(before)):
            self._pending = []  # Their gradients have been cleared, or never came.
        for given in losses:
            loss = unscaled.get(id(given), given)
            if loss.numel() == 1 and loss.is_floating_point() and is_readable(loss):
                value = self.tape.value_of(loss)
                copy = copy_scalar(loss)
                found = LossPass(self._timeline.steps, copy, value, loss is not given)
                self._pending.append(found)
                self.latest = found if value else self.latest
        if len(self._pending) > _MAX_KEPT:
            first, second, *self._pending = self._pending
            total = _total([first, second])
            self._pending.insert(0, second._replace(loss=total, value=None))

    def backward_ended(self, losses: Sequence[Tensor]) -> None:
        before, self._gradients = self._gradients, self._read_gradients()
        is_anothers = before and before == self._gradients and self._pending
        if is_anothers and (len(self._pending) > 1 or self._pending[0].value is None):
            self._pending.pop()

    def before_update(self, optimizer: Optimizer | None) -> None:
        self.tape.stop()
        self.applied, self._pending = self._pending, []
        if self.applied:
            self._updates += 1
            name = f"{FOUND}loss" + f"_{self._updates}" * (self._updates > 1)
            self._transfers.log(self._timeline.steps, name, _total(self.applied))

    def step_ended(self) -> None:
        self._updates = 0
        self.tape.clear()

    def collect(self) -> None:
        self.tape.stop_if_idle()

    def close(self) -> None:
        self.tape.close()
        self.applied, self._pending, self._unscaled = [], [], {}

    def waiting(self) -> list[LossPass]:
        """The passes that no update has followed yet, with a loss that has had no `backward`."""
        if (latest := self.tape.latest) is None:
            return list(self._pending)
        return [*self._pending, LossPass(self._timeline.steps, latest[1], latest[0])]

    def _read_gradients(self) -> list[Any]:
        return [None if (g := p.grad) is None else (id(g), g._version) for p in self.probes()]


def _total(passes: Sequence[LossPass]) -> float | Tensor:
    total = passes[0].loss
    for loss in [each.loss for each in passes[1:]]:
        total = total + (
            loss.to(total) if isinstance(loss, Tensor) and isinstance(total, Tensor) else loss
        )
    return total


def _choose_probes(model: nn.Module) -> list[Tensor]:
    trainable: list[Tensor] = [p for p in model.parameters() if p.requires_grad and is_readable(p)]
    if len(trainable) <= 2 * _PROBES and sum(map(Tensor.numel, trainable)) <= _FEW_VALUES:
        return trainable
    by_size, total = sorted(trainable, key=Tensor.numel), 0
    fitting = {id(p) for p in by_size if (total := total + p.numel()) <= _PROBED_VALUES}
    if trainable[0].numel() <= _FEW_VALUES:
        fitting.add(id(trainable[0]))
    small = [p for p in trainable if id(p) in fitting] or by_size[:1]
    return small[:: math.ceil(len(small) / _PROBES)]
