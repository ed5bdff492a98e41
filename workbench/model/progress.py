"""Reports how far long work has come: as a bar in a cell or a terminal, and to listeners.

Work is stopped by KeyboardInterrupt, which is also what a screen's Stop button raises.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from time import monotonic
from typing import Any, NamedTuple, TextIO

from workbench.model import interrupts

# The seconds between two reports to a listener.
_INTERVAL = 0.1


class Task(NamedTuple):
    """Work that is under way."""

    title: str
    done: int
    # None if it is not known.
    total: int | None


# It is given None when the task has ended, for whatever reason.
Listener = Callable[[Task | None], None]


class _Audience(NamedTuple):
    """Who is told of a task."""

    listener: Listener | None = None
    # The seconds that a task runs before its bar is drawn, or None for no bar.
    bar_delay: float | None = 2.0
    is_in_task: bool = False


_USUAL = _Audience()
_audience = ContextVar("audience", default=_USUAL)


@contextmanager
def task(title: str, total: int | None = None, unit: str = "batch") -> Iterator[Callable[[], None]]:
    """Yields a function to call after each unit of work. A task inside another is not reported.

    The function raises an interrupt that has been deferred, so call it where stopping is safe.
    """
    listener, delay, is_inner = _audience.get()
    if is_inner:
        yield interrupts.raise_pending
        return
    done, reported = 0, monotonic()
    with ExitStack() as stack:
        stack.enter_context(_telling(is_in_task=True))
        bar = None
        if delay is not None:
            from tqdm import tqdm

            options: dict[str, Any] = {"unit": unit, "delay": delay, "file": bar_stream()}
            bar = stack.enter_context(tqdm(desc=title, total=total, **options))
        if listener:
            stack.callback(listener, None)
            listener(Task(title, done, total))

        def advance() -> None:
            nonlocal done, reported
            done += 1
            if bar is not None:
                bar.update()
            if listener and monotonic() - reported > _INTERVAL:
                listener(Task(title, done, total))
                reported = monotonic()
            interrupts.raise_pending()

        yield advance


@contextmanager
def reported_to(listener: Listener) -> Iterator[None]:
    """Tell a listener of the tasks in this block."""
    with _telling(listener=listener):
        yield


@contextmanager
def bar(is_shown: bool) -> Iterator[None]:
    """Draw the bars of this block at once, or never. Otherwise only slow tasks have one."""
    with _telling(bar_delay=0.0 if is_shown else None):
        yield


def bar_stream() -> TextIO:
    """Where a bar is drawn. A notebook shows stderr in red."""
    return sys.stdout if "ipykernel" in type(sys.stderr).__module__ else sys.stderr


@contextmanager
def _telling(**changes: Any) -> Iterator[None]:
    token = _audience.set(_audience.get()._replace(**changes))
    try:
        yield
    finally:
        _audience.reset(token)
