"""Lets other threads look at a model, or edit it, between the steps of one that trains it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from workbench.model import interrupts

# One for all models: a look also swaps torch's global settings and winds its generators back.
_turn = threading.Lock()
# Python's locks are not fair. Whoever waits holds this, so that a loop cannot go in ahead again.
_queue = threading.Lock()
_mine = threading.local()


@contextmanager
def model_lock() -> Iterator[None]:
    with nullcontext() if getattr(_mine, "is_held", False) else interrupts.whole(_taken()):
        yield


@contextmanager
def _taken() -> Iterator[None]:
    with _queue:
        _turn.acquire()
    try:
        _mine.is_held = True
        yield
    finally:
        _mine.is_held = False
        _turn.release()
