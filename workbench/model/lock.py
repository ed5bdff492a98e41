"""Lets other threads inspect or edit a model between the steps of the thread that trains it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from workbench.model import interrupts, progress

# There is one for all models, since an isolated pass also changes torch's global state.
_lock = threading.Lock()
# Python's locks are not fair. A waiting thread holds this, so that a loop cannot overtake it.
_queue = threading.Lock()
_this_thread = threading.local()
_POLL_SECONDS = 0.05


@contextmanager
def model_lock(*, may_stop: bool = False) -> Iterator[None]:
    """Hold the lock, as a context or a decorator. A thread that holds it may enter again.

    An interrupt ends the wait for it. Within a shield, it does so only with `may_stop`.
    """
    with (
        nullcontext()
        if getattr(_this_thread, "is_held", False)
        else interrupts.guarding(_acquired(may_stop))
    ):
        yield


@contextmanager
def _acquired(may_stop: bool) -> Iterator[None]:
    with _queue:
        if not _lock.acquire(blocking=False):
            with (
                progress.task("Waiting for the training step", alone=False),
                interrupts.stoppable() if may_stop else nullcontext(),
            ):
                while not _lock.acquire(timeout=_POLL_SECONDS):
                    interrupts.raise_pending()
    try:
        _this_thread.is_held = True
        yield
    finally:
        _this_thread.is_held = False
        _lock.release()
