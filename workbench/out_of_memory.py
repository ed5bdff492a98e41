"""Frees what some work took before it ran out of memory, and reports that as one kind of error."""

import gc
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from textwrap import shorten
from types import FrameType
from typing import NamedTuple

import torch

from workbench.errors import first_line
from workbench.memory import OutOfMemory, is_out_of_memory

_FRAMES_SHOWN = 6


class BatchAdvice(NamedTuple):
    """The size of the batch that failed, and the largest that is expected to fit, if known."""

    size: int = 0
    largest: int | None = None

    def __str__(self) -> str:
        if self.largest is None:
            return "Try a smaller batch."
        if not self.largest:
            return "Not even a batch of one would fit."
        return f"A batch of {self.largest:,} should fit, and this one has {self.size:,}."


def causes_of(error: BaseException, outer: BaseException | None) -> list[BaseException]:
    """The error and those that led to it, without `outer`, which the caller was handling before."""
    found: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause is not outer and cause not in found:
        found.append(cause)
        cause = cause.__cause__ or cause.__context__
    return found


def release(errors: list[BaseException]) -> None:
    """Drop the errors' finished frames with their tensors. A notebook keeps its last traceback.

    Clearing the frames would not do, since they still hold their functions' closures.
    """
    running = {frame for frame, _ in traceback.walk_stack(sys._getframe(1))}
    for error in errors:
        _drop_frames(error, running)
    gc.collect()
    if torch.accelerator.is_available():
        torch.get_device_module(torch.accelerator.current_accelerator()).empty_cache()


def _drop_frames(error: BaseException, running: set[FrameType]) -> None:
    if is_out_of_memory(error) and error.__traceback__:
        lines = traceback.format_tb(error.__traceback__, limit=-_FRAMES_SHOWN)
        error.add_note(f"Its frames have been freed. The last were:\n{''.join(lines)}")
    last, entry = None, error.__traceback__
    while entry and entry.tb_frame in running:
        last, entry = entry, entry.tb_next
    if last:
        last.tb_next = None
    else:
        error.__traceback__ = None


@contextmanager
def recovering_memory(advise: Callable[[], BatchAdvice] | None = None) -> Iterator[None]:
    """Turns running out of memory into `OutOfMemory`, however it has been wrapped on the way.

    `advise` is called once the memory is free again. The frame that holds this context keeps its
    own variables, so it should only call the work.
    """
    outer = sys.exception()
    try:
        yield
    except Exception as error:
        errors = causes_of(error, outer)
        failure = next(filter(is_out_of_memory, errors), None)
        if failure is None and not isinstance(error, OutOfMemory):
            raise
        release(errors)
        is_reported = isinstance(error, OutOfMemory) and "largest_batch" in error.facts
        advice = advise() if advise and not is_reported else None
        if isinstance(error, OutOfMemory):
            if advice and advice.largest:
                error.cause += f" {advice}"
            error.facts.setdefault("largest_batch", advice and advice.largest)
            raise
        assert failure is not None
        said = shorten(first_line(failure), 150, placeholder="…")
        call = vars(failure).pop("failed_call", None)
        raise OutOfMemory(
            f"It ran out of memory, and the model is as it was. {advice or ''}".rstrip()
            + f" ({said})",
            row=call.path if call else getattr(error, "row", None),
            largest_batch=advice and advice.largest,
        ) from failure
