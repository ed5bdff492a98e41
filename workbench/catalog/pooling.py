from torch import nn

from workbench.catalog.registry import register

for axes in (1, 2, 3):
    shape = (2, 3, *[6] * axes)
    for how in ("Max", "Avg"):
        register(
            f"{how.lower()}pool{axes}d",
            getattr(nn, f"{how}Pool{axes}d"),
            "pooling",
            example={"kernel_size": 2},
            input_shape=shape,
            axes=axes,
            follows={"stride": "kernel_size"},
        )
        register(
            f"adapt{how.lower()}{axes}d",
            getattr(nn, f"Adaptive{how}Pool{axes}d"),
            "pooling",
            example={"output_size": 2},
            input_shape=shape,
            axes=axes,
        )
