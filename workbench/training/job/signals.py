"""Turns Ctrl+C and SIGTERM into a request, which a job meets when its step has ended."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

# A launcher may pass on a signal that its whole process group has received already.
_REPEAT_SECONDS = 1.0
_NOTICE = b"Stopping after this step. Press Ctrl+C again to quit without a checkpoint.\n"


@dataclass
class StopRequest:
    """The number of the first signal that has arrived, or 0."""

    number: int = 0
    time: float = 0.0


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    request = StopRequest()

    def receive(number: int, _: object) -> None:
        if not request.number:
            request.number, request.time = number, time.monotonic()
            with suppress(OSError):
                os.write(2, _NOTICE)  # `print` may be what the signal has interrupted.
        elif number == signal.SIGINT and time.monotonic() > request.time + _REPEAT_SECONDS:
            raise KeyboardInterrupt

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, receive))
        yield request
