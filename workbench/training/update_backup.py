"""Takes back an optimiser's update that fails halfway, without copying the weights at each step."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import filterfalse

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from workbench.editing.checksums import has_plain_values
from workbench.editing.live_optimizers import parameters_of
from workbench.errors import TableError
from workbench.memory import CPU, free_memory, is_gpu, size_of
from workbench.model import interrupts
from workbench.model.nested import tensors_in
from workbench.training.recovery import running_statistics

# An optimiser's state and temporaries take at most so many times the size of its parameters.
_MOST_NEEDED = 8
# A backup of fewer bytes is made and kept without asking how much memory there is.
_SMALL = 2**26


class Backup:
    """The values of some tensors, and an optimiser's state, in the host's memory."""

    def __init__(self, optimizer: Optimizer, tensors: Iterable[Tensor], step: int) -> None:
        self.step, self._optimizer, self._layout = step, optimizer, _layout_of(optimizer)
        self._states = {parameter: dict(state) for parameter, state in optimizer.state.items()}
        # Some optimisers count their steps in their groups. The rate is not theirs to change.
        self._groups = [(g, {k: g[k] for k in g if k != "lr"}) for g in optimizer.param_groups]
        self._values = [(tensor, tensor.detach().to(CPU, copy=True)) for tensor in tensors]

    def restore(self) -> None:
        """This allocates nothing on a device."""
        if _layout_of(self._optimizer) != self._layout:
            raise TableError("The model has been edited or moved since, so that copy does not fit.")
        with interrupts.deferred(), torch.no_grad():
            self._optimizer.state.clear()
            self._optimizer.state.update({p: dict(state) for p, state in self._states.items()})
            for group, settings in self._groups:
                group.update(settings)
            for tensor, values in self._values:
                tensor.copy_(values)


class UpdateBackups:
    """Makes a backup before each update that could run out of memory.

    Every update of the same parameters needs the same memory. So those at risk are the first, and
    any for which a nearly full GPU has less room than ever before.

    Attributes:
        fallback: After an update that could not be taken back, the last backup before it.
    """

    def __init__(self) -> None:
        self.fallback: Backup | None = None
        self.forget()

    def forget(self) -> None:
        """The model has been edited or moved, or its training has ended."""
        self._latest: Backup | None = None
        self._updated: set[int] = set()
        self._least_free: dict[torch.device, float] = {}

    @contextmanager
    def guarding(
        self, model: nn.Module, optimizer: Optimizer, scaler: GradScaler, steps: Callable[[], int]
    ) -> Iterator[None]:
        """Wraps an update. `steps` counts those that have ended, so a hook's error is told apart.

        An error gets the attribute `left_by_update`, which is empty or says what is not whole.
        """
        updated = [p for p in parameters_of(optimizer) if p.grad is not None]
        is_first, step = not self._updated.issuperset(map(id, updated)), steps()
        is_at_risk = self._has_less_room(updated) or is_first
        backup = self._back_up(model, optimizer, step) if is_at_risk else None
        scale = scaler.get_scale() if is_first else None
        try:
            yield
        except BaseException as error:
            self._updated.clear()
            if steps() == step:
                self._recover(error, backup)
            raise
        if scale is not None and scaler.get_scale() >= scale:  # Or else the scaler has skipped it.
            self._updated.update(map(id, updated))

    def _has_less_room(self, updated: list[Tensor]) -> bool:
        free = {device: free_memory(device) for device in _gpus_of(updated)}
        fallen = {d: size for d, size in free.items() if size < self._least_free.get(d, math.inf)}
        self._least_free |= fallen
        return any(size < _MOST_NEEDED * size_of(updated) for size in fallen.values())

    def _back_up(self, model: nn.Module, optimizer: Optimizer, step: int) -> Backup | None:
        weights = [p for p in parameters_of(optimizer) if p.requires_grad and not is_lazy(p)]
        states = tensors_in(list(optimizer.state.values()))
        tensors = [*weights, *states, *running_statistics(model.modules())]
        self._latest, size, is_on_gpu = None, size_of(tensors), bool(_gpus_of(weights))
        if not all(has_plain_values(tensor) or tensor.is_sparse for tensor in tensors):
            return None  # A sharded or quantised tensor may refuse to be copied to the host.
        # On the CPU, the update takes from the same memory, and so would a backup that was kept.
        if size > _SMALL and size * (2 if is_on_gpu else _MOST_NEEDED) > free_memory(CPU):
            return None
        backup = Backup(optimizer, tensors, step)
        self._latest = backup if is_on_gpu or size <= _SMALL else None
        return backup

    def _recover(self, error: BaseException, backup: Backup | None) -> None:
        left = ""
        if backup:
            backup.restore()
        else:
            left = "The update broke off, so some weights may be one step ahead of the others."
            if fallback := self._latest:
                self.fallback = fallback
                left += (
                    f" The run's roll_back() returns to the whole ones of step {fallback.step:,}."
                )
            error.add_note(left)
        vars(error)["left_by_update"] = left


def _gpus_of(tensors: Iterable[Tensor]) -> list[torch.device]:
    return [device for device in {tensor.device for tensor in tensors} if is_gpu(device)]


def _layout_of(optimizer: Optimizer) -> list[object]:
    made = filterfalse(is_lazy, parameters_of(optimizer))
    return [(id(p), p.shape, p.device, p.dtype) for p in made]
