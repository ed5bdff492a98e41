"""Normalisation and augmentation of images. The random layers stay random in eval mode."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from workbench.catalog.holders import as_tensor
from workbench.catalog.layer import Layer
from workbench.catalog.option import to_python_value
from workbench.catalog.padding import PAD_MODES
from workbench.catalog.registry import register


class ZScore(Layer):
    """`(x - mean) / std`. Statistics with one axis are per channel, for images."""

    mean: Tensor
    stddev: Tensor

    def __init__(self, mean: Any, std: Any, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace
        self.given = {"mean": mean, "stddev": std}
        for name, values in self.given.items():
            self.register_buffer(name, as_tensor(name, values, real=True))

    def forward(self, x: Tensor) -> Tensor:
        both = self.mean, self.stddev
        mean, std = (t.view(-1, 1, 1) if t.ndim == 1 else t for t in both)
        return x.sub_(mean).div_(std) if self.inplace else (x - mean) / std


def _statistic(module: ZScore, name: str) -> Any:
    """The mean or std as it was typed, unless its buffer has changed since.

    Reading the buffer would turn 0.4 into 0.4000000059.
    """
    given, buffer = module.given[name], module.get_buffer(name)
    unchanged = buffer.is_meta or torch.equal(buffer, as_tensor(name, given, real=True).to(buffer))
    return given if unchanged else buffer


def _per_sample(x: Tensor) -> Tensor:
    """The input with a batch axis, so that one draw serves anything below rank 4."""
    if not 2 <= x.ndim <= 4:
        raise RuntimeError(f"It takes images with 2 to 4 axes, not {x.ndim}.")
    return x.reshape((1,) * (4 - x.ndim) + x.shape)


class RandomCrop(Layer):
    """Pads by (left, right, top, bottom), then takes a random window of each sample."""

    def __init__(
        self,
        size: int | tuple[int, int],
        padding: int | tuple[int, ...] = 0,
        padding_mode: str = "constant",
        value: float = 0.0,
    ) -> None:
        super().__init__()
        self.size, self.padding = size, padding
        self.padding_mode, self.value = padding_mode, value

    def forward(self, x: Tensor) -> Tensor:
        size = (self.size,) * 2 if isinstance(self.size, int) else self.size
        sides = (self.padding,) * 4 if isinstance(self.padding, int) else self.padding
        images = F.pad(_per_sample(x), sides, self.padding_mode, self.value or None)
        for axis, length in zip((2, 3), size, strict=True):
            pixels = images.shape[axis]
            if (slack := pixels - length) < 0:
                raise RuntimeError(f"A crop of {length} does not fit {pixels} pixels.")
            starts = torch.randint(slack + 1, (len(images), 1, 1, 1), device=x.device)
            window = torch.arange(length, device=x.device).view(-1, *[1] * (3 - axis))
            images = images.take_along_dim(starts + window, axis)
        return images.reshape(*x.shape[:-2], *size)


class RandomFlip(Layer):
    """Reverses axis `dim` of each sample with probability `p`."""

    def __init__(self, p: float = 0.5, dim: int = -1) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise ValueError(f"p must be between 0 and 1, but is {p}")
        self.p, self.dim = p, dim

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 4 and self.dim in (0, -4):
            raise RuntimeError("It flips each sample, so dim cannot be the batch axis.")
        flips = torch.rand(len(_per_sample(x)), device=x.device) < self.p
        return torch.where(flips.view(-1, *[1] * (x.ndim - 1)), x.flip(self.dim), x)


_IMAGES = [(2, 3, 4, 4)]

register(
    "zscore",
    ZScore,
    "data",
    example={"mean": (0.5, 0.4, 0.3), "std": (0.2, 0.25, 0.3)},
    inputs=_IMAGES,
    convert={"mean": to_python_value, "std": to_python_value},
    read={"mean": lambda m: _statistic(m, "mean"), "std": lambda m: _statistic(m, "stddev")},
    constant_buffers=True,
)
register(
    "randomcrop",
    RandomCrop,
    "data",
    deterministic=False,
    example={"size": 3, "padding": 1},
    inputs=_IMAGES,
    choices={"padding_mode": PAD_MODES},
)
register("randomflip", RandomFlip, "data", inputs=_IMAGES, deterministic=False)
