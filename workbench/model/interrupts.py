"""Makes Ctrl-C wait while a model is half changed. A second one does not wait."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from traceback import walk_stack
from types import FrameType
from typing import Any

# An exception in the midst of one of these would leave a context half entered, or never left.
_SWITCHES = {"__enter__", "__exit__", "enter_context"}


class _State(threading.local):
    is_caught = False
    is_held = True
    waiting: Callable[[], Any] | None = None


_state = _State()


@contextmanager
def held() -> Iterator[None]:
    """An interrupt comes at the end, at `deliver`, or where it is `released`."""
    is_outermost = not _state.is_caught and threading.current_thread() is threading.main_thread()
    usual = signal.getsignal(signal.SIGINT) if is_outermost else None
    was_held = _state.is_held
    try:
        _state.is_held = True
        if callable(usual):
            _state.is_caught = True
            signal.signal(signal.SIGINT, partial(_catch, usual))
        yield
    finally:
        _state.is_held = was_held
        if callable(usual):
            _state.is_caught = False
            signal.signal(signal.SIGINT, usual)
        if callable(usual) or not was_held:
            deliver()


@contextmanager
def released() -> Iterator[None]:
    """For the user's own code, which may take any time."""
    was_held = _state.is_held
    try:
        _state.is_held = False
        deliver()
        yield
    finally:
        _state.is_held = was_held


@contextmanager
def whole(context: AbstractContextManager[None]) -> Iterator[None]:
    """It is entered and left without an interrupt. In between, they come as they did before."""
    between = nullcontext() if _state.is_caught and _state.is_held else released()
    with held(), context, between:
        yield


def deliver() -> None:
    waiting, _state.waiting = _state.waiting, None
    if waiting:
        waiting()


def _catch(usual: Callable[..., Any], number: int, frame: FrameType | None) -> None:
    is_switching = any(f.f_code.co_name in _SWITCHES for f, _ in walk_stack(frame))
    is_second, _state.waiting = _state.waiting is not None, partial(usual, number, None)
    if is_second or not (_state.is_held or is_switching):
        deliver()
