from torch import nn

from workbench.catalog.registry import register

register("drop", nn.Dropout, "dropout", example={"p": 0.2})

for axes in (1, 2, 3):
    register(
        f"drop{axes}d",
        getattr(nn, f"Dropout{axes}d"),
        "dropout",
        example={"p": 0.2},
        input_shape=(2, 3, *[4] * axes),
    )
