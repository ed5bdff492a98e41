"""Decides where an interrupt may land, so that none leaves anything half changed.

Code is in one of three modes. In `allowed` an interrupt is raised at once. In `deferred` it waits
for `raise_pending`, for `allowed` or for the end. In `shielded` it waits for `stoppable` or for the
end. A second Ctrl-C never waits.
"""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from itertools import takewhile
from traceback import walk_stack
from types import FrameType
from typing import Any

from workbench import _torch

# An exception inside one of these would leave a context half entered, or a module half imported.
_FRAGILE = {"__enter__", "__exit__", "enter_context", "_find_and_load"}
_PLUMBING = (__name__, "contextlib")
_raise = partial(signal.default_int_handler, signal.SIGINT, None)


class _State(threading.local):
    """Whether our SIGINT handler is installed, the mode, and the interrupt that waits."""

    has_handler = False
    is_deferred = True
    is_shielded = False
    pending: Callable[[], Any] | None = None
    # Whether the next signal is from a `Remote`, and so only a reminder of `pending`.
    is_reminded = False
    # The frame that copes with an interrupt, which so never reaches those that have called it.
    catcher: FrameType | None = None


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
    """Allow interrupts again, for code that may run for any time and changes nothing."""
    before = _state.is_deferred, _state.is_shielded
    try:
        _state.is_deferred = _state.is_shielded
        raise_pending()
        yield
    finally:
        _state.is_deferred, _state.is_shielded = before


@contextmanager
def shielded() -> Iterator[None]:
    """Run the block to its end, whatever it calls. It is for what must follow a change."""
    with deferred(), _shield(True):
        yield


@contextmanager
def stoppable() -> Iterator[None]:
    """Lift a shield, for a caller that copes with KeyboardInterrupt.

    The interrupt stays pending, so that the rest of the shielded work starts nothing long.
    """
    outer = _state.catcher
    with deferred(), _shield(False):
        try:
            _state.catcher = _user_of(sys._getframe())
            yield
        except KeyboardInterrupt:
            _state.pending = _state.pending or _raise
            raise
        finally:
            _state.catcher = outer


@contextmanager
def skippable() -> Iterator[None]:
    """Within a shield, an interrupt ends only this block. Elsewhere it is raised as usual."""
    if _state.is_shielded:
        with suppress(KeyboardInterrupt), stoppable():
            yield
    else:
        yield


@contextmanager
def guarding(context: AbstractContextManager[None]) -> Iterator[None]:
    """Enter and leave `context` without an interrupt. Inside it they arrive as they did before."""
    between = nullcontext() if _state.has_handler and _state.is_deferred else allowed()
    with deferred(), context, between:
        yield


def raise_pending() -> None:
    """Raise the deferred interrupt, if there is one. Call it where stopping is safe."""
    if _state.pending and not _state.is_shielded:
        pending, _state.pending = _state.pending, None
        pending()


def last_chance() -> None:
    """Raise the deferred interrupt, or else shield the rest of the enclosing `allowed`."""
    raise_pending()
    if not _state.is_deferred:
        _state.is_deferred = _state.is_shielded = True


def is_shielded() -> bool:
    return _state.is_shielded


def forget_pending() -> None:
    _state.pending = None


class Remote:
    """Lets any thread interrupt the one that made this, while that is in `deferred`.

    Unlike a kernel's interrupt, it spares child processes, such as a data loader's workers. Only
    the main thread gets signals, so any other stops at its next `raise_pending`.
    """

    def __init__(self) -> None:
        self._state, self._thread = vars(_state), threading.get_ident()

    def interrupt(self) -> None:
        self._state["pending"] = _raise
        self.remind()

    def remind(self) -> None:
        """Raise a pending interrupt now, if it may land. It never counts as a second one."""
        if self._state.get("pending") and self._state.get("has_handler"):
            self._state["is_reminded"] = True
            if sys.platform == "win32":
                signal.raise_signal(signal.SIGINT)
            else:
                signal.pthread_kill(self._thread, signal.SIGINT)


@contextmanager
def _shield(is_on: bool) -> Iterator[None]:
    before, _state.is_shielded = _state.is_shielded, is_on
    try:
        yield
    finally:
        _state.is_shielded = before


def _user_of(frame: FrameType) -> FrameType | None:
    """The nearest frame that is not one of a context manager's own."""
    frames = (each for each, _ in walk_stack(frame))
    return next((each for each in frames if each.f_globals.get("__name__") not in _PLUMBING), None)


def _catch(handler: Callable[..., Any], number: int, frame: FrameType | None) -> None:
    is_reminder, _state.is_reminded = _state.is_reminded, False
    if not is_reminder:
        if _state.pending:
            _state.pending = None
            handler(number, None)
            return
        _state.pending = partial(handler, number, None)
    if not (_state.is_deferred or _is_fragile(frame)):
        raise_pending()


def _is_fragile(frame: FrameType | None) -> bool:
    # Some functions in `_torch` have torch's modes off their stack for a moment.
    is_in_torch = frame is not None and frame.f_globals is vars(_torch)
    # A widget's observers run inside an `__exit__` of traitlets, above the frame that copes.
    frames = takewhile(lambda each: each is not _state.catcher, (f for f, _ in walk_stack(frame)))
    return is_in_torch or any(each.f_code.co_name in _FRAGILE for each in frames)
