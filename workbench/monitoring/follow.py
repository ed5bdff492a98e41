"""Follows a run that another process is still writing."""

import os
import threading
import time
import weakref
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from workbench.errors import TableError
from workbench.monitoring import heartbeat, store
from workbench.monitoring.timeline import Timeline

_POLL = 1.0


class NoRun(TableError, FileNotFoundError):
    """A folder that holds no run, and that no job is about to write to."""


class RunTail:
    """Reads a run's file again whenever it changes, as `tail -F` does.

    A run that was only ever saved after its end stays as it is, whatever is saved over it.
    """

    def __init__(self, folder: Path) -> None:
        self._file = store.file_in(folder.absolute())
        self._seen = _version(self._file)
        is_job = self._beat_file.exists() or self._file.with_name(store.CHECKPOINT).exists()
        if self._seen or self._file.exists():  # One that cannot be opened says why.
            self.timeline = store.read(self._file)
        elif self._beat_file.exists() or _has_starting_job(self._file.parent):
            self.timeline = Timeline()
        else:
            raise NoRun(_why_missing(folder))
        self._says_live = self.timeline.is_live or not self._seen
        self._is_following = self._says_live or is_job
        # The writer's last sign of life by its own clock, and by ours; and our last look for one.
        self._beat, self._beat_at, self._looked_at = 0.0, -float("inf"), -float("inf")
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self.refresh()

    def refresh(self) -> None:
        with self._lock:
            if not self._is_following:
                return
            # The last good version is kept while the file is missing or half copied.
            with suppress(OSError, TableError):
                if (version := _version(self._file)) != self._seen:
                    self.timeline.replace_with(newer := store.read(self._file))
                    self._seen, self._says_live = version, newer.is_live
            self.timeline.is_live = self._says_live and self._is_writer_alive()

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

    @property
    def _beat_file(self) -> Path:
        return self._file.with_name(heartbeat.FILE)

    def _is_writer_alive(self) -> bool:
        """Another machine's clock may be off, but a new beat has come since our last look."""
        now, versions = time.monotonic(), filter(None, [self._seen, _version(self._beat_file)])
        if (beat := max((version[0] for version in versions), default=0.0)) != self._beat:
            age = min(max(time.time() - beat, 0), now - self._looked_at)
            self._beat, self._beat_at = beat, now - age
        self._looked_at = now
        if not beat:
            self._says_live = _has_starting_job(self._file.parent)
        return now - self._beat_at < heartbeat.SILENCE if beat else self._says_live

    @staticmethod
    def _poll(reference: "weakref.ref[RunTail]") -> None:
        while (tail := reference()) and tail._is_following:
            tail.refresh()
            tail.timeline.notify()
            del tail
            time.sleep(_POLL)


def _version(file: Path) -> tuple[float, int, int] | None:
    """Opening the file makes NFS ask its server, where `stat` would answer from a cache."""
    try:
        with file.open("rb") as stream:
            status = os.fstat(stream.fileno())
    except OSError:
        return None
    return status.st_mtime, status.st_ino, status.st_size


def _has_starting_job(folder: Path) -> bool:
    """Whether `workbench train` runs here for the folder. Its first file takes seconds."""
    import psutil

    for process in psutil.process_iter(["cmdline", "cwd"]):
        given, cwd = process.info["cmdline"] or [], process.info["cwd"]
        if cwd and any(Path(a).stem == "workbench" and b == "train" for a, b in pairwise(given)):
            words = [part for word in given for part in word.split("=", 1)]
            out = dict(pairwise(words)).get("--out", store.JOB_FOLDER)
            if Path(cwd, os.path.expanduser(out)).resolve() == folder.resolve():
                return True
    return False


def _why_missing(folder: Path) -> str:
    found = f"The folder has no {store.FILE}" if folder.is_dir() else "There is no such folder"
    return (
        f"{found}. Give the folder that run.save or the --out of `workbench train` names. A job "
        "on another machine writes it once it has read its data."
    )
