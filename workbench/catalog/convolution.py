"""The kinds for torch's convolutions: plain, transposed and lazy."""

from typing import Any

from torch import nn

from workbench.catalog.option import to_python_value
from workbench.catalog.registry import has_bias, register

for axes in (1, 2, 3):
    for name in (f"Conv{axes}d", f"ConvTranspose{axes}d"):
        example = {"out_channels": 4, "kernel_size": 3}
        fields: dict[str, Any] = {
            "inputs": [(2, 3, *[5] * axes)],
            "read": {"bias": has_bias},
            "axes": axes,
        }
        register(
            name.lower(),
            getattr(nn, name),
            "convolution",
            example={"in_channels": 3, **example},
            reads=("in_channels", -1 - axes),
            **fields,
        )
        register(
            f"lazy{name.lower()}",
            getattr(nn, f"Lazy{name}"),
            "convolution",
            example=example,
            convert={
                "dilation": to_python_value
            },  # Some of torch's annotations leave the tuple out.
            **fields,
        )
