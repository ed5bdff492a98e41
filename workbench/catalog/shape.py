from torch import nn

from workbench.catalog.registry import register

register("identity", nn.Identity, "shape")
register("flatten", nn.Flatten, "shape", input_shape=(2, 3, 4))
register("unflatten", nn.Unflatten, "shape", example={"dim": 1, "unflattened_size": (2, 2)})
register(
    "upsample",
    nn.Upsample,
    "resize",
    example={"scale_factor": 2.0},
    input_shape=(2, 3, 4, 4),
    choices={
        "mode": ("nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear", "area")
    },
)
