"""Holds records and metrics back until their values have reached the host."""

import math
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.monitoring import readings
from workbench.monitoring.digest import Tally, digest, tensors_of
from workbench.monitoring.host_copy import AsyncHostCopy
from workbench.monitoring.rank_aggregator import Team
from workbench.monitoring.timeline import Timeline

# Metrics on a device travel with the next record, unless this many are waiting.
_MAX_WAITING = 256


class _Metric(NamedTuple):
    step: int
    name: str
    value: float | Tensor


def snapshot(value: float | Tensor) -> float | Tensor:
    """A copy, since loops add to their running totals in place. A GPU is not waited for."""
    if not isinstance(value, Tensor):
        return value
    if readings.stays_on_device(value):
        return value.detach().to(torch.float64, copy=True)
    return float(value.item())


class TransferQueue:
    def __init__(self, timeline: Timeline, team: Team, on_fault: Callable[[], None]) -> None:
        self._timeline, self._team, self._on_fault = timeline, team, on_fault
        self._waiting: list[_Metric] = []
        self._sent: deque[tuple[AsyncHostCopy, list[_Metric], Tally | None, int]] = deque()
        self._faulty: set[str] = set()
        # One thread may read the run while another trains.
        self._lock = threading.RLock()

    def log(self, step: int, name: str, value: float | Tensor) -> None:
        value = snapshot(value)
        with self._lock:
            if isinstance(value, Tensor) or self._waiting or self._sent:
                self._waiting.append(_Metric(step, name, value))
            else:
                self._file(step, name, value)
        if len(self._waiting) >= _MAX_WAITING:
            self.send()

    def send(self, tally: Tally | None = None) -> None:
        """The tally is of the step under way."""
        with self._lock:
            metrics, self._waiting = self._waiting, []
            tensors = [metric.value for metric in metrics if isinstance(metric.value, Tensor)]
            parcel = AsyncHostCopy(tensors + (tensors_of(tally) if tally else []))
            self._sent.append((parcel, metrics, tally, self._timeline.steps))
            # Other processes need this one's record, and it may never come back here.
            self._unpack(wait=tally is not None and self._team.is_several)

    def collect(self, *, wait: bool) -> None:
        if wait and self._waiting:
            self.send()
        if self._sent:
            self._unpack(wait=wait)
        self._team.collect(wait=wait)

    def _unpack(self, *, wait: bool) -> None:
        with self._lock:
            while self._sent and (wait or self._sent[0][0].has_arrived()):
                parcel, metrics, tally, tallied = self._sent.popleft()
                arrived = parcel.open()
                for step, name, value in metrics:
                    self._file(
                        step, name, arrived[value].item() if isinstance(value, Tensor) else value
                    )
                if tally:
                    self._team.add(digest(tallied, tally, arrived))

    def _file(self, step: int, name: str, value: float) -> None:
        self._timeline.log(step, name, value)
        if not math.isfinite(value) and name not in self._faulty:
            self._faulty.add(name)
            self._on_fault()
