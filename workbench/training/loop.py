"""The training loop. It advances one batch at a time, so a caller can pause or edit in between."""

import math
import sys
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import LBFGS

from workbench.analysis.profiling.advice import batch_advice
from workbench.analysis.profiling.step import Workload
from workbench.editing.learning_rate import lr_of, set_lr
from workbench.errors import TableError, first_line, warn
from workbench.execution.isolation import devices_of
from workbench.memory import is_out_of_memory
from workbench.model import interrupts
from workbench.model.devices import model_placement
from workbench.model.encoding import store_encoding
from workbench.model.lock import model_lock
from workbench.model.progress import bar_stream
from workbench.monitoring.timeline import means_text
from workbench.monitoring.watcher import Watcher
from workbench.out_of_memory import BatchAdvice, causes_of, release
from workbench.seeds import seeded
from workbench.training.data import Batch, split
from workbench.training.early_stopping import MAX_EPOCHS, EarlyStopping
from workbench.training.encoded import EncodedData
from workbench.training.evaluation import held_out_score
from workbench.training.loss_modules import LossModule, loss_mode
from workbench.training.objective import Objective, Score
from workbench.training.optimizers import Scheduler, make_optimizer, require_free_rate
from workbench.training.recovery import recovering, save_running_statistics
from workbench.training.settings import Settings
from workbench.training.step import TrainingStep, default_device_of
from workbench.training.update_backup import UpdateBackups

# After this many non-finite losses in a row, the weights are at fault and not the batches.
_MAX_SKIPPED = 10
_IN_UPDATE = (
    "The optimiser's update takes as much with any batch. Freeze some rows, or use an optimiser "
    "with less state, such as adafactor or sgd."
)


class Diverged(Exception):
    """Too many batches in a row gave a loss or a gradient that is not finite."""


class Training:
    """One call of `fit`: its batches, optimiser, scheduler, validation and metrics."""

    def __init__(self, model: nn.Module, data: object, settings: Settings) -> None:
        self.model, self.data, self.settings = model, data, settings
        if self._device.type == "meta":
            raise TableError("The model is on the meta device, so it has no values to train.")
        self._batches, self._held_out = split(
            data, settings.validation, settings.target_column, settings.samples_in_a_batch
        )
        encoding = data.encoding if isinstance(data, EncodedData) else None
        self.stops_early = settings.epochs is None and encoding is not None
        self._stopping = EarlyStopping(self._batches.length or 1)
        self.epoch, self.epochs = 0, settings.epochs or (MAX_EPOCHS if self.stops_early else 1)
        self.total = self._batches.length and self._batches.length * self.epochs
        with default_device_of(model):
            self.optimizer = make_optimizer(settings.optimizer, model, settings.lr, settings.loss)
        self._loss = LossModule(settings.loss, self.optimizer)
        is_half = settings.autocast is torch.float16
        if is_half and isinstance(self.optimizer, LBFGS):
            raise TableError("L-BFGS cannot scale its gradients for fp16. Use bf16.")
        self._scaler = torch.amp.GradScaler(self._device.type, enabled=is_half)
        self.watcher = Watcher(
            model, self.optimizer, settings.every, self._scaler, is_audited=False
        )
        with ExitStack() as cleanup:
            cleanup.callback(self.watcher.close)
            if settings.lr is not None:
                require_free_rate(settings.scheduler, settings.lr)
                set_lr(self.optimizer, settings.lr)
            self._scheduler = Scheduler(settings.scheduler, self.optimizer, self.total)
            self._loss.move_to(self._device)
            self._loss.join_optimizer(model)
            cleanup.pop_all()
        if encoding:
            store_encoding(model, encoding.to_json())
        self.record_at_least(1)
        self._objective = Objective(settings.loss, self._batches.targets)
        self._work, self.backups = self._tasks(), UpdateBackups()
        self.can_continue, self.is_complete, self.cause_of_end = True, False, ""
        self.held_out_label = "held out"
        self._skipped_in_a_row = 0
        # The parts that the user had in eval mode when the whole was last in train mode.
        self._in_eval: list[nn.Module] = []
        # Since the epoch began, by metric: a weighted sum, and its weight.
        self._sums: dict[str, tuple[float, float]] = {}
        # The last whole epoch's means, in the form of `Timeline.means`.
        self._last_epoch: dict[str, dict[str, float]] = {}

    @property
    def steps(self) -> int:
        return self.watcher.timeline.steps

    @property
    def _device(self) -> torch.device:
        return model_placement(self.model).device or torch.device("cpu")

    @property
    def _step(self) -> TrainingStep:
        """It is not stored, because it refers back here, and a cycle would keep the model alive."""
        parts = self.model, self._loss.module, self.optimizer
        guard = partial(
            self.backups.guarding, self.model, self.optimizer, self._scaler, lambda: self.steps
        )
        return TrainingStep(*parts, self._score, _backward, self.settings.clip, self._scaler, guard)

    def record_at_least(self, count: int) -> None:
        """Record so many evenly spaced steps, including the last, if the run's length is known."""
        if total := self.total:
            self.watcher.schedule.wanted = range(total - 1, 0, -max(total // count, 1))

    def record_next(self) -> None:
        with model_lock():
            self.watcher.hurry()

    def advance(self) -> bool:
        """Process one batch, or return False at the end. It survives an error in the model."""
        self.can_continue = False  # An error in the data ends its iterator.
        work = next(self._work, None)
        self.can_continue, self.is_complete = True, work is None
        if work is not None:
            with model_lock(), torch.inference_mode(False):
                work()
        return work is not None

    def finish(self, is_stopped: Callable[[], bool] = bool) -> None:
        """Run the rest of the training in this thread."""
        with ExitStack() as stack:
            stack.callback(self.close)
            if self.settings.seed is not None:
                stack.enter_context(seeded(self.settings.seed, devices_of(self.model.modules())))
            if self.settings.progress:
                stack.enter_context(self._progress_bar())
            try:
                while not is_stopped() and self.advance():
                    pass
            except (KeyboardInterrupt, Diverged) as error:
                warn(self.note_end(error))
            except Exception as error:
                self.note_end(error)
                raise

    def note_end(self, error: BaseException) -> str:
        self.cause_of_end = describe(error)
        text = f"Training stopped at step {self.steps}. {self.cause_of_end}"
        self.watcher.timeline.notes.append(text)
        return text

    def close(self) -> None:
        self._work.close()
        with model_lock():
            self._step.zero_grad()
            self.backups.forget()
            self._loss.leave_optimizer()
            self._scheduler.close()
            self.watcher.timeline.means = self._last_epoch or self.watcher.timeline.means
            self.watcher.close()
            self.watcher.transfers.collect(wait=True)
            self.watcher.timeline.notify()

    def follow(self, model: nn.Module) -> None:
        """Continue with the model as an edit has left it."""
        self._objective.forget()
        self._stopping.forget()
        self.backups.forget()
        self._loss.move_to(self._device)
        if model is not self.model:
            self.watcher.follow(model, self.optimizer)
            self.model = model

    def set_rate(self, lr: float) -> None:
        set_lr(self.optimizer, lr)
        self.watcher.mark(f"Set the learning rate to {lr:g}.")

    def _tasks(self) -> Generator[Callable[[], None], None, None]:
        for epoch in range(self.epoch, self.epochs):
            if self._has_stalled:
                return
            self.epoch = epoch
            before = self.steps
            for batch in self._batches_of_epoch():
                yield partial(self._on_batch, self._train, batch)
            if self._batches.length is None and self.steps == before:
                raise TableError(f"The data gave no batch in epoch {self.epoch + 1}.")
            for batch in self._held_out or ():
                yield partial(self._on_batch, self._validate, batch)
            yield self._end_epoch

    @property
    def _has_stalled(self) -> bool:
        return self.stops_early and self._stopping.has_stalled

    def _batches_of_epoch(self) -> Iterable[Batch]:
        return self._batches

    def _on_batch(self, work: Callable[[Batch], None], batch: Batch) -> None:
        """Running out of memory stays torch's own error, which loops that retry look for."""
        outer = sys.exception()
        try:
            work(batch)
        except Exception as error:
            if is_out_of_memory(error):
                release(causes_of(error, outer))
                # The weights are there already. An optimiser's moments may be yet to come.
                step, copies = Workload(*batch, self.settings.loss), 2 * (not self.optimizer.state)
                advice, largest = _IN_UPDATE, None
                if not hasattr(error, "left_by_update"):
                    found = batch_advice(self.model, lambda: step, weights=copies)
                    advice, largest = str(found), found.largest
                vars(error).update(advice=advice, largest_batch=largest)
                error.add_note(advice)
            raise

    def _train(self, batch: Batch) -> None:
        before, is_finite = self.steps, False
        modules = list(self.model.modules())
        if self.model.training:
            self._in_eval = [module for module in modules if not module.training]
        restore = save_running_statistics([*modules, *self._loss.module.modules()])
        # An interrupt may come in the user's code, but not while we clean up after it.
        with interrupts.deferred():
            try:
                with (
                    recovering(self.optimizer, self._scaler),
                    loss_mode(self.settings.loss, self.model, training=True),
                    _mode(self.model, self._in_eval, training=True),
                    torch.enable_grad(),
                ):
                    is_finite = self._update(batch)
            except BaseException:
                self.watcher.abandon_step()
                is_finite = self.steps > before  # The error came after the update.
                raise
            finally:
                self._step.zero_grad()
                if not is_finite:
                    restore()
        self._skipped_in_a_row = 0 if is_finite else self._skipped_in_a_row + 1
        if self._skipped_in_a_row == _MAX_SKIPPED:
            self._skipped_in_a_row = 0
            raise Diverged(
                f"The loss or a gradient was NaN or infinite {_MAX_SKIPPED} times running, and "
                "those batches were not applied. Lower the learning rate, or find the first row "
                "that is not finite."
            )

    def _update(self, batch: Batch) -> bool:
        if not self._step(batch, self._log_batch):
            self.watcher.end_step_without_update()
            return False
        with warnings.catch_warnings(action="ignore") if self._scaler.is_enabled() else ExitStack():
            self._scheduler.after_step()  # It warns if the scaler skipped the first step.
        return True

    def _score(self, batch: Batch) -> Score:
        with ExitStack() as stack:
            if dtype := self.settings.autocast:
                # A model that lies partly on the CPU passes half precision from part to part.
                for kind in {device.type for device in devices_of(self.model.modules())} - {"meta"}:
                    stack.enter_context(torch.autocast(kind, dtype))
            return self._forward(batch)

    def _forward(self, batch: Batch) -> Score:
        return self._objective.score(self.model, batch)

    def _validate(self, batch: Batch) -> None:
        with (
            loss_mode(self.settings.loss, self.model, training=False),
            _mode(self.model, (), training=False),
            torch.set_grad_enabled(not self._objective.is_settled),
        ):
            self._accumulate(held_out_score(self.model, partial(self._score, batch)), "val_")

    def _accumulate(self, score: Score, prefix: str) -> dict[str, float]:
        means = {prefix + name: mean for name, mean in score.means().items()}
        for name, (value, weight) in means.items() if score.weight else ():
            total, count = self._sums.get(name, (0.0, 0))
            self._sums[name] = total + value * weight, count + weight
        return {name: value for name, (value, _) in means.items()}

    def _log_batch(self, score: Score) -> None:
        lr = lr_of(self.optimizer)
        self._log(self.steps, self._accumulate(score, "") | {"lr": lr})
        so_far = {"this epoch so far": self._means}
        self.watcher.timeline.means = so_far | dict(list(self._last_epoch.items())[1:])

    @property
    def _means(self) -> dict[str, float]:
        return {name: total / weight for name, (total, weight) in self._sums.items()}

    def _end_epoch(self) -> None:
        means, sums, self._sums = self._means, self._sums, {}
        held_out = {name: value for name, value in means.items() if name.startswith("val_")}
        self._log(max(self.steps - 1, 0), held_out)
        self.watcher.timeline.means = self._last_epoch = {
            f"mean of epoch {self.epoch + 1}": {n: means[n] for n in means if n not in held_out},
            self.held_out_label: {
                name.removeprefix("val_"): value for name, value in held_out.items()
            },
        }
        total, count = sums.get("val_loss") or sums.get("loss") or (math.nan, 1)
        self._scheduler.after_epoch(loss := total / count)
        if self.stops_early:
            self._stopping.after_epoch(self.epoch + 1, loss, count, self.model, self._last_epoch)
            if self._has_stalled or self.epoch + 1 == self.epochs:
                self._keep_best()

    def _keep_best(self) -> None:
        if self._stopping.restore_best(self.model):
            self.watcher.timeline.means = self._last_epoch = self._stopping.best_means
            self.watcher.timeline.mark(f"Kept the weights of epoch {self._stopping.best_epoch}.")

    def _log(self, step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self.watcher.transfers.log(step, name, value)

    @contextmanager
    def _progress_bar(self) -> Iterator[None]:
        from tqdm import tqdm

        with tqdm(total=self.total, initial=self.steps, unit="step", file=bar_stream()) as bar:

            def show() -> None:
                bar.set_description_str(f"Epoch {self.epoch + 1}/{self.epochs}", refresh=False)
                bar.set_postfix_str(means_text(self.watcher.timeline.means), refresh=False)
                bar.update(self.steps - bar.n)

            self.watcher.timeline.listeners.append(show)
            try:
                yield
            finally:
                self.watcher.timeline.listeners.remove(show)
                show()


def _backward(loss: Tensor) -> None:
    if not loss.requires_grad:
        raise TableError("The loss depends on no trainable parameter.")
    loss.backward()


def describe(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "It was interrupted."
    if isinstance(error, TableError | Diverged):
        return str(error)
    parts = [getattr(error, "left_by_update", ""), f"{type(error).__name__}: {first_line(error)}"]
    if is_out_of_memory(error):
        parts.insert(0, f"It ran out of memory. {getattr(error, 'advice', BatchAdvice())}")
    return " ".join(filter(None, parts))


@contextmanager
def _mode(model: nn.Module, in_eval: Iterable[nn.Module], *, training: bool) -> Iterator[None]:
    """Switch the model's mode. One in train mode keeps the parts that the user put in eval."""
    if training and model.training:
        yield
        return
    before = [(module, module.training) for module in model.modules()]
    model.train(training)
    for module in in_eval:
        module.training = False
    try:
        yield
    finally:
        model.train(before[0][1])  # Some modules do more in `train` than set the flag.
        for module, mode in before:
            if module.training != mode:
                module.training = mode
