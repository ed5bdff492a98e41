"""Optimisers and schedules, by short name or as the user made them."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn, optim
from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from workbench.editing.live_optimizers import parameters_of
from workbench.errors import TableError, first_line, suggest
from workbench.execution.losses import Loss
from workbench.training.loss_modules import loss_parameters

OptimizerLike = str | Optimizer | Callable[..., Optimizer]
Schedule = str | LRScheduler | Callable[[Optimizer], LRScheduler]

LR = 1e-3
OPTIMIZERS: dict[str, type[Optimizer]] = {
    name.lower(): getattr(optim, name)
    for name in (
        *("AdamW", "Adam", "SGD", "RMSprop", "Adagrad", "Adadelta", "Adafactor", "Adamax"),
        *("ASGD", "LBFGS", "NAdam", "RAdam", "Rprop", "SparseAdam"),
    )
}
_FOR_SPARSE = ("sparseadam", "adagrad", "sgd", "lbfgs")

# Each takes the optimiser and the number of steps in the run.
SCHEDULES: dict[str, Callable[[Optimizer, int], LRScheduler]] = {
    "cosine": lambda o, steps: lr_scheduler.CosineAnnealingLR(o, steps),
    "linear": lambda o, steps: lr_scheduler.LinearLR(o, 1, 0, steps),
    "exponential": lambda o, steps: lr_scheduler.ExponentialLR(o, 0.01 ** (1 / steps)),
    "step": lambda o, steps: lr_scheduler.StepLR(o, -(-steps // 3)),
    "onecycle": lambda o, steps: lr_scheduler.OneCycleLR(
        o, [group["lr"] for group in o.param_groups], steps, cycle_momentum=False
    ),
    "plateau": lambda o, _: lr_scheduler.ReduceLROnPlateau(o, patience=2),
}


def require_optimizer(given: Any) -> None:
    if isinstance(given, str) and given.lower() not in OPTIMIZERS:
        listing = f"The short names are {', '.join(OPTIMIZERS)}."
        raise TableError(f"There is no optimiser {given!r}{suggest(given, OPTIMIZERS, listing)}")
    if not (isinstance(given, str | Optimizer) or callable(given)):
        raise TableError(
            "optimizer is a short name, a torch.optim.Optimizer or a function that makes one "
            f"from the parameters, not {given!r}."
        )


def default_lr(given: OptimizerLike) -> float | None:
    """The rate of a named optimiser. Any other brings its own."""
    if not isinstance(given, str):
        return None
    # These two take steps of about the right size by themselves, which 1e-3 would all but stop.
    return 1.0 if given.lower() in ("lbfgs", "adadelta") else LR


def usable_optimizers(model: nn.Module) -> list[str]:
    """The names of the optimisers that can take the model's gradients, the most usual first."""
    sparse, dense = set[Tensor](), set[Tensor]()
    for module in model.modules():
        is_sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        trained = (p for p in module._parameters.values() if p is not None and p.requires_grad)
        (sparse if is_sparse else dense).update(trained)
    # A table that is tied to a dense layer has a dense gradient.
    names = _FOR_SPARSE if sparse - dense else tuple(OPTIMIZERS)
    unusable = {
        "sparseadam": bool(dense) or not sparse,
        "adafactor": any(parameter.is_complex() for parameter in dense),
        "lbfgs": len({parameter.device for parameter in sparse | dense}) > 1,
    }
    return [name for name in names if not unusable.get(name)]


def make_optimizer(
    given: OptimizerLike, model: nn.Module, lr: float | None, loss: Loss | None = None
) -> Optimizer:
    """An optimiser for the model's parameters and the loss's. A ready one is returned as it is."""
    require_optimizer(given)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    trainable += loss_parameters(loss, model)
    if not trainable:
        raise TableError("The model has no parameters to train. Are they all frozen?")
    if isinstance(given, Optimizer):
        if set(trainable).isdisjoint(parameters_of(given)):
            raise TableError("The optimiser has none of this model's trainable parameters.")
        return given
    make: Callable[..., Any] = OPTIMIZERS[given.lower()] if isinstance(given, str) else given
    lr = default_lr(given) if lr is None else lr
    if lr is not None and "lr" in inspect.signature(make).parameters:
        make = partial(make, lr=lr)
    made = make(trainable)
    if not isinstance(made, Optimizer):
        raise TableError(f"optimizer gave a {type(made).__name__}, not a torch.optim.Optimizer.")
    return made


def copy_optimizer(optimizer: Optimizer, memo: dict[int, Any]) -> Optimizer:
    """A deep copy without hooks, and without the `step` that a scheduler bound to the original."""
    made = memo[id(optimizer)] = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if isinstance(value, Optimizer):  # A wrapper, such as Lookahead.
            vars(made)[name] = copy_optimizer(value, memo)
        elif name.endswith("_hooks"):
            vars(made)[name] = type(value)()
        elif name != "step":
            vars(made)[name] = copy.deepcopy(value, memo)
    return made


def require_free_rate(given: Schedule | None, lr: float) -> None:
    """Refuse `lr=` beside a ready scheduler, which sets the learning rate itself."""
    if isinstance(given, LRScheduler) and given.optimizer.param_groups[0]["lr"] != lr:
        raise TableError("The scheduler goes by its optimiser's learning rate, so leave lr= out.")


class Scheduler:
    """Steps a learning-rate scheduler at the right times.

    A named or cyclic schedule steps with each batch. Others step with each epoch, as in torch's
    recipes.
    """

    def __init__(self, given: Schedule | None, optimizer: Optimizer, steps: int | None) -> None:
        self._groups = [(group, dict(group)) for group in optimizer.param_groups]
        self._is_named = isinstance(given, str)
        made: Any = given
        if isinstance(given, str):
            made = _by_name(given, optimizer, steps)
        elif callable(given):
            made = given(optimizer)
        if not isinstance(made, LRScheduler | None):
            raise TableError(
                "scheduler is a short name, one of torch's schedulers or a function that makes one "
                f"from the optimiser, not {made!r}."
            )
        if made and made.optimizer is not optimizer:
            raise TableError("The scheduler is another optimiser's. Pass that one as optimizer=.")
        self._scheduler = made
        self._is_plateau = isinstance(made, lr_scheduler.ReduceLROnPlateau)
        cycles = isinstance(made, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR)
        self._is_by_step = cycles or (self._is_named and not self._is_plateau)

    def state_dict(self) -> dict[str, Any]:
        return self._scheduler.state_dict() if self._scheduler else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._scheduler:
            self._scheduler.load_state_dict(state)

    def after_step(self) -> None:
        if self._scheduler and self._is_by_step:
            self._scheduler.step()

    def after_epoch(self, loss: Any) -> None:
        if self._scheduler and not self._is_by_step:
            self._scheduler.step(*[loss] * self._is_plateau)

    def close(self) -> None:
        """Restore the learning rate, which a named schedule would leave near zero."""
        for group, before in self._groups if self._is_named else ():
            for key in group.keys() - before.keys():
                del group[key]
            group["lr"] = before["lr"]


def _by_name(name: str, optimizer: Optimizer, steps: int | None) -> LRScheduler:
    if name.lower() not in SCHEDULES:
        listing = f"The short names are {', '.join(SCHEDULES)}."
        raise TableError(f"There is no scheduler {name!r}{suggest(name, SCHEDULES, listing)}")
    if steps is None and name.lower() != "plateau":
        raise TableError(f"The schedule {name} spans the run, so it needs data that has a length.")
    try:
        return SCHEDULES[name.lower()](optimizer, steps or 0)
    except (ValueError, ZeroDivisionError) as error:
        raise TableError(
            f"The schedule {name} does not fit this run: {first_line(error)}"
        ) from None
