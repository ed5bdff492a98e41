"""`watch` and `fit`, and how a Workbench hears of the runs of its model."""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from workbench.api import run_registry
from workbench.api.run import Run
from workbench.errors import TableError
from workbench.execution.losses import Loss
from workbench.model.read import unwrap
from workbench.monitoring.schedule import Every
from workbench.monitoring.watcher import Watcher
from workbench.training.data import TargetColumn
from workbench.training.loop import Training
from workbench.training.optimizers import OptimizerLike, Schedule
from workbench.training.settings import Settings

_runs: WeakSet[Run] = WeakSet()
_followers: "WeakSet[Follower]" = WeakSet()


def watch(
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    every: Every = "auto",
    scaler: GradScaler | None = None,
) -> Run:
    """Record a training loop, from now until `close()` or the end of `with`. It trains the same.

    A step ends at `optimizer.step()` or, without an optimiser, at the end of backward. Every
    `every`th step is recorded, and "auto" records as many as cost about 2% of the time. Gradients
    are shown without a GradScaler's factor. It records without a variable too, until the model is
    watched again: `Run.latest(model)` returns the run.

    >>> model = nn.Linear(4, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> with watch(model, optimizer) as run:
    ...     model(torch.ones(2, 4)).sum().backward()
    ...     optimizer.step()
    >>> run.frame().query("what == 'update'")[["path", "mean"]].round(3)
         path  mean
    6  weight  -0.2
    7    bias  -0.2
    """
    require_module(model)
    if not isinstance(optimizer, Optimizer | None):
        raise TableError(f"optimizer must be your loop's torch.optim.Optimizer, not {optimizer!r}.")
    if not isinstance(scaler, GradScaler | None):
        raise TableError(f"scaler must be your loop's torch.amp.GradScaler, not {scaler!r}.")
    watcher = Watcher(model, optimizer, every, scaler)
    run = announce(watcher)
    run_registry.hold(run, watcher)
    return run


def fit(
    model: nn.Module,
    data: Any,
    *,
    loss: Loss | None = None,
    optimizer: OptimizerLike = "adamw",
    lr: float | None = None,
    epochs: int = 1,
    batch_size: int = 64,
    validation: Any = None,
    target_column: TargetColumn = None,
    scheduler: Schedule | None = None,
    clip: float | None = None,
    precision: str | torch.dtype | None = None,
    seed: int | None = None,
    progress: bool = True,
    every: Every = "auto",
) -> Run:
    """Train a model in place, where it is, and watch it.

    `lr` is 1e-3 unless the optimiser brings its own. `validation` is a share of the data to hold
    out, or other data. `clip` limits the gradient's norm, and `precision` is "bf16" or "fp16".
    An interrupt ends it and returns the run so far. An error is raised with the run as its `run`.

    >>> x = torch.randn(256, 4)
    >>> run = fit(nn.Linear(4, 2), (x, (x[:, 0] > 0).long()), validation=0.25, progress=False)
    >>> list(run.metrics)
    ['step', 'loss', 'accuracy', 'lr', 'val_loss', 'val_accuracy']
    """
    require_module(model)
    settings = Settings(
        loss=loss,
        optimizer=optimizer,
        lr=lr,
        epochs=epochs,
        batch_size=batch_size,
        validation=validation,
        target_column=target_column,
        scheduler=scheduler,
        clip=clip,
        precision=precision,
        seed=seed,
        progress=progress,
        every=every,
    )
    training = Training(model, data, settings)
    return finish(training, announce(training.watcher))


def finish(training: Training, run: Run) -> Run:
    try:
        training.finish()
    except Exception as error:
        error.run = run  # type: ignore[attr-defined]
        error.add_note(f"The model is as {run.steps} steps left it. `error.run` has their history.")
        raise
    return run


def announce(watcher: Watcher) -> Run:
    run = Run(watcher)
    _runs.add(run)
    for follower in list(_followers):
        follower.offer(run)
    return run


class Follower:
    """The latest run of a Workbench's model and the one before it, whoever started them."""

    def __init__(self, model: Callable[[], nn.Module]) -> None:
        self.latest: Run | None = None
        self.previous: Run | None = None
        # The first step of the latest run that came after the last edit.
        self.edited_at = 0
        self.listeners: list[Callable[[], None]] = []
        self._model = model
        _followers.add(self)
        live = [run for run in _runs if run._history.is_live]
        for run in dict.fromkeys([*run_registry.runs(model()), *live]):
            self.offer(run)

    @property
    def optimizer(self) -> Optimizer | None:
        """That of the loop that is being watched."""
        return self.latest._watcher.optimizer if self.latest and self.latest._watcher else None

    def offer(self, run: Run) -> None:
        if run._watcher and run._watcher.model() is unwrap(self._model()):
            if self.latest and self.latest.steps:
                self.previous = self.latest
            self.latest, self.edited_at, run._is_shown = run, 0, True
            for listener in self.listeners:
                listener()

    def note_edit(self, summary: str) -> None:
        if self.latest and (watcher := self.latest._watcher):
            self.edited_at = self.latest.steps
            if watcher.timeline.is_live:
                watcher.mark(summary)


def require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        hint = "wb.build makes one from a table, and a Workbench has it as `model`."
        raise TableError(f"Expected a torch.nn.Module, not a {type(model).__name__}. {hint}")
