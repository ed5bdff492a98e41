"""Kinds that rearrange a tensor. Sizes and axes include the batch axis."""

from typing import Any

import torch
from torch import Tensor, nn

from workbench.catalog.layer import Layer
from workbench.catalog.registry import register

Sizes = int | tuple[int, ...]


def _several(sizes: Sizes) -> tuple[int, ...]:
    return (sizes,) if isinstance(sizes, int) else tuple(sizes)


class PassThrough(Layer):
    """An identity that returns its first input, and ignores any others."""

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        return next(iter((*inputs, *named.values())))


class Reshape(Layer):
    """Gives the input this `shape`, in which one size may be -1."""

    def __init__(self, shape: Sizes) -> None:
        super().__init__()
        self.shape = _several(shape)

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(self.shape)


class Expand(Layer):
    """Repeats axes of size 1 up to `size`, without copying. -1 keeps a size."""

    def __init__(self, size: Sizes) -> None:
        super().__init__()
        self.size = _several(size)

    def forward(self, x: Tensor) -> Tensor:
        return x.expand(self.size)


class Permute(Layer):
    """Puts the axes in the order `dims`."""

    def __init__(self, dims: Sizes) -> None:
        super().__init__()
        self.dims = _several(dims)

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self.dims)


class Transpose(Layer):
    """Swaps two axes, by default the last two."""

    def __init__(self, dim0: int = -2, dim1: int = -1) -> None:
        super().__init__()
        self.dim0, self.dim1 = dim0, dim1

    def forward(self, x: Tensor) -> Tensor:
        return x.transpose(self.dim0, self.dim1)


class Squeeze(Layer):
    """Removes the axes of size 1 among `dim`, or all such axes."""

    def __init__(self, dim: Sizes | None = None, inplace: bool = False) -> None:
        super().__init__()
        self.dim, self.inplace = dim, inplace

    def forward(self, x: Tensor) -> Tensor:
        squeeze = x.squeeze_ if self.inplace else x.squeeze
        return squeeze() if self.dim is None else squeeze(self.dim)


class Unsqueeze(Layer):
    """Inserts an axis of size 1 at `dim`."""

    def __init__(self, dim: int, inplace: bool = False) -> None:
        super().__init__()
        self.dim, self.inplace = dim, inplace

    def forward(self, x: Tensor) -> Tensor:
        return x.unsqueeze_(self.dim) if self.inplace else x.unsqueeze(self.dim)


class Select(Layer):
    """Takes the slice at `index` along `dim`, and removes that axis."""

    def __init__(self, dim: int, index: int) -> None:
        super().__init__()
        self.dim, self.index = dim, index

    def forward(self, x: Tensor) -> Tensor:
        return x.select(self.dim, self.index)


class IndexSelect(Layer):
    """Takes the entries at `index` along `dim`."""

    ind: Tensor

    def __init__(self, dim: int, index: Sizes) -> None:
        super().__init__()
        self.dim, self.index = dim, index
        self.register_buffer("ind", torch.tensor(index, dtype=torch.int64))

    def forward(self, x: Tensor) -> Tensor:
        return x.index_select(self.dim, self.ind)


def _function(cls: type[nn.Module], function: str, example: dict[str, Any], **fields: Any) -> None:
    name = cls.__name__.lower()
    register(name, cls, "shape", equivalent=function, example=example, inputs=[(2, 1, 4)], **fields)


_function(Reshape, "torch.reshape", {"shape": (-1, 2, 2)})
_function(Expand, "torch.Tensor.expand", {"size": (-1, 3, -1)})
_function(Permute, "torch.permute", {"dims": (0, 2, 1)})
_function(Transpose, "torch.transpose", {"dim0": 0, "dim1": 2})
_function(Squeeze, "torch.squeeze", {"dim": 1})
_function(Unsqueeze, "torch.unsqueeze", {"dim": 1})
_function(Select, "torch.select", {"dim": 2, "index": -1})
_function(
    IndexSelect,
    "torch.index_select",
    {"dim": 2, "index": (0, 2)},
    read={"index": lambda module: module.index if module.ind.is_meta else module.ind},
    constant_buffers=True,
)

_IMAGE, _WINDOW = [(2, 4, 3, 3)], {"kernel_size": 2}
register("identity", nn.Identity, "shape")
register("passthrough", PassThrough, "shape")
register("flatten", nn.Flatten, "shape", inputs=_IMAGE)
register("unflatten", nn.Unflatten, "shape", example={"dim": 1, "unflattened_size": (2, 2)})
register("channelshuffle", nn.ChannelShuffle, "shape", example={"groups": 2}, inputs=_IMAGE)
register("unfold", nn.Unfold, "shape", example=_WINDOW, inputs=_IMAGE, axes=2)
register("fold", nn.Fold, "shape", example={"output_size": 3} | _WINDOW, inputs=[(2, 8, 4)], axes=2)
