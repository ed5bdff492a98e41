"""What a Workbench is given beside its model. Each can be assigned later, too."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

from torch import nn

from workbench.errors import TableError
from workbench.execution.feeding import suited, with_target
from workbench.execution.losses import Loss, require_loss
from workbench.model.trust import Trust
from workbench.session.history import MAX_BYTES
from workbench.training.data import TargetColumn, first_batch
from workbench.training.optimizers import OptimizerLike, require_optimizer


@dataclass(frozen=True)
class Batch:
    """What Run batch runs."""

    example: Any
    target: Any
    loss: Loss | None


@dataclass(frozen=True)
class Inputs:
    """The arguments as the user gave them, checked."""

    example: Any = None
    target: Any = None
    data: Any = None
    target_column: TargetColumn = None
    loss: Loss | None = None
    optimizer: OptimizerLike | None = None
    trust: Any = ()
    history_bytes: int = MAX_BYTES

    def __post_init__(self) -> None:
        require_loss(self.loss)
        Trust.of(self.trust)
        if self.optimizer is not None:
            require_optimizer(self.optimizer)
        limit: Any = self.history_bytes
        if not (isinstance(limit, Real) and float(limit) >= 0):
            raise TableError(f"history_bytes is a number of bytes from 0 up, not {limit!r}.")

    @property
    def training_data(self) -> Any:
        """An example with its target is one batch to train on."""
        is_one_batch = self.data is None and self.target is not None
        return (self.example, self.target) if is_one_batch else self.data

    def first_batch(self) -> tuple[Any, Any]:
        if self._is_from_data:
            return first_batch(self.data, self.target_column)
        return self.example, self.target

    def lined_up(self, model: nn.Module, first: tuple[Any, Any]) -> tuple[Any, Batch]:
        """The example that gives the shapes, and the `first` batch as the model takes it."""
        line_up = suited if self._is_from_data else with_target
        batch = Batch(*line_up(model, *first, self.loss), self.loss)
        has_own_example = self._is_from_data and self.example is not None
        return (self.example if has_own_example else batch.example), batch

    @property
    def _is_from_data(self) -> bool:
        return self.data is not None and self.target is None


class Input:
    """An attribute of a Workbench that stands for the constructor's argument of that name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, bench: Any, owner: type | None = None) -> Any:
        return self if bench is None else getattr(bench._inputs, self._name)

    def __set__(self, bench: Any, value: Any) -> None:
        bench._change_input(self._name, value)
