"""The kinds for dropout and stochastic depth."""

from typing import Any

from torch import Tensor, nn

from workbench.catalog.layer import Layer
from workbench.catalog.registry import register


class DropPath(Layer):
    """In training, zeroes each whole sample with probability `p` and scales up the others."""

    def __init__(self, p: float = 0.0) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise ValueError(f"p must be between 0 and 1, but is {p}")
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return x
        ones = x.new_ones((len(x), *[1] * (x.ndim - 1)))
        return x * nn.functional.dropout(ones, self.p)


_FIELDS: dict[str, Any] = {"example": {"p": 0.2}, "deterministic": False}

register("drop", nn.Dropout, "dropout", **_FIELDS)
for axes in (1, 2, 3):
    cls = getattr(nn, f"Dropout{axes}d")
    register(f"drop{axes}d", cls, "dropout", **_FIELDS, inputs=[(2, 3, *[2] * axes)])
register("adrop", nn.AlphaDropout, "dropout", **_FIELDS)
register("fadrop", nn.FeatureAlphaDropout, "dropout", **_FIELDS, inputs=[(2, 3, 2, 2)])
register("droppath", DropPath, "dropout", **_FIELDS)
