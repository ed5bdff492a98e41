from torch import nn

from workbench.catalog.registry import has_bias, register

for axes in (1, 2, 3):
    for name in (f"Conv{axes}d", f"ConvTranspose{axes}d"):
        register(
            name.lower(),
            getattr(nn, name),
            "convolution",
            example={"in_channels": 3, "out_channels": 4, "kernel_size": 3},
            input_shape=(2, 3, *[6] * axes),
            read={"bias": has_bias},
            axes=axes,
            reads=("in_channels", -1 - axes),
        )
