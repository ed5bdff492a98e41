"""Defers Ctrl-C while a model is half changed. A second Ctrl-C is not deferred."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from traceback import walk_stack
from types import FrameType
from typing import Any

# An exception inside one of these would leave a context half entered, or never exited.
_CONTEXT_METHODS = {"__enter__", "__exit__", "enter_context"}


class _State(threading.local):
    """Whether our SIGINT handler is installed, whether it defers, and the deferred interrupt."""

    has_handler = False
    is_deferred = True
    pending: Callable[[], Any] | None = None


_state = _State()


@contextmanager
def deferred() -> Iterator[None]:
    """Defer an interrupt until the block ends, calls `raise_pending` or enters `allowed`."""
    is_outermost = not _state.has_handler and threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGINT) if is_outermost else None
    was_deferred = _state.is_deferred
    try:
        _state.is_deferred = True
        if callable(handler):
            _state.has_handler = True
            signal.signal(signal.SIGINT, partial(_catch, handler))
        yield
    finally:
        _state.is_deferred = was_deferred
        if callable(handler):
            _state.has_handler = False
            signal.signal(signal.SIGINT, handler)
        if callable(handler) or not was_deferred:
            raise_pending()


@contextmanager
def allowed() -> Iterator[None]:
    """Allow interrupts again, for the user's own code, which may run for any time."""
    was_deferred = _state.is_deferred
    try:
        _state.is_deferred = False
        raise_pending()
        yield
    finally:
        _state.is_deferred = was_deferred


@contextmanager
def guarding(context: AbstractContextManager[None]) -> Iterator[None]:
    """Enter and leave `context` without an interrupt. Inside it they arrive as they did before."""
    between = nullcontext() if _state.has_handler and _state.is_deferred else allowed()
    with deferred(), context, between:
        yield


def raise_pending() -> None:
    """Raise the deferred interrupt, if there is one. Call it where stopping is safe."""
    pending, _state.pending = _state.pending, None
    if pending:
        pending()


def _catch(handler: Callable[..., Any], number: int, frame: FrameType | None) -> None:
    is_in_context_method = any(f.f_code.co_name in _CONTEXT_METHODS for f, _ in walk_stack(frame))
    is_second, _state.pending = _state.pending is not None, partial(handler, number, None)
    if is_second or not (_state.is_deferred or is_in_context_method):
        raise_pending()
