from typing import Any

from torch import nn

from workbench.catalog.registry import has_bias, register


def _wants_bias(module: Any) -> bool:
    """A norm without weights has no bias whatever it was asked, so report the default."""
    return has_bias(module) or getattr(module, "weight", True) is None


for axes in (1, 2, 3):
    for name in (f"BatchNorm{axes}d", f"InstanceNorm{axes}d"):
        register(
            name.lower(),
            getattr(nn, name),
            "normalization",
            example={"num_features": 3},
            input_shape=(2, 3, *[4] * axes),
            read={"bias": _wants_bias},
            reads=("num_features", 1),
        )

register(
    "layernorm",
    nn.LayerNorm,
    "normalization",
    example={"normalized_shape": (4,)},
    read={"bias": _wants_bias},
)
register("rmsnorm", nn.RMSNorm, "normalization", example={"normalized_shape": (4,)})
register(
    "groupnorm",
    nn.GroupNorm,
    "normalization",
    example={"num_groups": 2, "num_channels": 4},
    input_shape=(2, 4, 3),
    read={"bias": _wants_bias},
    reads=("num_channels", 1),
)
