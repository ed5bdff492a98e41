"""The elements that a tensor has in common with the resized tensor that replaces it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Positions along one dimension. None stands for all of a dimension that did not change.
Positions = NDArray[np.intp] | None


@dataclass(frozen=True, eq=False)
class Overlap:
    """The positions of the units that a resize kept, in the old tensor and in the new one.

    It also serves for tensors that are laid out like those two, such as an optimiser's momentum.
    These may have size 1 along a dimension that they sum over, as Adafactor's do.
    """

    old_shape: tuple[int, ...]
    new_shape: tuple[int, ...]
    old: tuple[Positions, ...]
    new: tuple[Positions, ...]
    # Whether the first two dimensions list pairs of channels, as after a change of `groups`.
    is_paired: bool = False

    def inverse(self) -> "Overlap":
        return Overlap(self.new_shape, self.old_shape, self.new, self.old, self.is_paired)

    def shape_for(self, tensor: Tensor) -> tuple[int, ...] | None:
        """The new shape of a tensor that is laid out like the old one. None if it is not."""
        if tensor.ndim != len(self.old_shape) or tensor.layout != torch.strided:
            return None
        sizes = list(zip(tensor.shape, self.old_shape, self.new_shape, strict=True))
        if any(has not in (was, 1) for has, was, _ in sizes):
            return None
        if self.is_paired and tensor.shape[:2] != self.old_shape[:2]:
            return None
        return tuple(now if has == was else 1 for has, was, now in sizes)

    def widths(self, was: int, now: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
        """The old and new positions of the kept units, for each dimension of these two sizes."""
        dims = zip(self.old_shape, self.new_shape, self.old, self.new, strict=True)
        for *sizes, old, new in () if self.is_paired else dims:
            if sizes == [was, now] and old is not None and new is not None:
                yield tuple(old.tolist()), tuple(new.tolist())

    def agrees(self, old: Tensor, new: Tensor) -> bool:
        """Whether the kept units have the same values in both."""
        source, target = self._indices(old)
        return torch.equal(old.detach()[source].to(new), new.detach()[target])

    def copy(self, old: Tensor, new: Tensor) -> None:
        """Give the kept units in `new` the values that they have in `old`."""
        source, target = self._indices(old)
        new.detach()[target] = old.detach()[source].to(new)

    def _indices(self, old: Tensor) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The indices that select the kept units in `old`, and in its replacement."""
        is_whole = [has == was for has, was in zip(old.shape, self.old_shape, strict=True)]
        source, target = (
            [each if whole else None for each, whole in zip(side, is_whole, strict=True)]
            for side in (self.old, self.new)
        )
        if self.is_paired:
            return (
                (*source[:2], *map(_as_slice, source[2:])),
                (*target[:2], *map(_as_slice, target[2:])),
            )
        return _grid(source, old.shape), _grid(target, self.shape_for(old) or ())


def _as_slice(positions: Positions) -> slice | None:
    """The same positions as a slice, if they leave no gaps."""
    if positions is None:
        return slice(None)
    start, count = int(positions[0]) if len(positions) else 0, len(positions)
    is_range = np.array_equal(positions, np.arange(start, start + count))
    return slice(start, start + count) if is_range else None


def _grid(positions: Sequence[Positions], shape: Sequence[int]) -> tuple[Any, ...]:
    """An index for all combinations of the positions, with slices where they will do."""
    slices = list(map(_as_slice, positions))
    count = max((dim + 1 for dim, each in enumerate(slices) if each is None), default=0)
    leading = [
        np.arange(size) if each is None else each
        for each, size in zip(positions[:count], shape, strict=False)
    ]
    return (*np.ix_(*leading), *slices[count:])
