"""The kinds for torch's linear and bilinear layers."""

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from workbench.catalog.registry import has_bias, register

register(
    "linear",
    nn.Linear,
    "linear",
    example={"in_features": 4, "out_features": 3},
    read={"bias": has_bias},
    reads=("in_features", -1),
    variants=(NonDynamicallyQuantizableLinear,),  # Attention's `out_proj`.
)
register(
    "lazylinear", nn.LazyLinear, "linear", example={"out_features": 3}, read={"bias": has_bias}
)
register(
    "bilinear",
    nn.Bilinear,
    "linear",
    example={"in1_features": 4, "in2_features": 5, "out_features": 3},
    inputs=[(2, 4), (2, 5)],
    read={"bias": has_bias},
)
