"""Checks a learning rate and sets it in an optimiser, directly or as a reversible write."""

import math
from numbers import Real
from typing import Any

from torch.optim import Optimizer

from workbench.errors import TableError
from workbench.model.writes import Write


def require_lr(lr: Any) -> None:
    if not (isinstance(lr, Real) and 0 <= float(lr) < math.inf):
        raise TableError(f"The learning rate must be a number from 0 up, not {lr!r}.")


def set_lr(optimizer: Optimizer, lr: float) -> None:
    """The first group takes the rate, and the others keep their ratio to the first."""
    old = float(optimizer.param_groups[0]["lr"])
    for group in optimizer.param_groups:
        group["lr"] = lr * (float(group["lr"]) / old) if old else lr


class LRWrite(Write):
    """`set_lr` as a write. It looks the groups up each time, as `load_state_dict` replaces them."""

    def __init__(self, optimizer: Optimizer, lr: float) -> None:
        self._optimizer, self._lr = optimizer, lr
        self._rates: list[Any] = []

    def __call__(self) -> None:
        groups = self._optimizer.param_groups
        rates, self._rates = self._rates, [group["lr"] for group in groups]
        if not rates:
            set_lr(self._optimizer, self._lr)
        for group, rate in zip(groups, rates, strict=False):
            group["lr"] = rate
