"""`diagnose`, `gradcheck` and `parity`."""

from typing import Any

import pandas as pd
import torch
from torch import nn

from workbench.api.arguments import require_module
from workbench.diagnostics.finding import as_frame
from workbench.diagnostics.rowwise import gradcheck as gradients
from workbench.diagnostics.rowwise import parity as comparison
from workbench.diagnostics.trial import STEPS, Trial
from workbench.execution.losses import Loss
from workbench.model.devices import Device
from workbench.model.read import unwrap
from workbench.session import diagnosis
from workbench.training.data import TargetColumn
from workbench.training.optimizers import OptimizerLike
from workbench.training.settings import Settings


def diagnose(
    model: nn.Module,
    data: Any,
    *,
    loss: Loss | None = None,
    optimizer: OptimizerLike = "adamw",
    lr: float | None = None,
    batch_size: int = 64,
    target_column: TargetColumn = None,
    clip: float | None = None,
    steps: int = STEPS,
    seed: int = 0,
) -> pd.DataFrame:
    """Train a copy of the model for a few steps, and say what is wrong with the set-up.

    The columns are path, rule, severity, message and fix, which a Workbench can `apply`. The
    settings are those of `fit`. The model and the optimiser do not change.

    >>> model = nn.Sequential(nn.Linear(4, 3), nn.Softmax(dim=1))
    >>> found = diagnose(model, (torch.randn(90, 4), torch.arange(90) % 3), loss="ce")
    >>> found[["path", "rule", "severity", "fix"]]
      path           rule severity         fix
    0    1  softmax_twice    error  Remove "1"
    """
    require_module(model)
    settings = Settings(
        loss=loss,
        optimizer=optimizer,
        lr=lr,
        batch_size=batch_size,
        target_column=target_column,
        clip=clip,
        seed=seed,
    )
    return as_frame(diagnosis.diagnose(Trial.of(model, data, settings, steps)))


def gradcheck(model: nn.Module, example: Any) -> pd.DataFrame:
    """Each row's backward against finite differences in float64, on the inputs that reach it.

    By path: status ("pass", "fail" or "skip"), the relative error, and the reason for the last two.

    >>> gradcheck(nn.Sequential(nn.Linear(4, 3), nn.ReLU()), torch.randn(2, 4))["status"].tolist()
    ['pass', 'pass', 'pass']
    """
    require_module(model)
    return gradients.gradcheck(unwrap(model), example)


def parity(
    model: nn.Module,
    example: Any,
    *,
    device: Device | None = None,
    dtype: torch.dtype | None = None,
) -> pd.DataFrame:
    """Each row, forwards and backwards, on a device and in a dtype, against the CPU in float64.

    Both are the model's own by default but, given neither, a model on the CPU is tried on the best
    device. The columns are those of `gradcheck`.

    >>> parity(nn.Softplus(), torch.full((2,), 1e5), dtype=torch.float16).at["", "reason"]
    'It overflows: float16 ends at 65504, and its input reaches 1e+05.'
    """
    require_module(model)
    return comparison.parity(unwrap(model), example, device, dtype)
