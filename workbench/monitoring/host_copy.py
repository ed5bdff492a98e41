"""Brings tensors to the host without making it wait."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from workbench.monitoring import readings
from workbench.monitoring.sums import Array


class AsyncHostCopy:
    """Each CUDA device sends its tensors in one asynchronous copy."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._here = {tensor: tensor for tensor in tensors}
        self._events: list[torch.cuda.Event] = []
        places: dict[torch.device, list[Tensor]] = defaultdict(list)
        for tensor in tensors:
            if readings.stays_on_device(tensor):
                places[tensor.device].append(tensor)
        for device, group in places.items():
            # As bytes, the widest first, so that each keeps its dtype and its alignment.
            group.sort(key=Tensor.element_size, reverse=True)
            packed = torch.cat([tensor.reshape(-1).view(torch.uint8) for tensor in group])
            parts = self._send(packed, device).split([tensor.nbytes for tensor in group])
            for tensor, part in zip(group, parts, strict=True):
                self._here[tensor] = part.view(tensor.dtype).view(tensor.shape)

    def _send(self, packed: Tensor, device: torch.device) -> Tensor:
        landing = packed.to("cpu", non_blocking=True)
        if packed.is_cuda:
            self._events.append(torch.cuda.current_stream(device).record_event())
        return landing

    def has_arrived(self) -> bool:
        return all(event.query() for event in self._events)

    def open(self) -> dict[Tensor, Array]:
        """This waits, if the parcel is still on its way."""
        for event in self._events:
            if not event.query():
                event.synchronize()
        return {tensor: copy.numpy(force=True) for tensor, copy in self._here.items()}
