"""Keeps the first model's inputs and outputs: in memory up to a budget, and then on disk."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import IO, Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from workbench import _torch
from workbench.analysis.activation_store import BUDGET
from workbench.diagnostics.compare.calls import SameDraws, values_in
from workbench.errors import TableError
from workbench.execution.observers import RowCall, Site
from workbench.memory import CPU, free_memory

# Gives a kept tensor back.
Stored = Callable[[], Tensor]


class Reference(SameDraws):
    """The tensors of each matched call, by that call's number. `file` is an empty one."""

    def __init__(self, numbers: Mapping[Site, int], file: IO[bytes]) -> None:
        super().__init__(numbers)
        self.inputs: dict[int, list[Stored]] = {}
        self.outputs: dict[int, list[Stored]] = {}
        self._file, self._room = file, min(BUDGET, free_memory(CPU) / 4)
        # One row's output is the next one's input, and its parent's output too.
        self._known = WeakIdKeyDictionary()

    def enter(self, call: RowCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if call.site in self.numbers:
            self.inputs[self.numbers[call.site]] = self._keep((args, kwargs), weights=False)
        super().enter(call, args, kwargs)

    def leave(self, call: RowCall, output: Any) -> None:
        if call.site in self.numbers:
            self.outputs[self.numbers[call.site]] = self._keep(output, weights=True)
        super().leave(call, output)

    def _keep(self, value: Any, *, weights: bool) -> list[Stored]:
        found = []
        with _torch.without_dispatch_modes():
            for tensor in values_in(value, weights=weights):
                version, stored = self._known.get(tensor, (None, None))
                if version != _torch.version_of(tensor):
                    stored = self._store(tensor.detach().resolve_conj().to(CPU, copy=True))
                    self._known[tensor] = _torch.version_of(tensor), stored
                found.append(stored)
        return found

    def _store(self, tensor: Tensor) -> Stored:
        if tensor.nbytes <= self._room:
            self._room -= tensor.nbytes
            return lambda: tensor
        start = self._file.seek(0, os.SEEK_END)
        try:
            self._file.write(_bytes_of(tensor.contiguous()))
        except OSError as error:
            cause = f"The rows' outputs fit neither in memory nor on disk: {error.strerror}."
            raise TableError(f"{cause} Try a smaller batch.") from error
        return partial(_read, self._file, start, tensor.shape, tensor.dtype)


def _read(file: Any, start: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device=CPU)
    file.seek(start)
    file.readinto(_bytes_of(tensor))
    return tensor


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
