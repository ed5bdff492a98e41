"""The kinds for torch's pooling and unpooling layers."""

from typing import Any

from torch import nn

from workbench.catalog.registry import register


def _pool(name: str, stem: str, axes: int, example: dict[str, Any], **fields: Any) -> None:
    fields.setdefault("inputs", [(2, 3, *[4] * axes)])
    cls = getattr(nn, f"{stem}{axes}d")
    register(f"{name}{axes}d", cls, "pooling", example=example, axes=axes, **fields)


_WINDOW = {"kernel_size": 2}
_STRIDE = {"stride": "kernel_size"}

for axes in (1, 2, 3):
    for how in ("Max", "Avg"):
        _pool(f"{how.lower()}pool", f"{how}Pool", axes, _WINDOW, follows=_STRIDE)
        _pool(f"adapt{how.lower()}", f"Adaptive{how}Pool", axes, {"output_size": 2})
    _pool("lppool", "LPPool", axes, {"norm_type": 2.0, **_WINDOW})
    pair = [(2, 3, *[1] * axes)] * 2  # The pooled values, and their indices.
    _pool("maxunpool", "MaxUnpool", axes, _WINDOW, follows=_STRIDE, inputs=pair, index_inputs=(1,))

for axes in (2, 3):
    _pool("fmaxpool", "FractionalMaxPool", axes, {**_WINDOW, "output_size": 2}, deterministic=False)
