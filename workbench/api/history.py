"""The undo and redo stacks."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self
from weakref import ref

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from workbench.api.script import Line
from workbench.api.survey import Excerpt, Extent, Survey
from workbench.engine.change import Swap, Write, perform
from workbench.engine.devices import Placement, model_placement
from workbench.engine.optimizer import Regroup
from workbench.probe.drift import Drift, drift
from workbench.rows.errors import TableError

MAX_STEPS = 100
MAX_BYTES = 2**31


@dataclass(frozen=True)
class Setting:
    """What `to`, `train` and `eval` change in a whole model."""

    placement: Placement
    training: bool

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        return cls(model_placement(model), model.training)


@dataclass(eq=False)
class Step:
    """The writes that take one edit back, or make it again, and the model's setting back then."""

    summary: str
    lines: list[Line]
    # The optimiser that its writes keep in step.
    optimizer: Callable[[], object]
    # Where it lies, if it was made in an excerpt of that survey.
    place: tuple[ref[Survey], Extent] | None = None
    writes: list[Write] = field(init=False)
    setting: Setting = field(init=False)
    size: int = field(init=False)

    def hold(self, writes: list[Write], model: nn.Module, excerpt: Excerpt | None) -> Self:
        self.writes, self.setting = writes, Setting.of(model)
        displaced = _displaced(writes, excerpt.model if excerpt else model)
        self.size = sum(t.nbytes for t in set(displaced) if _takes_memory(t))
        return self

    def catch_up(self, model: nn.Module) -> None:
        """Do to what this step holds whatever was done to the whole model in the meantime."""
        then, now = self.setting.placement, model_placement(model)
        moved = Placement(
            now.device if now.device != then.device else None,
            now.dtype if now.dtype != then.dtype else None,
        )
        if self.setting == Setting.of(model):
            return
        present = set(model.modules())
        for held in (write.values for write in self.writes if isinstance(write, Swap)):
            for key, value in held.items():
                if isinstance(value, nn.Parameter):
                    value.data = moved.move(value.data)
                elif isinstance(value, Tensor) and moved != Placement():
                    held[key] = moved.move(value)
                elif isinstance(value, nn.Module) and value not in present:
                    value.to(device=moved.device, dtype=moved.dtype)
                    if model.training != self.setting.training:
                        for part in set(value.modules()) - present:
                            part.training = model.training


def _displaced(writes: list[Write], model: nn.Module) -> Iterator[Tensor]:
    held = [value for write in writes for value in write.held()]
    tensors = {value for value in held if isinstance(value, Tensor)}
    if modules := [value for value in held if isinstance(value, nn.Module)]:
        tensors.update(t for module in modules for t in (*module.parameters(), *module.buffers()))
        # A row that only moved is held too, and costs nothing.
        tensors -= {*model.parameters(), *model.buffers()}
    yield from tensors
    yield from (t.grad for t in tensors if isinstance(t, nn.Parameter) and t.grad is not None)


def _takes_memory(tensor: Tensor) -> bool:
    return not (is_lazy(tensor) or tensor.is_meta or tensor.is_sparse)


class History:
    def __init__(self, limit: int) -> None:
        self.undoable: deque[Step] = deque()
        self.redoable: deque[Step] = deque()
        self._limit = limit
        # The script of the edits that can no longer be undone.
        self._settled: list[Line] = []

    @property
    def lines(self) -> list[Line]:
        return [*self._settled, *(line for step in self.undoable for line in step.lines)]

    def record(self, step: Step) -> None:
        self.undoable.append(step)
        self.redoable.clear()
        self.trim(step)

    def drift(
        self, step: Step, model: Callable[[], nn.Module], run: Callable[[nn.Module], Any]
    ) -> Drift:
        """Goes back to just after the step and just before it, and returns."""
        steps = list(self.undoable)
        if step not in steps:
            raise TableError("That edit has been undone, or has left the history.")
        redo: list[Write] = []
        try:
            for later in reversed(steps[steps.index(step) :]):
                after = run(model()) if later is step else []
                later.catch_up(model())
                redo[:0] = perform([w for w in later.writes if not isinstance(w, Regroup)])
            return drift(run(model()), after)
        finally:
            perform(redo)

    def trim(self, latest: Step) -> None:
        """Forget the furthest steps until the rest fit. The latest stays, however large it is."""
        for stack in (self.redoable, self.undoable):
            while stack and stack[0] is not latest and self._is_over():
                gone = stack.popleft()
                self._settled += gone.lines if stack is self.undoable else ()
                gone.writes = []  # Its report may outlive it.

    def _is_over(self) -> bool:
        steps = [*self.undoable, *self.redoable]
        return len(steps) > MAX_STEPS or sum(step.size for step in steps) > self._limit
