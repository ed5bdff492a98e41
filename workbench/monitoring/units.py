"""Counts how often each unit of an activation row is active."""

import math
from functools import lru_cache
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from workbench import conventions
from workbench.execution.sums import numpy_view
from workbench.monitoring.readings import Values

# Stands for the range of a Hardtanh, which each instance has its own of.
_OWN_RANGE = (-math.inf, math.inf)


def can_die(kind: str) -> bool:
    """Whether an inactive unit has stopped learning, in a row of this kind or class."""
    return not conventions.LEAKY_CLASS.fullmatch(kind.rpartition(".")[2])


class UnitCounter:
    """Is given every row's output in turn, since earlier rows show which axis has the units."""

    def __init__(self) -> None:
        self._shape, self._axis = torch.Size(), -1

    def count(self, module: nn.Module, output: Tensor) -> tuple[Values, int] | None:
        """For each unit, how many of its outputs are active; and how many outputs each has."""
        cls: type = type(module)
        (axis, active), shape = _axis_and_range(cls), output.shape
        if axis and shape != self._shape:
            self._shape, self._axis = shape, axis
        if active is _OWN_RANGE:
            active = cast(nn.Hardtanh, module).min_val, cast(nn.Hardtanh, module).max_val
        if not (active and shape) or module._modules or not output.is_floating_point():
            return None
        axis = self._axis if shape == self._shape else 1 if len(shape) > 3 else -1
        others, each, dtype = _layout(shape, axis)
        return _count(output, *active, others, dtype), each


@lru_cache(maxsize=512)
def _layout(shape: torch.Size, axis: int) -> tuple[tuple[int, ...], int, np.dtype[Any]]:
    """The axes to count over, the most that a count can be, and the narrowest type for it."""
    others = tuple(other for other in range(len(shape)) if other != axis % len(shape))
    each = shape.numel() // shape[axis]
    return others, each, np.min_scalar_type(each)


def _count(
    output: Tensor, low: float, high: float, others: tuple[int, ...], dtype: np.dtype[Any]
) -> Values:
    if (array := numpy_view(output)) is not None:
        inside = array > low if high == math.inf else (array > low) & (array < high)
        # The narrower the counts, the more of them one instruction adds.
        counts: Values = np.add.reduce(np.ndarray(output.shape, np.uint8, inside), others, dtype)
        return counts
    # Comparing into floats, and summing those, is several times as fast as with booleans.
    output = output.detach()
    ones = torch.gt(output, low, out=torch.empty_like(output))
    if high < math.inf:
        ones *= torch.lt(output, high, out=torch.empty_like(output))
    return ones.sum(others, dtype=torch.float32) if others else ones.float()


@lru_cache(maxsize=512)
def _axis_and_range(cls: type) -> tuple[int | None, tuple[float, float] | None]:
    """The axis on which a class puts its units, if it decides that, and its active range."""
    if issubclass(cls, nn.Hardtanh) and not issubclass(cls, nn.ReLU6):
        return None, _OWN_RANGE
    for name in (base.__name__ for base in cls.__mro__):
        for pattern, active in conventions.ACTIVE_RANGES.items():
            if pattern.fullmatch(name):
                return None, active
        if conventions.CHANNELS_FIRST_CLASS.fullmatch(name):
            return 1, None
        if conventions.CHANNELS_LAST_CLASS.fullmatch(name):
            return -1, None
    return None, None
