"""Follows a run that another process is still writing."""

import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path

from workbench.errors import TableError
from workbench.monitoring import store

_POLL = 1.0
# A job that is killed cannot say so. After this many seconds of silence it counts as ended.
_SILENCE = 900


class RunTail:
    """Reads a run's file again whenever it changes, as `tail -f` does.

    A run that had ended when it was last read stays as it is, whatever is saved over it.
    """

    def __init__(self, folder: Path) -> None:
        self._file = store.file_in(folder.absolute())
        self._seen = self._version()
        self.timeline = store.read(self._file)
        self._is_following = self.timeline.is_live
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self.refresh()

    def refresh(self) -> None:
        # The last good version is kept while the file is missing or half copied.
        with self._lock, suppress(OSError, TableError):
            if not self._is_following:
                return
            if (version := self._version()) != self._seen:
                self.timeline.replace_with(newer := store.read(self._file))
                self._seen, self._is_following = version, newer.is_live
            self.timeline.is_live = self._is_following and time.time() - version[0] < _SILENCE

    def start_polling(self) -> None:
        """Start a thread that polls the file and notifies the timeline's listeners."""
        if self._is_following and self._thread is None:
            self._thread = threading.Thread(
                target=self._poll, args=[weakref.ref(self)], name="workbench-run", daemon=True
            )
            self._thread.start()

    def close(self) -> None:
        with self._lock:
            self._is_following = self.timeline.is_live = False

    def _version(self) -> tuple[float, int, int]:
        status = self._file.stat()
        return status.st_mtime, status.st_ino, status.st_size

    @staticmethod
    def _poll(reference: "weakref.ref[RunTail]") -> None:
        while tail := reference():
            tail.refresh()
            is_last = not tail._is_following
            tail.timeline.notify()
            if is_last:
                return
            del tail
            time.sleep(_POLL)
