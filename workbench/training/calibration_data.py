"""Draws the bounded sample of a bench's data that narrowing and pruning calibrate on."""

from collections.abc import Sized
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler

from workbench.editing.pruning.outputs import CalibrationBatch
from workbench.errors import TableError
from workbench.execution.classes import plain
from workbench.execution.feeding import match_batch
from workbench.execution.losses import Loss, is_tokens
from workbench.execution.tokens import real_positions
from workbench.memory import size_of
from workbench.model import interrupts
from workbench.model.nested import tensors_in
from workbench.seeds import seeded
from workbench.training.data import Batches, TargetColumn, split, with_own_iterator
from workbench.training.objective import count_samples
from workbench.training.validation import ValidationData

# The sample ends at the first of these limits.
_MAX_SAMPLES, _MAX_TOKENS, _MAX_BYTES = 4096, 2**15, 2**28
# Little data is cut into so many batches, so that one can be held out.
_MIN_BATCHES, _MIN_BATCH_SIZE = 8, 8
_MAX_LOADER_BATCH_SIZE = 256


def draw_batches(
    data: Any,
    target_column: TargetColumn,
    loss: Loss | None,
    held_out: float,
    model: nn.Module,
    most: int,
) -> list[CalibrationBatch]:
    """The same random batches each time, of at most `most` samples unless a loader decides that.

    `held_out` is the share of the data that is kept for validation, and so is not drawn from.
    """
    found: list[CalibrationBatch] = []
    samples = tokens = memory = 0
    with ExitStack() as stack:
        stack.enter_context(seeded(0))
        stack.enter_context(interrupts.allowed())
        if generator := getattr(data, "generator", None):
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(0)
        for batch in _shuffled(data, target_column, held_out, most):
            example, target = match_batch(model, *batch, loss)
            size, real = count_samples(batch, {}), real_positions(model, example, target, loss)
            found.append(CalibrationBatch(example, plain(target), size, real))
            ids = next(filter(is_tokens, tensors_in(example)), None)
            tokens += int(real.sum()) if real is not None else 0 if ids is None else ids.numel()
            samples, memory = samples + max(size, 1), memory + size_of(tensors_in(batch))
            if samples >= _MAX_SAMPLES or tokens >= _MAX_TOKENS or memory >= _MAX_BYTES:
                break
    if not found:
        raise TableError("The data is empty.")
    return found


def _shuffled(data: Any, target_column: TargetColumn, held_out: float, most: int) -> Batches:
    """Data is often sorted by class, so even a loader that keeps its order is shuffled."""
    size = min(most, ValidationData(data, data, target_column, "").usual_batch_size())
    if _is_plain_loader(data):
        size = data.batch_size if data.batch_size <= _MAX_LOADER_BATCH_SIZE else size
        drops = data.drop_last and size == data.batch_size
        data = DataLoader(data.dataset, size, True, collate_fn=data.collate_fn, drop_last=drops)
    batches = split(with_own_iterator(data), held_out, target_column, size)[0]
    if batches.length and batches.length < _MIN_BATCHES:
        size = min(size, max(batches.length * size // _MIN_BATCHES, _MIN_BATCH_SIZE))
        batches = split(with_own_iterator(data), held_out, target_column, size)[0]
    return batches


def _is_plain_loader(data: Any) -> bool:
    """Whether it only batches a dataset's samples, in order or shuffled."""
    return (
        isinstance(data, DataLoader)
        and type(data).__iter__ is DataLoader.__iter__
        and type(data.sampler) in (SequentialSampler, RandomSampler)
        and isinstance(data.dataset, Sized)
        and bool(data.batch_size)
    )
