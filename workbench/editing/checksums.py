"""Checksums of a model's tensors, which tell whether it has been trained since.

A tensor's version counter cannot tell that: fused optimisers and writes to `.data` bypass it.
"""

import ctypes
import zlib
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from workbench._torch import flatten_wrapper, is_wrapper, version_of
from workbench.model.weights import own_tensors, tensor_owners
from workbench.model.writes import CopyValues, Swap, Write

# A tensor of up to so many bytes is its own checksum. A larger one is summed on its device.
_SMALL = 2**14
_TAIL = 2**10
_Read = TypeVar("_Read")
_version = attrgetter("_version")


class Checksum(NamedTuple):
    """Equal for tensors with the same values, wherever they are."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    # A small tensor's bytes, or the last few of a large one.
    tail: bytes
    # Of all the bytes of a large tensor, and None for a small one.
    digest: int | None

    def values(self) -> Tensor | None:
        """The tensor itself, if it is a small one."""
        if self.digest is not None or not self.tail:
            return None
        return torch.frombuffer(bytearray(self.tail), dtype=self.dtype).view(self.shape)


def has_plain_values(tensor: Tensor) -> bool:
    """Whether its values are simply the bytes in its memory."""
    if is_lazy(tensor) or tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        return False
    is_usual = type(tensor) in (nn.Parameter, Tensor) or type(tensor.data) is Tensor
    return is_usual and tensor.layout == torch.strided


def as_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.data.resolve_conj().resolve_neg().reshape(-1)
    if flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8)


def checksum(tensor: Tensor) -> Checksum:
    if is_wrapper(tensor):
        parts = tuple(map(checksum, flatten_wrapper(tensor)[0].values()))
        return Checksum(tensor.shape, tensor.dtype, b"", hash(parts))
    if not has_plain_values(tensor):
        shape = (0,) if is_lazy(tensor) or tensor.is_nested else tensor.shape
        return Checksum(shape, tensor.dtype, b"", version_of(tensor))
    digest = None if tensor.nbytes <= _SMALL else _digest(tensor)
    return Checksum(tensor.shape, tensor.dtype, _tail(tensor), digest)


def _on_host_if_full(read: Callable[[Tensor], _Read]) -> Callable[[Tensor], _Read]:
    """Checksums are read once a change has been made, which a full GPU must not stop."""

    def read_anywhere(tensor: Tensor) -> _Read:
        try:
            return read(tensor)
        except torch.OutOfMemoryError:
            return read(tensor.detach().cpu())

    return read_anywhere


@_on_host_if_full
def _tail(tensor: Tensor) -> bytes:
    size = tensor.nbytes
    count = size if size <= _SMALL else _TAIL
    if tensor.is_cpu and tensor.is_contiguous() and (start := tensor.data_ptr()):
        # Every edit reads every tail, and torch's own calls take ten times as long.
        return ctypes.string_at(start + size - count, count)
    if size > count and not tensor.is_contiguous():
        tensor = tensor.data[-(count * len(tensor) // size + 1) :]
    return b"" if tensor.is_meta else _bytes(as_bytes(tensor)[-count:])


def _bytes(tensor: Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()


@_on_host_if_full
def _digest(tensor: Tensor) -> int:
    """The sum notices a change of any element, and the sample a change of their order."""
    data = as_bytes(tensor)
    is_aligned = len(data) % 8 == 0 and data.storage_offset() % 8 == 0
    words = (data if is_aligned else nn.functional.pad(data, (0, -len(data) % 8))).view(torch.int64)
    return int(words.sum()) << 32 | zlib.crc32(_bytes(words[:: len(data) // _SMALL | 1]))


class Tails:
    """Tells of many tensors at once what `_Entry.seems_current` tells of one.

    Ask it only while the tensors have the shapes and dtypes that they had.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._direct: list[Tensor] = []
        self._others: list[Tensor] = []
        for tensor in tensors:
            is_direct = has_plain_values(tensor) and tensor.is_cpu and tensor.is_contiguous()
            is_direct = is_direct and bool(tensor.data_ptr()) and not tensor.is_inference()
            (self._direct if is_direct else self._others).append(tensor)
        self._addresses = list(map(Tensor.data_ptr, self._direct))
        self._views = list(map(_tail_view, self._direct))
        # A small tensor's tail is all of it, so its version tells nothing more.
        self._large = [tensor for tensor in self._direct if tensor.nbytes > _SMALL]
        self._state = self._read()

    def are_current(self) -> bool:
        # A view is of bare memory, so it may be read only while its tensor is still there.
        is_in_place = list(map(Tensor.data_ptr, self._direct)) == self._addresses
        return is_in_place and self._read() == self._state

    def _read(self) -> tuple[object, ...]:
        others = [
            (version_of(tensor), _tail(tensor) if has_plain_values(tensor) else checksum(tensor))
            for tensor in self._others
        ]
        return list(map(_version, self._large)), b"".join(self._views), others


def _tail_view(tensor: Tensor) -> memoryview:
    count = tensor.nbytes if tensor.nbytes <= _SMALL else _TAIL
    start = tensor.data_ptr() + tensor.nbytes - count
    return memoryview((ctypes.c_char * count).from_address(start))


class _Entry(NamedTuple):
    """A tensor's checksum, and what tells cheaply that it is out of date."""

    checksum: Checksum
    tensor_id: int
    version: int
    is_parameter: bool

    def seems_current(self, tensor: Tensor) -> bool:
        if self.tensor_id != id(tensor) or self.version != version_of(tensor):
            return False
        # Whatever is done to a whole tensor through `data` changes its tail too.
        return bool(tail := self.checksum.tail) and tail == _tail(tensor)


class Checksums:
    """The checksums of a model's tensors at one moment. It keeps no tensor alive."""

    def __init__(self, entries: dict[int, dict[str, _Entry]]) -> None:
        # By a module's id and a tensor's name, since moving a model replaces its buffers.
        self._entries = entries

    def updated(self, model: nn.Module) -> Self:
        """The checksums of the model as it is now. Tensors that seem unchanged are not summed."""
        return type(self)({id(module): self._read(module) for module in tensor_owners(model)})

    def after(self, writes: Sequence[Write], model: nn.Module) -> Self:
        """As `updated`, if nothing but these writes has happened since. It reads far less."""
        if any(isinstance(write, CopyValues) for write in writes):
            return self.updated(model)
        swapped, entries = {id(write.target) for write in writes if isinstance(write, Swap)}, {}
        for module in tensor_owners(model):
            is_swapped = id(module._parameters) in swapped or id(module._buffers) in swapped
            known = None if is_swapped else self._entries.get(id(module))
            entries[id(module)] = known or self._read(module)
        return type(self)(entries)

    def patched(self, gone: Iterable[nn.Module], come: Iterable[nn.Module]) -> Self:
        """As `updated`, if nothing has changed but that some modules have given way to others."""
        entries = dict(self._entries)
        for module in gone:
            entries.pop(id(module), None)
        entries.update((id(m), self._read(m)) for m in come if m._parameters or m._buffers)
        return type(self)(entries)

    def lookup(self, model: nn.Module) -> dict[Tensor, Checksum | None]:
        """For each tensor of the model, the checksum of the one that had its place then."""
        known = self._flat()
        return {
            t: known.get((id(m), k))
            for m in tensor_owners(model)
            for k, t in own_tensors(m).items()
        }

    @property
    def parameter_count(self) -> int:
        entries = (entry for each in self._entries.values() for entry in each.values())
        shapes = {entry.tensor_id: entry.checksum.shape for entry in entries if entry.is_parameter}
        return sum(torch.Size(shape).numel() for shape in shapes.values())

    def matches(self, other: Self) -> bool:
        return self._entries == other._entries or self._flat() == other._flat()

    def _read(self, module: nn.Module) -> dict[str, _Entry]:
        known, own = self._entries.get(id(module), {}), {}
        for store in (module._parameters, module._buffers):
            for name, tensor in store.items():
                if tensor is not None:
                    if not ((entry := known.get(name)) and entry.seems_current(tensor)):
                        is_parameter = store is module._parameters
                        entry = _Entry(
                            checksum(tensor), id(tensor), version_of(tensor), is_parameter
                        )
                    own[name] = entry
        return own

    def _flat(self) -> dict[tuple[int, str], Checksum]:
        modules = self._entries.items()
        return {(key, name): e.checksum for key, each in modules for name, e in each.items()}
