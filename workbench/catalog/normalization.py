"""The kinds for normalisation layers."""

from typing import Any

from torch import Tensor, nn

from workbench.catalog.layer import Layer
from workbench.catalog.registry import has_bias, register

Dims = int | tuple[int, ...]


class Normalize(Layer):
    """Scales to unit p-norm along an axis."""

    def __init__(self, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12) -> None:
        super().__init__()
        self.p, self.dim, self.eps = p, dim, eps

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, self.p, self.dim, self.eps)  # type: ignore[arg-type]


def _wants_bias(module: Any) -> bool:
    """A norm without weights has no bias whatever it was asked, so report the default."""
    return has_bias(module) or getattr(module, "weight", True) is None


def _norm(name: str, cls: type[nn.Module], example: dict[str, Any], **fields: Any) -> None:
    register(name, cls, "normalization", example=example, read={"bias": _wants_bias}, **fields)


_FEATURES = {"num_features": 3}

for axes in (1, 2, 3):
    inputs = [(2, 3, *[3] * axes)]
    for name in (f"BatchNorm{axes}d", f"InstanceNorm{axes}d"):
        _norm(name.lower(), getattr(nn, name), _FEATURES, inputs=inputs, reads=("num_features", 1))
        _norm(f"lazy{name.lower()}", getattr(nn, f"Lazy{name}"), {}, inputs=inputs)

_norm("syncbatchnorm", nn.SyncBatchNorm, _FEATURES, inputs=[(2, 3)], reads=("num_features", 1))
_norm("layernorm", nn.LayerNorm, {"normalized_shape": (4,)}, reads=("normalized_shape", -1))
_norm("rmsnorm", nn.RMSNorm, {"normalized_shape": (4,)}, reads=("normalized_shape", -1))
_norm(
    "groupnorm",
    nn.GroupNorm,
    {"num_groups": 2, "num_channels": 4},
    inputs=[(2, 4, 3)],
    reads=("num_channels", 1),
)
_norm("localnorm", nn.LocalResponseNorm, {"size": 3}, inputs=[(2, 4, 3)])
_norm("crossmap2d", nn.CrossMapLRN2d, {"size": 3}, inputs=[(2, 4, 3, 3)])
_norm("normalize", Normalize, {}, equivalent="torch.nn.functional.normalize")
