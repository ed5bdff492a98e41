"""A job's folder. Each file in it is replaced whole, so a kill at any moment leaves it usable."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import nn

from workbench.engine.read import read
from workbench.files import state
from workbench.files.atomic import replacing, sweep
from workbench.probe.live import store
from workbench.probe.live.timeline import Timeline
from workbench.rows.errors import TableError
from workbench.training.job import checkpoint

ELSEWHERE = "Choose another --out, or pass --restart to overwrite it."


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model.safetensors"
        self.checkpoint = path / "checkpoint.safetensors"
        self._history = [path / name for name in store.FILES]

    @contextmanager
    def claimed(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise TableError(f"Another job is training into {self.path}.") from None
        with lock:
            for file in (self.model, self.checkpoint, *self._history):
                sweep(file)
            yield

    def read_checkpoint(self) -> bytes:
        """Empty if there is none."""
        if self.checkpoint.exists():
            return self.checkpoint.read_bytes() or b"\0"
        if file := next(filter(Path.exists, (self.model, *self._history)), None):
            raise TableError(f"There is a {file}, but no checkpoint to go on from. {ELSEWHERE}")
        return b""

    def read_history(self) -> Timeline:
        return store.read(self.path) if store.file_in(self.path).exists() else Timeline()

    def write_checkpoint(self, content: dict[str, Any]) -> None:
        with replacing(self.checkpoint) as draft:
            checkpoint.write(content, draft)

    def write_model(self, model: nn.Module) -> None:
        with replacing(self.model) as draft:
            state.write(read(model), draft)

    def write_history(self, timeline: Timeline) -> None:
        store.write(timeline, self.path)
