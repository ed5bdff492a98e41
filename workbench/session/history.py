"""The edits that can be undone and redone, and the versions of the model that they lead to.

The steps form a tree. Undo and redo move along one line of it. Another branch stays for as long as
it leads to a version that is kept.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import Self
from weakref import ref

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from workbench.editing.checksums import Checksum, Checksums, checksum, has_plain_values
from workbench.editing.optimizer import Regroup
from workbench.editing.reversible import Change
from workbench.editing.saved_weights import SavedWeights, TensorStore
from workbench.model.devices import Placement, model_placement
from workbench.model.writes import Swap, Write, merged
from workbench.session.model_index import Extent, ModelIndex
from workbench.session.script import Line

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
class Version:
    """A row of `bench.versions`."""

    number: int
    edit: str
    # Weights that differ from these have been trained. None until the first edit.
    checksums: Checksums | None
    weights: SavedWeights | None = None
    # Whether its weights came from a saved version, so that leaving them loses nothing.
    is_derived: bool = False


@dataclass(eq=False)
class Step:
    """One edit: the changes that take it back or make it again, and the version that it gives."""

    summary: str
    lines: list[Line]
    changes: list[Change]
    parent: "Step | None" = None
    # Where it lies, if it was made in an excerpt of that survey.
    place: tuple[ref[ModelIndex], Extent] | None = None
    # Whether it can no longer be undone.
    is_settled: bool = False
    version: Version = field(init=False)
    # Those of the weights as the edit first left them.
    checksums: Checksums = field(init=False)
    # Those of the weights as it was last made or undone.
    latest: Checksums = field(init=False)
    # Whether what it holds is still what the edit displaced, with no training carried into it.
    is_pristine: bool = True
    setting: Setting = field(init=False)
    size: int = 0

    @property
    def writes(self) -> list[Write]:
        return [write for change in self.changes for write in change.writes]

    def ancestry(self) -> Iterator["Step"]:
        """This step, and those that lead to it, the latest first."""
        step: Step | None = self
        while step:
            yield step
            step = step.parent

    @property
    def floor(self) -> "Step":
        """Where undoing from here would end."""
        return next(step for step in self.ancestry() if step.is_settled)

    def measure(self, model: nn.Module, part: nn.Module | None = None) -> None:
        """Note how much it holds. It has changed nothing outside `part`."""
        displaced = set(_displaced(self.writes, model if part is None else part))
        self.setting = Setting.of(model)
        self.size = sum(tensor.nbytes for tensor in displaced if _takes_memory(tensor))

    def reverse(self, model: Callable[[], nn.Module], optimizer: Optimizer | None) -> None:
        """Undo it or, if it is undone, redo it. If that is refused, nothing has changed."""
        self.catch_up(model())
        done: list[Change] = []
        try:
            for change in self.changes:
                change.reverse(model, optimizer)
                done.insert(0, change)
        except BaseException:
            for change in done:
                change.reverse(model, optimizer)
            raise
        self.changes = done

    def catch_up(self, model: nn.Module) -> None:
        """Do to what this step holds whatever was done to the whole model in the meantime."""
        then, self.setting = self.setting, Setting.of(model)
        if then == self.setting:
            return
        old, new = then.placement, self.setting.placement
        moved = Placement(
            new.device if new.device != old.device else None,
            new.dtype if new.dtype != old.dtype else None,
        )
        present = set(model.modules())
        for held in (write.values for write in self.writes if isinstance(write, Swap)):
            for key, value in held.items():
                if isinstance(value, nn.Parameter):
                    value.data = moved.move(value.data)
                    if value.grad is not None:
                        value.grad.data = moved.move(value.grad)
                elif isinstance(value, Tensor) and moved != Placement():
                    held[key] = moved.move(value)
                elif isinstance(value, nn.Module) and value not in present:
                    value.to(device=moved.device, dtype=moved.dtype)
                    if model.training != then.training:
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
    """The tree of steps, where the model is in it, and how much memory it may hold."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._numbers = count()
        self.current = Step("", [], [], is_settled=True)
        self.current.version = self.new_version("Opened the model.", None)
        # The next to be redone is the last.
        self.redoable: list[Step] = []
        # The versions that stay when they leave the line: saved ones, and those left by `restore`.
        self.kept: dict[Version, Step] = {}
        self.store = TensorStore()
        # Large parameters as they were before training, for `drift`. The oldest come first.
        self.untrained: dict[Checksum, Tensor] = {}

    def new_version(self, edit: str, checksums: Checksums | None) -> Version:
        return Version(next(self._numbers), edit, checksums)

    @property
    def undoable(self) -> list[Step]:
        """The next to be undone is the last."""
        return [*takewhile(lambda step: not step.is_settled, self.current.ancestry())][::-1]

    @property
    def lines(self) -> list[Line]:
        return [line for step in [*self.current.ancestry()][::-1] for line in step.lines]

    @property
    def versions(self) -> dict[Version, Step]:
        """The saved ones, and all that undo and redo could lead to from a kept one or from here."""
        floor, found = self.current.floor, dict(self.kept)
        for tip in (self.current, *self.redoable[:1], *self.kept.values()):
            if tip.floor is floor:
                line = takewhile(lambda step: step is not floor, tip.ancestry())
                found.update((step.version, step) for step in (*line, floor))
        return dict(sorted(found.items(), key=lambda item: item[0].number))

    @property
    def room(self) -> int:
        """The bytes that the steps leave for saved weights."""
        return self.limit - sum(step.size for step in self._forgettable())

    def record(self, step: Step, model: nn.Module) -> None:
        step.parent, step.version = self.current, self.new_version(step.summary, step.checksums)
        self.current = step
        self.redoable.clear()
        self.trim(step, model)

    def keep_untrained(self, parameters: Mapping[Tensor, Checksum]) -> None:
        """Copy those that still have their checksums, if they fit into the memory that is left."""
        wanted = {
            known: tensor
            for tensor, known in parameters.items()
            if known.digest is not None and known not in self.untrained and tensor.requires_grad
        }
        wanted = {known: t for known, t in wanted.items() if has_plain_values(t)}
        if sum(tensor.nbytes for tensor in wanted.values()) <= self.room - self.store.memory:
            wanted = {known: t for known, t in wanted.items() if checksum(t) == known}
            self._forget_untrained(sum(tensor.nbytes for tensor in wanted.values()))
            self.untrained |= {k: t.detach().to("cpu", copy=True) for k, t in wanted.items()}

    def _forget_untrained(self, needed: int = 0) -> None:
        needed += self.store.memory + sum(tensor.nbytes for tensor in self.untrained.values())
        excess = needed - self.room
        while excess > 0 and self.untrained:
            excess -= self.untrained.pop(next(iter(self.untrained))).nbytes

    def route(self, target: Step) -> list[tuple[Step, Step]]:
        """Each step to reverse on the way to `target`, with the step that is current after that."""
        here, there = list(self.current.ancestry()), list(target.ancestry())
        back = [(step, step.parent) for step in here if step not in there and step.parent]
        return [*back, *((step, step) for step in reversed(there) if step not in here)]

    def trim(self, latest: Step, model: nn.Module) -> None:
        """Forget the furthest steps until the rest fit. The latest stays, however large it is.

        Saved weights are never forgotten. Those that do not fit go to a temporary file.
        """
        while self._is_over(self._forgettable()):
            if unsaved := [version for version in self.kept if version.weights is None]:
                del self.kept[unsaved[0]]
            elif self.redoable and self.redoable[0] is not latest:
                del self.redoable[0]
            elif (steps := self.undoable) and steps[0] is not latest:
                steps[0].is_settled = True
            else:
                break
        floor = self.current.floor
        self.kept = {v: step for v, step in self.kept.items() if v.weights or step.floor is floor}
        self._compact(model)
        self.store.limit_memory(self.room)
        self._forget_untrained()

    def _forgettable(self) -> list[Step]:
        tips = [self.current, *(step for v, step in self.kept.items() if v.weights is None)]
        lines = (takewhile(lambda step: not step.is_settled, tip.ancestry()) for tip in tips)
        return list({*self.redoable, *(step for line in lines for step in line)})

    def _is_over(self, steps: Sequence[Step]) -> bool:
        return len(steps) > MAX_STEPS or sum(step.size for step in steps) > self.limit

    def _compact(self, model: nn.Module) -> None:
        """Free what settled steps hold, except for the way back to the saved versions."""
        line = set(self.current.ancestry())
        forks = {next(s for s in tip.ancestry() if s in line) for tip in self.kept.values()}
        step = self.current.floor
        while (parent := step.parent) is not None:
            step.is_settled = parent.is_settled = True
            if parent in forks:
                step = parent
                continue
            if parent.parent is None:
                step.changes = []
            else:
                step.catch_up(model)
                parent.catch_up(model)
                writes = [w for w in (*step.writes, *parent.writes) if not isinstance(w, Regroup)]
                step.changes = [Change(merged(writes), {})]
            step.parent, step.lines = parent.parent, [*parent.lines, *step.lines]
            step.place, parent.parent, parent.changes = None, None, []
