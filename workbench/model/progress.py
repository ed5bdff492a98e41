"""Reports long work: as a bar in a cell or a terminal, or to a listener such as the page.

Code only names its tasks and counts their units. A thread reports them once the outermost has run
for half a second, so a library's call that never comes back to us is reported too.
"""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from time import monotonic, sleep
from typing import Any, NamedTuple, TextIO

from workbench.model import interrupts

# The seconds before work is first reported, and between two reports.
DELAY = 0.5
_INTERVAL = 0.1


class Progress(NamedTuple):
    """How far some work has come."""

    title: str
    # The task that is being counted, which is the work itself or a part of it, if there is one.
    counted: str | None = None
    done: int = 0
    # None if it is not known.
    total: int | None = None
    unit: str = ""


# It is called in any thread, and is given None when the work has ended, for whatever reason.
Listener = Callable[[Progress | None], None]


@dataclass(eq=False)
class _Task:
    title: str
    total: int | None
    unit: str
    done: int = 0

    def advance(self) -> None:
        self.done += 1
        interrupts.raise_pending()


class Work:
    """The tasks that are under way in one thread, each inside the one before."""

    def __init__(self, listener: Listener | None, delay: float) -> None:
        self.tasks: list[_Task] = []
        self.listener, self.delay = listener, delay
        self.is_stopped = self.is_paused = self._is_shown = self._is_over = False
        self._start, self._lock, self._remote = monotonic(), threading.Lock(), interrupts.Remote()
        # A notebook tells by the context which cell some output belongs to.
        self._context = copy_context()

    def stop(self) -> None:
        """Interrupt it from any thread. Once it has ended, this does nothing."""
        with self._lock:
            if not self._is_over:
                self.is_stopped = True
                self._remote.interrupt()

    def report(self) -> None:
        with self._lock:
            is_due = monotonic() >= self._start + self.delay and not self.is_paused
            if not self._is_over and self.is_stopped:
                self._remote.remind()
            if self.listener and is_due and not self._is_over and (found := self._progress()):
                self._is_shown = True
                self._context.run(self.listener, found)

    def end(self) -> None:
        with self._lock:
            self._is_over = True
            if self.listener and self._is_shown:
                self.listener(None)

    def _progress(self) -> Progress | None:
        """The outermost count, under the title of the innermost task around it."""
        title = None
        for each in list(self.tasks):
            if each.total or each.done:
                done = min(each.done, each.total or each.done)
                return Progress(title or each.title, each.title, done, each.total, each.unit)
            title = each.title
        return Progress(title) if title else None


class _Ticker:
    """Reports all work that is under way, in a thread that ends when there is none."""

    def __init__(self) -> None:
        self.works: list[Work] = []
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def add(self, work: Work) -> None:
        with self._lock:
            self.works.append(work)
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._run, name="progress", daemon=True)
                self._thread.start()

    def _run(self) -> None:
        while True:
            sleep(_INTERVAL)
            with self._lock:
                if not (works := list(self.works)):
                    self._thread = None
                    return
            for work in works:
                try:
                    work.report()
                except Exception:  # The work matters more than its bar.
                    logging.getLogger(__name__).exception("Progress could not be shown.")
                    work.listener = None


class _Bar:
    """A listener that draws a bar. Unless it `stays`, it erases the bar at the end."""

    def __init__(self, *, stays: bool) -> None:
        self._stays, self._stream = stays, bar_stream()
        self._bar: Any = None
        self._drawn: object = None

    def __call__(self, now: Progress | None) -> None:
        from tqdm import tqdm

        title = now and (now.counted or now.title)
        if self._bar is not None and not (now and (title, now.total) == self._drawn):
            self._bar.close()
            self._bar = None
        if now and self._bar is not None:
            self._bar.update(now.done - self._bar.n)
        elif now and (now.counted or not self._stays):
            self._drawn = title, now.total
            self._bar = tqdm(
                desc=title,
                total=now.total,
                initial=now.done,
                unit=now.unit,
                bar_format=None if now.counted else "{desc}… [{elapsed}]",
                leave=self._stays,
                miniters=0,
                smoothing=0,
                file=self._stream,
            )


_ticker = _Ticker()
_current = ContextVar[Work | None]("work", default=None)


@contextmanager
def task(
    title: str, total: int | None = None, unit: str = "batch", *, alone: bool = True
) -> Iterator[Callable[[], None]]:
    """Name a stretch of work, as a context or a decorator. Yields a function that counts a unit.

    That function raises an interrupt that has been deferred, so call it where stopping is safe.
    A task that is part of no other gets a bar, unless it is not to be shown `alone`.
    """
    own = _Task(title, total, unit)
    with ExitStack() as stack:
        if alone and _current.get() is None:
            # A log file has no use for a bar that erases itself.
            is_seen = _is_notebook() or (sys.stderr is not None and sys.stderr.isatty())
            unasked = Work(_Bar(stays=False) if is_seen else None, DELAY)
            stack.enter_context(interrupts.guarding(_doing(unasked)))
        if work := _current.get():
            stack.callback(work.tasks.remove, own)
            work.tasks.append(own)
            if not work.delay and len(work.tasks) == 1:
                work.report()
                stack.callback(work.report)
        yield own.advance


@contextmanager
def call(name: str) -> Iterator[None]:
    """A task for a public function. Inside other work it is none, since that title says more."""
    with nullcontext() if (work := _current.get()) and work.tasks else task(name):
        yield


@contextmanager
def interruptible(title: str) -> Iterator[None]:
    """A task that changes nothing, such as reading a file, and so may be stopped at any moment."""
    with task(title), interrupts.deferred(), interrupts.allowed():
        yield


@contextmanager
def reported_to(listener: Listener) -> Iterator[Work]:
    """Tell a listener of the tasks in this block, in the place of any bar."""
    with interrupts.guarding(_doing(work := Work(listener, DELAY))):
        yield work


@contextmanager
def bar(is_shown: bool) -> Iterator[None]:
    """Draw the bars of this block at once and leave them, or draw none."""
    outer = _current.get()
    if outer and outer.listener and not isinstance(outer.listener, _Bar):
        yield
        return
    with interrupts.guarding(_doing(Work(_Bar(stays=True) if is_shown else None, 0))):
        yield


def is_reported() -> bool:
    return bool((work := _current.get()) and work.listener)


def bar_stream() -> TextIO:
    """Where a bar is drawn. A notebook shows stderr in red."""
    return sys.stdout if _is_notebook() else sys.stderr


def _is_notebook() -> bool:
    return "ipykernel" in type(sys.stderr).__module__


@contextmanager
def _doing(work: Work) -> Iterator[None]:
    with ExitStack() as stack:
        if outer := _current.get():
            stack.callback(setattr, outer, "is_paused", outer.is_paused)
            outer.is_paused = True
        stack.callback(_current.reset, _current.set(work))
        stack.callback(work.end)
        if work.listener:
            _ticker.add(work)
            stack.callback(_ticker.works.remove, work)
        yield
