"""Meters that list each allocation and release of tensor memory, between marks."""

import weakref
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage
from torch.nn.parameter import is_lazy

from workbench import _torch
from workbench.errors import TableError
from workbench.model.nested import tensors_in

_MARK = "workbench.mark"


class Meter(Protocol):
    """After `recording`, `changes` has the bytes of each allocation, and None for each mark."""

    changes: list[int | None]

    def mark(self) -> None: ...
    def recording(self) -> AbstractContextManager[Any]: ...


class AllocatorMeter:
    """Listens to the CPU's or CUDA's allocator, so it sees a kernel's own workspace too."""

    def __init__(self, kinds: Collection[str]) -> None:
        self.changes: list[int | None] = []
        self._has_cpu, self._has_cuda = "cpu" in kinds, "cuda" in kinds

    def mark(self) -> None:
        with torch.profiler.record_function(_MARK):
            pass

    @contextmanager
    def recording(self) -> Iterator[None]:
        with _torch.allocator_events() as events:
            yield
        for name, on_cpu, on_cuda in events:
            if name == _MARK:
                self.changes.append(None)
            elif size := on_cpu * self._has_cpu + on_cuda * self._has_cuda:
                self.changes.append(size)


class StorageMeter(_torch.DispatchMode):
    """Follows the storages that operations return, where there is no allocator to ask."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.changes: list[int | None] = []
        self._alive: dict[int, weakref.ref[UntypedStorage]] = {}

    def mark(self) -> None:
        self.changes.append(None)

    def recording(self) -> AbstractContextManager[Any]:
        return self

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = tensors_in((args, kwargs))
        result = self._run(func, args, kwargs or {}, operands)
        before = set(map(id, storages_of(operands)))
        for storage in storages_of(tensors_in(result)):
            if id(storage) not in before and id(storage) not in self._alive:
                self._follow(storage)
        return result

    def _run(self, func: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
        return func(*args, **kwargs)

    def _follow(self, storage: UntypedStorage) -> None:
        key, size, alive, changes = id(storage), storage.nbytes(), self._alive, self.changes

        def release(_: Any) -> None:
            del alive[key]
            changes.append(-size)

        alive[key] = weakref.ref(storage, release)
        changes.append(size)


def meter_for(devices: Collection[torch.device]) -> Meter:
    kinds = {device.type for device in devices}
    if kinds - {"cpu", "cuda"}:
        return StorageMeter()
    if _torch.is_profiling():
        raise TableError("Torch's own profiler is running, and only one can run at a time.")
    return AllocatorMeter(kinds)


def storages_of(tensors: Iterable[Tensor]) -> Iterator[UntypedStorage]:
    """The memory behind some tensors. Tensors that share it give the same object."""
    for tensor in tensors:
        if hasattr(tensor, "__tensor_flatten__"):  # Such as a quantised weight.
            yield from storages_of(getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        elif tensor.layout is not torch.strided:
            yield from storages_of(_torch.parts_of_sparse(tensor))
        elif not is_lazy(tensor):
            yield tensor.untyped_storage()


def storage_size(tensors: Iterable[Tensor]) -> int:
    """The bytes that some tensors hold, with shared memory counted once."""
    return sum(storage.nbytes() for storage in set(storages_of(tensors)))
