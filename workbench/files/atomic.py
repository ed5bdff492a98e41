"""Replaces a file all at once, so that a failure or a kill leaves the old one whole."""

import glob
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

_SUFFIX = ".part"
# Seconds after which a draft is taken for that of a killed save, and not of one under way.
_ABANDONED = 86400


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to. If that goes well, it becomes `path`."""
    target = path.resolve()  # A link goes on pointing at the file.
    target.parent.stat()  # A missing folder is named in the error, and not the draft.
    sweep(target, _ABANDONED)
    # A folder, since some writers make a draft of their own beside the one that they are given.
    with TemporaryDirectory(_SUFFIX, _prefix(target), target.parent) as folder:
        draft = Path(folder, "draft")
        draft.touch()
        usual_mode = draft.stat().st_mode
        yield draft
        draft.chmod(usual_mode)
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def sweep(target: Path, age: float = 0) -> None:
    """Remove the drafts that killed saves of a file left so many seconds ago, or more."""
    for folder in target.parent.glob(f"{glob.escape(_prefix(target))}????????{_SUFFIX}"):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime >= age:
                shutil.rmtree(folder)


def _prefix(target: Path) -> str:
    return f".{target.name[:60]}."
