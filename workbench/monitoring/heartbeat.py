"""Shows readers of a run's folder that its writer is alive, since one that is killed cannot say."""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from weakref import WeakKeyDictionary, ref

from workbench.monitoring.timeline import Timeline

FILE = ".heartbeat"
_INTERVAL = 1.0
# A writer that has missed its beats for this many seconds counts as gone.
SILENCE = 5.0

# A run beats only in the folder that it was last written to.
_files: WeakKeyDictionary[Timeline, Path] = WeakKeyDictionary()
_lock = threading.Lock()


def beat_while_live(timeline: Timeline, folder: Path) -> None:
    """Touch a file in the folder every second, from a thread, so that a long step is no silence."""
    (file := folder.absolute() / FILE).touch()
    with _lock:
        is_beating, _files[timeline] = timeline in _files, file
    if not is_beating:
        threading.Thread(target=_beat, args=[ref(timeline)], name="heartbeat", daemon=True).start()


def _beat(reference: ref[Timeline]) -> None:
    while (timeline := reference()) and timeline.is_live:
        with suppress(OSError):  # The folder may be deleted, or out of reach for a while.
            os.utime(_files[timeline])
        del timeline
        time.sleep(_INTERVAL)
