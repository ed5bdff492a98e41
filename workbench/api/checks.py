"""`diagnose`, `gradcheck`, `compare` and `parity`."""

from contextlib import nullcontext
from typing import Any

import pandas as pd
import torch
from torch import nn

from workbench.api.arguments import require_module
from workbench.diagnostics.compare import parity as comparison
from workbench.diagnostics.compare import report
from workbench.diagnostics.finding import as_frame
from workbench.diagnostics.rowwise import gradcheck as gradients
from workbench.diagnostics.trial import STEPS, Trial
from workbench.execution.losses import Loss
from workbench.execution.operations import OperationNames
from workbench.execution.text import Tokenizer, encode_text
from workbench.model import progress
from workbench.model.devices import Device
from workbench.model.lock import model_lock
from workbench.model.read import unwrap
from workbench.out_of_memory import recovering_memory
from workbench.session import diagnosis
from workbench.training.data import TargetColumn
from workbench.training.optimizers import OptimizerLike
from workbench.training.settings import Settings


@progress.call("wb.diagnose")
@model_lock()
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

    The model and the optimiser do not change.

    Args:
        model: The model to check.
        data: A pair of inputs and targets, a DataFrame, a Dataset or a DataLoader.
        loss: The name of a loss, or a function of the output and the target.
        optimizer: The name of an optimiser, or your own.
        lr: The learning rate. It is 1e-3 unless the optimiser brings its own.
        batch_size: The samples in a batch, unless the data comes in batches.
        target_column: If `data` is a DataFrame, the column or columns to predict.
        clip: The greatest norm of the gradient.
        steps: How many steps to train the copy for.
        seed: The seed for the batches' order and the model's own randomness.

    Returns:
        A row for each finding: path, rule, severity, message and fix. A Workbench can `apply` a
            fix.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 3), nn.Softmax(dim=1))
        >>> found = wb.diagnose(model, (torch.randn(90, 4), torch.arange(90) % 3), loss="ce")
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
    with (trial := Trial.of(model, data, settings, steps)).advising_on_batch():
        return as_frame(diagnosis.diagnose(trial))


@progress.call("wb.gradcheck")
@model_lock()
@recovering_memory()
def gradcheck(model: nn.Module, example: Any) -> pd.DataFrame:
    """Compare each row's backward pass with finite differences in float64.

    Args:
        model: Any module. It does not change.
        example: One batch of input. Each row is checked on the inputs that reach it.

    Returns:
        By path: the status ("pass", "fail" or "skip"), the relative error, and the reason for a
            failure or a skip.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 3), nn.ReLU())
        >>> wb.gradcheck(model, torch.randn(2, 4))["status"].tolist()
        ['pass', 'pass', 'pass']
    """
    require_module(model)
    return gradients.gradcheck(unwrap(model), example)


@progress.call("wb.compare")
@model_lock()
@recovering_memory()
def compare(
    a: nn.Module,
    b: nn.Module,
    example: Any,
    *,
    operations: bool = False,
    backward: bool = False,
    tolerance: float | None = None,
    tokenizer: Tokenizer | None = None,
) -> pd.DataFrame:
    """Find where two models part. Each runs in its own mode and dtype, and on its own device.

    Rows are matched by path, and by order, shape and values where the names differ.

    Args:
        a: The model whose rows are listed. Neither model changes.
        b: The model to compare it with.
        example: One batch of input for both.
        operations: Whether to compare what each `forward` computes itself too.
        backward: Whether a row also differs if the gradients that it computes do. The column
            `reason` then says which, or why the row could not be checked.
        tolerance: The relative error up to which two outputs are the same. By default it suits
            the coarsest dtype of the two models.
        tokenizer: With one, the example may be a string or a list of strings.

    Returns:
        A row for each of `a`'s that runs, in the order in which they return. `other` is its path in
            `b`, and `error` the norm of the outputs' difference over the norm of `a`'s. `status` is
            "same", "differs" (a cause: it is off even on `a`'s inputs), "follows" (it is off only
            because of other rows) or "unmatched".

    Examples:
        >>> a = nn.Sequential(nn.ReLU(), nn.Tanh(), nn.Sigmoid())
        >>> b = nn.Sequential(nn.ReLU(), nn.Softsign(), nn.Sigmoid())
        >>> wb.compare(a, b, torch.ones(2, 4))["status"].to_dict()
        {'0': 'same', '1': 'differs', '2': 'follows', '': 'follows'}
    """

    def side(name: str, model: nn.Module) -> report.Side:
        require_module(model)
        encoded, _ = encode_text(model, example, None, tokenizer)
        names = OperationNames() if operations else None
        return report.Side(name, lambda: nullcontext(unwrap(model)), encoded, names)

    found = report.compare(side("model a", a), side("model b", b), tolerance)
    if not backward:
        return found
    encoded, _ = encode_text(a, example, None, tokenizer)
    return report.with_gradients(found, unwrap(a), unwrap(b), encoded, tolerance)


@progress.call("wb.parity")
@model_lock()
@recovering_memory()
def parity(
    model: nn.Module,
    example: Any,
    *,
    device: Device | None = None,
    dtype: torch.dtype | None = None,
) -> pd.DataFrame:
    """Compare each row on a device and in a dtype with the CPU in float64, in both directions.

    This is what `compare` does with `backward=True`, for a model and itself.

    Args:
        model: Any module. It does not change.
        example: One batch of input. Each row is checked on the inputs that reach it.
        device: By default, the model's own. Given neither this nor `dtype`, a model on the CPU is
            tried on the best device.
        dtype: By default, the model's own.

    Returns:
        The columns of `gradcheck`, indexed by path.

    Examples:
        >>> wb.parity(nn.Softplus(), torch.full((2,), 1e5), dtype=torch.float16).at["", "status"]
        'fail'
    """
    require_module(model)
    return comparison.parity(unwrap(model), example, device, dtype)
