"""Holds records and metrics back until their values have reached the host."""

import math
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.execution.sums import Array
from workbench.monitoring import readings
from workbench.monitoring.host_copy import AsyncHostCopy
from workbench.monitoring.rank_aggregator import RankAggregator
from workbench.monitoring.schedule import RecordingSchedule
from workbench.monitoring.step_readings import StepReadings, tensors_of, to_record
from workbench.monitoring.timeline import Timeline

# Metrics on a device travel with the next record, unless this many are waiting.
_MAX_WAITING = 256

Receiver = Callable[[list[Array]], None]


class _Metric(NamedTuple):
    """A logged value, which may still be on a device."""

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
    """Copies readings and metrics to the host, and then adds them to the timeline in order."""

    def __init__(
        self, timeline: Timeline, ranks: RankAggregator, schedule: RecordingSchedule
    ) -> None:
        self._timeline, self._ranks, self._schedule = timeline, ranks, schedule
        self._waiting: list[_Metric] = []
        self._sent: deque[tuple[AsyncHostCopy, list[_Metric], StepReadings | None, int]] = deque()
        self._awaited: deque[tuple[AsyncHostCopy | None, Sequence[Tensor], Receiver]] = deque()
        # The arguments of `to_record` for the steps that have arrived and are not yet records.
        self._unreduced: list[tuple[int, StepReadings, Mapping[Tensor, Array]]] = []
        self._nonfinite_names: set[str] = set()
        # One thread may read the run while another trains.
        self._lock = threading.RLock()

    def log(self, step: int, name: str, value: float | Tensor) -> None:
        value = snapshot(value)
        with self._lock:
            if isinstance(value, Tensor) or self._waiting or self._sent:
                self._waiting.append(_Metric(step, name, value))
            else:
                self._deliver(step, name, value)
        if len(self._waiting) >= _MAX_WAITING:
            self.send()

    def send(self, collected: StepReadings | None = None) -> None:
        """Start the copy of the waiting metrics, and of the readings of the step under way."""
        with self._lock:
            metrics, self._waiting = self._waiting, []
            tensors = [metric.value for metric in metrics if isinstance(metric.value, Tensor)]
            tensors += tensors_of(collected) if collected else []
            # Other processes need this one's record, and it may never come back here.
            is_urgent = collected is not None and self._ranks.has_peers
            if tensors or metrics or self._sent:
                self._sent.append(
                    (AsyncHostCopy(tensors), metrics, collected, self._timeline.steps)
                )
                self._unpack(wait=is_urgent)
            elif collected:
                self._unreduced.append((self._timeline.steps, collected, {}))
            self.reduce(at_once=is_urgent)

    def when_arrived(self, tensors: Sequence[Tensor], receive: Receiver) -> None:
        """Pass on the tensors' values, in the order of these calls. Only a GPU's come late."""
        with self._lock:
            self._awaited.append((AsyncHostCopy(tensors) if tensors else None, tensors, receive))
            self._pass_on(wait=False)

    def _pass_on(self, *, wait: bool) -> None:
        with self._lock:
            while self._awaited:
                copy, tensors, receive = self._awaited[0]
                if copy and not (wait or copy.has_arrived()):
                    return
                self._awaited.popleft()
                arrived = copy.open() if copy else {}
                receive([arrived[tensor] for tensor in tensors])

    def poll(self) -> None:
        """Pass on what `when_arrived` was asked for, as far as it has arrived."""
        if self._awaited:
            self._pass_on(wait=False)

    def collect(self, *, wait: bool) -> None:
        if self._awaited:
            self._pass_on(wait=wait)
        if wait and self._waiting:
            self.send()
        if self._sent:
            self._unpack(wait=wait)
        self.reduce(at_once=wait)
        self._ranks.collect(wait=wait)

    def _unpack(self, *, wait: bool) -> None:
        with self._lock:
            while self._sent and (wait or self._sent[0][0].has_arrived()):
                copy, metrics, collected, recorded_step = self._sent.popleft()
                arrived = copy.open()
                for step, name, value in metrics:
                    self._deliver(
                        step, name, arrived[value].item() if isinstance(value, Tensor) else value
                    )
                if collected:
                    self._unreduced.append((recorded_step, collected, arrived))

    def reduce(self, *, at_once: bool = True) -> None:
        """Make records of the steps that have arrived, at once or when the schedule says."""
        if not self._unreduced:
            return
        with self._lock:
            if not self._schedule.start_reduction(len(self._unreduced), at_once=at_once):
                return
            unreduced, self._unreduced = self._unreduced, []
            for each in unreduced:
                self._ranks.add(to_record(*each))

    def _deliver(self, step: int, name: str, value: float) -> None:
        self._timeline.log(step, name, value)
        if not math.isfinite(value) and name not in self._nonfinite_names:
            self._nonfinite_names.add(name)
            self._schedule.hurry()
