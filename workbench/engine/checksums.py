"""Checksums of a model's tensors, which tell whether it has been trained since.

A tensor's version counter cannot tell that: fused optimisers and writes to `.data` bypass it.
"""

import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

# A tensor of up to so many bytes is its own checksum. A larger one is summed on its device.
_SMALL = 2**14
_TAIL = 256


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


def checksum(tensor: Tensor, known: Checksum | None = None) -> Checksum:
    """`known` is an earlier one, which spares reading a large tensor whose tail is the same."""
    if not has_plain_values(tensor):
        shape = (0,) if is_lazy(tensor) or tensor.is_nested else tensor.shape
        return Checksum(shape, tensor.dtype, b"", _write_count(tensor))
    is_small = tensor.nbytes <= _SMALL
    tail = _bytes(tensor if is_small else _tail(tensor.data))
    if known and known[:3] == (tensor.shape, tensor.dtype, tail):
        return known
    return Checksum(tensor.shape, tensor.dtype, tail, None if is_small else _digest(tensor))


def _tail(tensor: Tensor) -> Tensor:
    return (tensor if tensor.is_contiguous() else tensor[-1]).reshape(-1)[-_TAIL:]


def _bytes(tensor: Tensor) -> bytes:
    is_known_to_numpy = tensor.dtype in (torch.float32, torch.int64)
    return (tensor if is_known_to_numpy else as_bytes(tensor)).numpy(force=True).tobytes()


def _digest(tensor: Tensor) -> int:
    """The sum notices a change of any element, and the sample a change of their order."""
    data = as_bytes(tensor)
    is_aligned = len(data) % 8 == 0 and data.storage_offset() % 8 == 0
    words = (data if is_aligned else nn.functional.pad(data, (0, -len(data) % 8))).view(torch.int64)
    return int(words.sum()) << 32 | zlib.crc32(_bytes(words[:: len(data) // _SMALL | 1]))


def _write_count(tensor: Tensor) -> int:
    return 0 if is_lazy(tensor) or tensor.is_inference() else tensor._version


class _Entry(NamedTuple):
    """A tensor's checksum, and what tells cheaply that it is out of date."""

    checksum: Checksum
    tensor_id: int
    writes: int
    is_parameter: bool


class Checksums:
    """Those of a model's parameters and buffers at one moment. It keeps none of them alive."""

    def __init__(self, entries: dict[int, dict[str, _Entry]]) -> None:
        # By a module's id and a tensor's name, since moving a model replaces its buffers.
        self._entries = entries

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        return cls({}).updated(model)

    def updated(self, model: nn.Module) -> Self:
        """Those of the model as it is now. It skips large tensors that seem unchanged."""
        entries: dict[int, dict[str, _Entry]] = {}
        for module, name, tensor in _tensors(model):
            known, stamp = self._entry(module, name), (id(tensor), _write_count(tensor))
            found = checksum(tensor, known.checksum if known and known[1:3] == stamp else None)
            entry = _Entry(found, *stamp, name in module._parameters)
            entries.setdefault(id(module), {})[name] = entry
        return type(self)(entries)

    def patched(self, part: nn.Module, gone: Iterable[nn.Module]) -> Self | None:
        """As `updated`, after an edit of one part. None if something else has changed that too."""
        entries, news = dict(self._entries), self.updated(part)._entries
        for module in (*gone, *part.modules()):
            for name, old in entries.pop(id(module), {}).items():
                new = news.get(id(module), {}).get(name)
                if new and new.tensor_id == old.tensor_id and new.checksum != old.checksum:
                    return None
        return type(self)(entries | news)

    def lookup(self, model: nn.Module) -> dict[Tensor, Checksum | None]:
        """For each of today's tensors, the checksum of the one that had its place."""
        return {
            tensor: entry.checksum if (entry := self._entry(module, name)) else None
            for module, name, tensor in _tensors(model)
        }

    @property
    def parameter_count(self) -> int:
        entries = (entry for each in self._entries.values() for entry in each.values())
        shapes = {entry.tensor_id: entry.checksum.shape for entry in entries if entry.is_parameter}
        return sum(torch.Size(shape).numel() for shape in shapes.values())

    def matches(self, other: Self) -> bool:
        return self is other or self._flat() == other._flat()

    def _entry(self, module: nn.Module, name: str) -> _Entry | None:
        return self._entries.get(id(module), {}).get(name)

    def _flat(self) -> dict[tuple[int, str], Checksum]:
        modules = self._entries.items()
        return {(key, name): e.checksum for key, each in modules for name, e in each.items()}


def _tensors(model: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    for module in model.modules():
        for store in filter(None, (module._parameters, module._buffers)):
            yield from ((module, name, t) for name, t in store.items() if t is not None)
