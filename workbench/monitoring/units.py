"""Counts how often each unit of an activation row is active."""

import math
from functools import lru_cache
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from workbench import conventions
from workbench.execution.sums import Array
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

    def count(
        self, module: nn.Module, output: Tensor, array: Array | None
    ) -> tuple[Values, int] | None:
        """For each unit, how many of its outputs are active; and how many outputs each has.

        `array` has the output's `plain_values`.
        """
        cls: type = type(module)
        axis, active = _axis_and_range(cls)
        if not (axis or active):
            return None
        shape = output.shape
        if axis and shape != self._shape:
            self._shape, self._axis = shape, axis
        if active is _OWN_RANGE:
            active = cast(nn.Hardtanh, module).min_val, cast(nn.Hardtanh, module).max_val
        if not (active and shape) or module._modules or not output.is_floating_point():
            return None
        axis = self._axis if shape == self._shape else 1 if len(shape) > 3 else -1
        layout = _layout(shape, axis)
        if array is None:
            return _count_in_tensor(output, *active, layout.others), layout.each
        return _count_in_array(array, *active, layout), layout.each


class _Layout(NamedTuple):
    """How the outputs of one shape are counted."""

    # The axes to count over, the most that a count can be, and the narrowest type for that.
    others: tuple[int, ...]
    each: int
    dtype: np.dtype[Any]
    # The outputs are cut into equal slices, few enough that a byte holds their sum.
    slices: int
    # A slice's sizes before the units' axis, along it and after it.
    sliced: tuple[int, int, int]


@lru_cache(maxsize=512)
def _layout(shape: torch.Size, axis: int) -> _Layout:
    axis %= len(shape)
    others = tuple(other for other in range(len(shape)) if other != axis)
    before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    slices = next(count for count in range(min(before, 255), 0, -1) if before % count == 0)
    sliced, each = (before // slices, shape[axis], after), before * after
    return _Layout(others, each, np.min_scalar_type(each), slices, sliced)


def _count_in_array(array: Array, low: float, high: float, layout: _Layout) -> Values:
    inside = array > low if high == math.inf else (array > low) & (array < high)
    # Adding long rows of bytes is many times as fast as any sum that must widen its values.
    rows = np.ndarray((layout.slices, len(array) // layout.slices), np.uint8, inside)
    counts: Values = np.add.reduce(rows, 0, np.uint8)
    if layout.each > layout.slices:
        counts = np.add.reduce(counts.reshape(layout.sliced), (0, 2), layout.dtype)
    return counts


def _count_in_tensor(output: Tensor, low: float, high: float, others: tuple[int, ...]) -> Values:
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
