"""Replaces a file all at once, so that a failure or a kill leaves the old one whole."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to. If that goes well, it becomes `path`."""
    target = path.resolve()  # A link goes on pointing at the file.
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        draft.touch()
        usual_mode = draft.stat().st_mode
        yield draft
        # Some writers replace the draft with a private file of their own.
        draft.chmod(usual_mode)
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
