"""Makes the records of a model that several processes train into records of the whole."""

import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import distributed as dist
from torch import nn

from workbench.errors import first_line
from workbench.model.distributed import is_distributed, is_fsdp, is_shard, replicator
from workbench.monitoring.exchange import Exchange
from workbench.monitoring.guard import Guard
from workbench.monitoring.pooling import from_bytes, pooled, to_bytes
from workbench.monitoring.record import Key, StepRecord
from workbench.monitoring.schedule import RecordingSchedule
from workbench.monitoring.timeline import Timeline

# The processes end a step together, so one that is this many seconds late has left.
_PATIENCE = 10.0
_MAX_WAITING = 16
_OF_ROWS = ("activation", "gradient")


class Team:
    """With one process, it hands each record straight to the timeline."""

    def __init__(self, timeline: Timeline, pace: RecordingSchedule, guard: Guard) -> None:
        self._timeline, self._pace, self._guard = timeline, pace, guard
        self._exchange: Exchange | None = None
        self._has_begun = False
        # By a sharded parameter's path: whether this process's shard is the copy that counts.
        self._shards: dict[str, bool] = {}
        # This process's records, until the whole ones arrive.
        self._waiting: deque[StepRecord] = deque()
        self._lock = threading.RLock()

    @property
    def is_several(self) -> bool:
        return self._exchange is not None

    def notice(self, model: nn.Module, parameters: Mapping[str, Any]) -> None:
        """A model may be wrapped after the watch has begun, up to its first step."""
        if self._exchange or self._has_begun or not is_distributed():
            return
        shards = {path: p for path, p in parameters.items() if is_shard(p)}
        self._shards = {path: _is_first_copy(shard) for path, shard in shards.items()}
        ranks = {rank for p in shards.values() for rank in p.device_mesh.mesh.flatten().tolist()}
        if len(ranks) == 1:
            self._shards = {}
        elif shards and not any(map(is_fsdp, model.modules())):
            self._guard.note("Weights that are sharded other than by FSDP are left out.")
            return
        if not shards and (wrapper := replicator(model)):
            ranks = set(dist.get_process_group_ranks(wrapper.process_group))
        if len(ranks) > 1:
            self._exchange = Exchange(" ".join(parameters), sorted(ranks))

    def add(self, record: StepRecord) -> None:
        with self._lock:
            self._waiting.append(record)
            with self._reaching():
                # The first backward pass has waited for them all, so all who watch are present.
                if self._exchange and not self._has_begun:
                    if self._exchange.is_complete():
                        self._pace.agree = self._agree
                    else:
                        self._go_alone("Not every process calls wb.watch")
                if self._exchange:
                    self._exchange.post(record.step, to_bytes(record.only(self._counts)), _join)
            self._has_begun = True
            if not self._exchange:
                self.collect(wait=False)

    def collect(self, *, wait: bool) -> None:
        if not self._waiting:
            return
        with self._lock:
            deadline = time.monotonic() + _PATIENCE
            with self._reaching():
                while self._waiting and self._exchange:
                    if whole := self._exchange.take(self._waiting[0].step):
                        self._waiting.popleft()
                        self._timeline.add(from_bytes(whole))
                    elif not wait and len(self._waiting) <= _MAX_WAITING:
                        return
                    elif time.monotonic() < deadline:
                        time.sleep(0.002)
                    else:
                        self._go_alone(f"Another process left at step {self._waiting[0].step}")
            while self._waiting:
                own = self._waiting.popleft()
                self._timeline.add(own.only(self._is_whole) if self._shards else own)

    def _is_whole(self, key: Key) -> bool:
        return key[2] in _OF_ROWS or key[0] not in self._shards

    def _counts(self, key: Key) -> bool:
        """Each process has its own samples, but a weight's copies are all the same."""
        assert self._exchange
        is_first = self._exchange.rank == self._exchange.ranks[0]
        return key[2] in _OF_ROWS or self._shards.get(key[0], is_first)

    def _agree(self, step: int, following: int) -> int:
        with self._reaching():
            return self._exchange.agree(step, following) if self._exchange else following
        return following

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except dist.DistError as error:
            self._go_alone(f"The other processes are out of reach ({first_line(error)})")

    def _go_alone(self, cause: str) -> None:
        self._exchange = self._pace.agree = None
        self._guard.note(
            f"{cause}, so activations and their gradients are of this process's samples"
            + (", and sharded weights are left out." if self._shards else ".")
        )


def _join(parts: list[bytes]) -> bytes:
    return to_bytes(pooled(list(map(from_bytes, parts))))


def _is_first_copy(shard: Any) -> bool:
    places = zip(shard.placements, shard.device_mesh.get_coordinate(), strict=True)
    return all(at == 0 for placement, at in places if placement.is_replicate())
