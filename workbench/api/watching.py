"""`watch` and `fit`."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from workbench.api.alerts import report_findings
from workbench.api.arguments import require_module, require_scaler
from workbench.api.run import Run, run_of
from workbench.errors import TableError, warn
from workbench.execution.losses import Loss
from workbench.model import interrupts
from workbench.model.encoding import stored_encoding
from workbench.model.lock import model_lock
from workbench.model.progress import bar_stream
from workbench.model.writes import all_or_nothing
from workbench.monitoring.module_group import Watched
from workbench.monitoring.optimizers import Optimizers
from workbench.monitoring.schedule import Every
from workbench.monitoring.watcher import Watcher
from workbench.seeds import seeded
from workbench.session import loops
from workbench.session.runs import hold, start_recording
from workbench.training.data import TargetColumn
from workbench.training.datafiles import is_source
from workbench.training.optimizers import OptimizerLike, Schedule
from workbench.training.preparation import Choice, choice_of, for_training, prepare
from workbench.training.settings import Settings

_RESCALED = (
    "The table's numbers are standardised for the model, so ask it with "
    "wb.Workbench(model).predict(table). To train on them as they are, pass data=(x, y)."
)


@model_lock()
def watch(
    model: Watched,
    optimizer: Optimizers = None,
    *,
    every: Every = "auto",
    scaler: GradScaler | None = None,
    quiet: bool = False,
) -> Run:
    """Record your own training loop, which trains exactly as it did without this.

    It records until `close()`, the end of a `with` block, or the next watch of the same model.
    The result need not be kept: `Run.latest(model)` finds it. Each warning or error that the rules
    find is shown once, under the running cell or in the log.

    Args:
        model: The model that the loop trains, or a list or a dict of several.
        optimizer: The loop's optimiser, or a list of several. A step ends when each has taken its
            `step()` or, without any, at the end of the backward pass.
        every: Record every so many steps. `"auto"` records as many as cost about 2% of the time.
        scaler: The loop's GradScaler, so that gradients are shown without its factor.
        quiet: Whether to keep findings out of the cell's output and the log.

    Returns:
        The run, which fills as the loop goes and displays as a live dashboard.

    Examples:
        >>> model = nn.Linear(4, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> with wb.watch(model, optimizer) as run:
        ...     model(torch.ones(2, 4)).sum().backward()
        ...     optimizer.step()
        >>> run.frame().query("what == 'update'")[["path", "mean"]].round(3)
             path  mean
        6  weight  -0.2
        7    bias  -0.2
    """
    for module in _one_or_several(model) or [model]:
        require_module(module)
    optimizers = [] if optimizer is None else _one_or_several(optimizer)
    for each in optimizers:
        if not isinstance(each, Optimizer):
            raise TableError(f"optimizer must be your loop's torch.optim.Optimizer, not {each!r}.")
    require_scaler(scaler)
    recording = start_recording(Watcher(model, optimizers, every, scaler))
    if not quiet:
        report_findings(recording)
    hold(recording, run := run_of(recording))
    return run


def _one_or_several(given: Any) -> list[Any]:
    if isinstance(given, Mapping):
        return list(given.values())
    return list(given) if isinstance(given, list | tuple) else [given]


def fit(
    model: nn.Module,
    data: Any,
    *,
    loss: Loss | None = None,
    optimizer: OptimizerLike = "adamw",
    lr: float | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    validation: Any = None,
    target_column: TargetColumn = None,
    roles: Mapping[str, str] | None = None,
    scheduler: Schedule | None = None,
    clip: float | None = None,
    precision: str | torch.dtype | None = None,
    seed: int | None = None,
    progress: bool = True,
    every: Every = "auto",
) -> Run:
    """Train a model in place, on its own device, and record the run.

    An interrupt ends the training and returns the run so far. Any other error is raised with the
    run as its attribute `run`.

    Args:
        model: The model to train.
        data: A pair of inputs and targets, a Dataset or a DataLoader. A DataFrame, or the path of a
            table or a folder of images, is encoded, and the first and last layers are fitted to it.
        loss: The name of a loss, or a function of the output and the target. By default, the
            model's own loss or one that suits the targets.
        optimizer: The name of an optimiser, or your own.
        lr: The learning rate. It is 1e-3 unless the optimiser brings its own.
        epochs: How many times to go through the data. By default once, but a table or a folder of
            images trains until its held-out loss stops falling, and keeps the best weights.
        batch_size: The samples in a batch, unless the data comes in batches. By default 64, or up
            to 256 for a large table without `epochs`.
        validation: The fraction of the data to hold out, or other data.
        target_column: The column of a table to predict, or the entries of a dict.
        roles: By column of a table, how to read it, such as `{"zip": "category"}`.
        scheduler: The name of a schedule that spans the run, or your own scheduler.
        clip: The greatest norm of the gradient.
        precision: `"bf16"` or `"fp16"` for mixed precision.
        seed: Makes the run repeatable, and leaves the global random state as it was.
        progress: Whether to show a progress bar.
        every: Record the rows' statistics every so many steps, as for `watch`.

    Returns:
        The run, with its metrics and charts.

    Examples:
        >>> x = torch.randn(256, 4)
        >>> run = wb.fit(nn.Linear(4, 2), (x, (x[:, 0] > 0).long()), validation=0.2, progress=False)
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
        roles=roles,
        scheduler=scheduler,
        clip=clip,
        precision=precision,
        seed=seed,
        progress=progress,
        every=every,
    )
    if not (is_source(data) or roles):
        return train_to_end(lambda: loops.begin(model, data, settings))
    choice, settings = for_training(choice_of(data, target_column, roles, loss), settings)
    return train_to_end(lambda: _begin_encoded(model, choice, settings))


@model_lock()
def _begin_encoded(model: nn.Module, choice: Choice, settings: Settings) -> loops.Loop:
    """Fit the model to its data, and set its loop up. A refusal leaves the model as it was."""
    loops.require_idle(model)
    is_new = stored_encoding(model) is None
    with interrupts.allowed():
        prepared = prepare(model, choice)
    data, notes = prepared.data, list(prepared.data.notes)
    with all_or_nothing():
        with ExitStack() if settings.seed is None else seeded(settings.seed):
            report = prepared.fit_in_place(model, warns=True)
        if is_new and not report and data.encoding and data.encoding.rescales:
            # Nothing else would show the user's own code that raw numbers no longer suit the model.
            warn(_RESCALED)
        loop = loops.begin(model, data, settings)
    for note in ([repr(report)] if report else []) + notes:
        loop.training.watcher.timeline.mark(note)
        if settings.progress:
            print(note, file=bar_stream())
    return loop


def train_to_end(begin: Callable[[], loops.Loop]) -> Run:
    """Run a loop in this thread. An error gets the run so far as an attribute."""
    with ExitStack() as stack:
        with interrupts.deferred():  # A loop that never ended would block all later ones.
            stack.callback((loop := begin()).end)
        run = run_of(loop.recording)
        try:
            loop.run()
        except Exception as error:
            error.run = run  # type: ignore[attr-defined]
            is_whole = not getattr(error, "left_by_update", "")
            whole = f"The model is as {run.steps} steps left it. " if is_whole else ""
            error.add_note(f"{whole}`error.run` has the run so far.")
            raise
    return run
