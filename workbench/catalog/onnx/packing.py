"""Copies of weights in oneDNN's layout, which are made again whenever a weight has changed.

A version counter misses writes through `.data` or NumPy, and reading a weight to compare it takes
as long as a small product with it. Torch's copy-on-write flag sees every write at no cost.
"""

import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn

from workbench import _torch

# A new object each time that a storage is flagged, since several graphs may share one weight.
_EPOCHS: WeakKeyDictionary[UntypedStorage, object] = WeakKeyDictionary()
_FLAGGING = threading.Lock()


def stamp_of(weight: Tensor) -> tuple[Any, ...] | None:
    """Equal from call to call only if the values are. None if a write could go unseen."""
    if type(weight) is not nn.Parameter:  # Such as a weight that is computed in each pass.
        return None
    storage = weight.untyped_storage()
    if not (_torch.is_copy_on_write(weight) and (epoch := _EPOCHS.get(storage))):
        with _FLAGGING:
            # In this order, no other thread sees the new flag with the old epoch.
            epoch = _EPOCHS[storage] = object()
            if not _torch.flag_copy_on_write(weight):
                return None
    return epoch, _torch.version_of(weight), weight.shape, weight.stride(), weight.storage_offset()


class PackedWeight:
    """The weight of a convolution, or those of products with one input, as oneDNN lays them out."""

    def __init__(self) -> None:
        self._probe = torch.empty(0, device="cpu")
        # What the weight was known by, and its copy. They change together, for other threads.
        self._kept: tuple[Any, Tensor] = None, self._probe

    def convolve(self, window: tuple[Any, ...], x: Tensor, weight: Tensor, bias: Any) -> Tensor:
        def pack() -> Tensor:
            return _torch.onednn_pack(weight.detach().contiguous(), *window, x.shape)

        # oneDNN cannot convolve with a plain weight, so one without a stamp is compared.
        packed = self._current(stamp_of(weight) or self._fingerprint(weight), pack)
        x = x.contiguous(memory_format=torch.channels_last)
        return _torch.onednn_conv(x, packed, _dense(bias), window)

    def multiply(
        self, is_transposed: bool, gelu: bool, x: Tensor, *tensors: Any
    ) -> tuple[Tensor, ...]:
        """As `multiply`, but with one call of the kernel for all the weights."""
        weights, biases = tensors[::2], tensors[1::2]
        if not all(stamps := list(map(stamp_of, weights))):
            return multiply(is_transposed, gelu, x, *tensors)

        def pack() -> Tensor:
            rows = [weight if is_transposed else weight.T for weight in weights]
            return _torch.onednn_pack(torch.cat(rows), 16)  # That layout suits any batch size.

        packed = self._current(stamps, pack)
        if len(weights) == 1:
            return (_torch.onednn_linear(x, packed, _dense(*biases), gelu=gelu),)
        bias = None if biases[0] is None else torch.cat(biases)
        sizes = [weight.shape[not is_transposed] for weight in weights]
        return _torch.onednn_linear(x, packed, bias, gelu=gelu).split_with_sizes(sizes, -1)

    def _current(self, key: Any, pack: Callable[[], Tensor]) -> Tensor:
        known, packed = self._kept
        if known != key:
            self._kept = key, (packed := pack())
        return packed

    def _fingerprint(self, weight: Tensor) -> tuple[Any, ...]:
        """A product with a fixed random vector, which misses no change beyond rounding."""
        rows = weight.flatten(1)
        if len(self._probe) != rows.shape[1]:
            self._probe = 1 + rows.new_empty(rows.shape[1]).uniform_(generator=torch.Generator())
        return weight.shape, (rows @ self._probe).tolist()


def multiply(is_transposed: bool, gelu: bool, x: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
    """The products of `x` with plain weights. Among the `tensors`, each is followed by its bias."""
    return tuple(
        _torch.onednn_linear(x, weight if is_transposed else weight.T, _dense(bias), gelu=gelu)
        for weight, bias in zip(tensors[::2], tensors[1::2], strict=True)
    )


def _dense(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.contiguous()
