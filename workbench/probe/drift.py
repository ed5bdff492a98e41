"""How far an edit moved a model's outputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workbench.engine.calls import CallTracker, module_paths
from workbench.engine.devices import call_arguments
from workbench.engine.mismatch import run_or_refuse
from workbench.engine.nested import differentiable, is_real_or_complex, map_tensors, tensors_in
from workbench.engine.sandbox import sandbox
from workbench.rows.errors import TableError


class Drift(NamedTuple):
    """The largest change of any output, and the norm of all changes over that of the outputs."""

    largest: float
    relative: float

    def __str__(self) -> str:
        if self.largest == 0:
            return "The outputs did not move."
        share = f"{100 * self.relative:.3g}%"
        return f"The outputs moved by at most {self.largest:.3g}, or {share} in norm."


def outputs(model: nn.Module, example: Any, *, gradients: bool) -> list[Tensor]:
    """In eval mode, so that dropout and batch statistics add no noise of their own."""
    rows = module_paths(model)
    with sandbox([module for _, module in rows], "copy"), torch.set_grad_enabled(gradients):
        for _, module in rows:
            module.training = False
        args, kwargs = call_arguments(example, model)
        if gradients:
            args, kwargs = map_tensors(differentiable, (args, kwargs))
        output = run_or_refuse(CallTracker(rows), args, kwargs)
        return [tensor.detach() for tensor in tensors_in(output)]


def drift(before: Sequence[Tensor], after: Sequence[Tensor]) -> Drift:
    """An output whose size changed is compared where the two overlap."""
    olds, changes = [], []
    for old, new in zip(before, after, strict=False):
        if old.ndim == new.ndim and not old.is_meta:
            overlap = tuple(slice(min(sizes)) for sizes in zip(old.shape, new.shape, strict=True))
            old, new = (t[overlap].cpu().flatten() for t in (old, new))
            old, new = (t if is_real_or_complex(t) else t.double() for t in (old, new))
            olds.append(old.abs().double().nan_to_num(posinf=0))
            changes.append(torch.where(old == new, 0, new - old).abs().double())
    if not sum(map(len, changes)):
        raise TableError("The outputs from before and after the edit have no values in common.")
    change = torch.cat(changes)
    return Drift(
        float(change.max()), float(change.norm() / torch.cat(olds).norm().clamp_min(1e-30))
    )
