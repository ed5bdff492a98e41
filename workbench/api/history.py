"""The undo and redo stacks."""

from collections import deque
from dataclasses import dataclass
from typing import Self

from torch import Tensor, nn

from workbench.engine.change import Write, holdings
from workbench.engine.devices import Placement, model_placement

MAX_STEPS = 100


@dataclass(frozen=True)
class Setting:
    """What `to`, `train` and `eval` change in a whole model."""

    placement: Placement
    training: bool

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        return cls(model_placement(model), model.training)


@dataclass(frozen=True)
class Step:
    """The writes that take one edit back, or make it again, and the model's setting back then."""

    summary: str
    writes: list[Write]
    setting: Setting

    def catch_up(self, model: nn.Module) -> None:
        """Do to what this step holds whatever was done to the whole model in the meantime."""
        then, now = self.setting.placement, model_placement(model)
        moved = Placement(
            now.device if now.device != then.device else None,
            now.dtype if now.dtype != then.dtype else None,
        )
        present = set(model.modules())
        for held in holdings(self.writes):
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


class History:
    def __init__(self) -> None:
        self.undoable: deque[Step] = deque(maxlen=MAX_STEPS)
        self.redoable: deque[Step] = deque()

    def record(self, step: Step) -> None:
        self.undoable.append(step)
        self.redoable.clear()
