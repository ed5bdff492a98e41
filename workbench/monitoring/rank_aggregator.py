"""Combines the records of the processes that train one model with DDP or FSDP."""

import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import distributed as dist
from torch import nn

from workbench.errors import first_line
from workbench.model.distributed import ddp_wrapper, is_distributed, is_fsdp, is_shard
from workbench.monitoring.exchange import Exchange
from workbench.monitoring.guard import Guard
from workbench.monitoring.pooling import from_bytes, pooled, to_bytes
from workbench.monitoring.record import Key, StepRecord
from workbench.monitoring.schedule import RecordingSchedule
from workbench.monitoring.timeline import Timeline

# The processes end a step together, so one that is this many seconds late has left.
_PATIENCE = 10.0
_MAX_WAITING = 16
_PER_SAMPLE = ("activation", "gradient")


class RankAggregator:
    """Exchanges each record with the other ranks. With one, it goes straight to the timeline."""

    def __init__(self, timeline: Timeline, schedule: RecordingSchedule, guard: Guard) -> None:
        self._timeline, self._schedule, self._guard = timeline, schedule, guard
        self._exchange: Exchange | None = None
        self._has_begun = False
        # By a sharded parameter's path: whether this process's shard is the copy that counts.
        self._shards: dict[str, bool] = {}
        # This process's records, until the whole ones arrive.
        self._waiting: deque[StepRecord] = deque()
        self._lock = threading.RLock()

    @property
    def has_peers(self) -> bool:
        return self._exchange is not None

    def detect(self, model: nn.Module, parameters: Mapping[str, Any]) -> None:
        """Find the ranks that share the model. It may be wrapped as late as its first step."""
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
        if not shards and (wrapper := ddp_wrapper(model)):
            ranks = set(dist.get_process_group_ranks(wrapper.process_group))
        if len(ranks) > 1:
            self._exchange = Exchange(" ".join(parameters), sorted(ranks))

    def add(self, record: StepRecord) -> None:
        with self._lock:
            self._waiting.append(record)
            with self._tolerating_errors():
                # The first backward pass has waited for them all, so all who watch are present.
                if self._exchange and not self._has_begun:
                    if self._exchange.is_complete():
                        self._schedule.agree = self._agree
                    else:
                        self._stop_sharing("Not every process calls wb.watch")
                if self._exchange:
                    self._exchange.post(
                        record.step, to_bytes(record.only(self._is_contributed)), _join
                    )
            self._has_begun = True
            if not self._exchange:
                self.collect(wait=False)

    def collect(self, *, wait: bool) -> None:
        if not self._waiting:
            return
        with self._lock:
            deadline = time.monotonic() + _PATIENCE
            with self._tolerating_errors():
                while self._waiting and self._exchange:
                    if whole := self._exchange.take(self._waiting[0].step):
                        self._waiting.popleft()
                        self._timeline.add(from_bytes(whole))
                    elif not wait and len(self._waiting) <= _MAX_WAITING:
                        return
                    elif time.monotonic() < deadline:
                        time.sleep(0.002)
                    else:
                        self._stop_sharing(f"Another process left at step {self._waiting[0].step}")
            while self._waiting:
                own = self._waiting.popleft()
                self._timeline.add(own.only(self._is_whole) if self._shards else own)

    def _is_whole(self, key: Key) -> bool:
        return key[2] in _PER_SAMPLE or key[0] not in self._shards

    def _is_contributed(self, key: Key) -> bool:
        """Whether this rank sends a key. Each has its own samples, but a weight counts once."""
        assert self._exchange
        is_first = self._exchange.rank == self._exchange.ranks[0]
        return key[2] in _PER_SAMPLE or self._shards.get(key[0], is_first)

    def _agree(self, step: int, following: int) -> int:
        with self._tolerating_errors():
            return self._exchange.agree(step, following) if self._exchange else following
        return following

    @contextmanager
    def _tolerating_errors(self) -> Iterator[None]:
        try:
            yield
        except dist.DistError as error:
            self._stop_sharing(f"The other processes are out of reach ({first_line(error)})")

    def _stop_sharing(self, cause: str) -> None:
        self._exchange = self._schedule.agree = None
        self._guard.note(
            f"{cause}, so activations and their gradients are of this process's samples"
            + (", and sharded weights are left out." if self._shards else ".")
        )


def _join(parts: list[bytes]) -> bytes:
    return to_bytes(pooled(list(map(from_bytes, parts))))


def _is_first_copy(shard: Any) -> bool:
    places = zip(shard.placements, shard.device_mesh.get_coordinate(), strict=True)
    return all(at == 0 for placement, at in places if placement.is_replicate())
