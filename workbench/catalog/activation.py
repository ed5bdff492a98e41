"""The kinds for torch's activation functions."""

from typing import Any

from torch import nn

from workbench.catalog.registry import register

_FIELDS: dict[str, dict[str, Any]] = {
    "GELU": {"choices": {"approximate": ("none", "tanh")}},
    "RReLU": {"deterministic": False},
    "Softmax2d": {"inputs": [(2, 3, 2, 2)]},
    "Threshold": {"example": {"threshold": 0.1, "value": 0.0}},
    **{name: {"example": {"dim": 1}} for name in ("Softmax", "LogSoftmax", "Softmin")},
}

for name in sorted(nn.modules.activation.__all__, key=str.lower):
    if name != "MultiheadAttention":
        register(name.lower(), getattr(nn, name), "activation", **_FIELDS.get(name, {}))
