"""The kinds for torch's convolutions: plain, transposed and lazy."""

from typing import Any

from torch import nn

from workbench.catalog.option import to_python_value
from workbench.catalog.registry import has_bias, register

_EXAMPLE = {"out_channels": 4, "kernel_size": 3}


def _convolution(name: str, axes: int, **fields: Any) -> None:
    fields |= {"inputs": [(2, 3, *[5] * axes)], "read": {"bias": has_bias}, "axes": axes}
    register(name.lower(), getattr(nn, name), "convolution", **fields)


for axes in (1, 2, 3):
    for name in (f"Conv{axes}d", f"ConvTranspose{axes}d"):
        example = {"in_channels": 3} | _EXAMPLE
        _convolution(name, axes, example=example, reads=("in_channels", -1 - axes))
        # Some of the lazy classes' annotations leave the tuple out.
        _convolution(f"Lazy{name}", axes, example=_EXAMPLE, convert={"dilation": to_python_value})
