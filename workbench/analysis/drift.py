"""How far an edit moved a model's outputs."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from workbench.errors import TableError
from workbench.execution.isolation import isolate
from workbench.execution.run import run
from workbench.model.nested import differentiable, tensors_in
from workbench.model.overlap import Overlap
from workbench.rows.options import format_shape


class _Figures(NamedTuple):
    """The two numbers that a `Drift` unpacks to."""

    largest: float
    relative: float


class Drift(_Figures):
    """The largest change of any output, and the norm of all changes over that of the outputs."""

    # What else there is to know, such as the figure for the other mode.
    note: str = ""

    @property
    def movement(self) -> str:
        if self.largest == 0:
            return "did not move"
        return f"moved by at most {self.largest:.3g}, or {100 * self.relative:.3g}% in norm"

    def noting(self, note: str) -> "Drift":
        drift = Drift(*self)
        drift.note = f"{self.note} {note}".strip()
        return drift

    def __str__(self) -> str:
        return f"The outputs {self.movement}. {self.note}".strip()

    def __repr__(self) -> str:
        return f"{super().__repr__()} {self.note}".strip()


def outputs(
    model: nn.Module, example: Any, *, gradients: bool, training: Collection[nn.Module] = ()
) -> list[Tensor]:
    """With only the modules of `training` in train mode, so that dropout adds no noise."""
    with isolate(model, "all", example) as sandbox:
        for _, module in sandbox.rows:
            module.training = module in training
        prepare = differentiable if gradients else None
        output = run(sandbox, example, autograd=gradients, prepare=prepare).output
    return [tensor.detach() for tensor in tensors_in(output)]


def drift(
    before: Sequence[Tensor], after: Sequence[Tensor], overlaps: Collection[Overlap] = ()
) -> Drift:
    """An output whose width changed is compared in the units that the `overlaps` say it kept."""
    if len(before) != len(after):
        counts = f"{len(before)} tensors before the edit and {len(after)} after it"
        raise TableError(f"There is no figure, as the model returns {counts}.")
    olds, changes = [], []
    for pair in zip(before, after, strict=True):
        if not pair[0].is_meta:
            # Moved first and converted second, since MPS has no float64.
            old, new = (t.to_dense().cpu() for t in pair)
            old, new = (t.to(torch.promote_types(t.dtype, torch.float64)) for t in (old, new))
            old, new = (t.flatten() for t in _kept_units(old, new, overlaps))
            is_same = (old == new) | (old.isnan() & new.isnan())
            olds.append(old.abs().nan_to_num(posinf=0))
            changes.append(torch.where(is_same, 0, new - old).abs())
    if not sum(map(len, changes)):
        raise TableError("There is no figure, as the model's outputs hold no values.")
    change = torch.cat(changes)
    relative = change.norm() / torch.cat(olds).norm().clamp_min(1e-30)
    found = Drift(float(change.max()), float(relative))
    is_resized = any(old.shape != new.shape for old, new in zip(before, after, strict=True))
    return found.noting("This compares the units that the edit kept." * is_resized)


def _kept_units(old: Tensor, new: Tensor, overlaps: Collection[Overlap]) -> tuple[Tensor, Tensor]:
    sizes = f"{format_shape(old.shape)} to {format_shape(new.shape)}"
    cause = f"There is no figure, as an output went from {sizes}, and its values do not pair up."
    if old.ndim != new.ndim:
        raise TableError(cause)
    for dim, (was, now) in enumerate(zip(old.shape, new.shape, strict=True)):
        if was != now:
            ways = {way for overlap in overlaps for way in overlap.widths(was, now)}
            if len(ways) != 1:
                raise TableError(cause)
            sources, targets = (torch.from_numpy(np.array(side)) for side in ways.pop())
            old, new = old.index_select(dim, sources), new.index_select(dim, targets)
    return old, new
