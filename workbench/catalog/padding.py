"""The kinds for padding."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from workbench.catalog.layer import Layer
from workbench.catalog.registry import register, signature_of

PAD_MODES = ("constant", "reflect", "replicate", "circular")
_STYLES = {
    "zeropad": "Zero",
    "reflect": "Reflection",
    "replicate": "Replication",
    "circular": "Circular",
}


class Pad(Layer):
    """Pads by (before, after) pairs, last axis first."""

    def __init__(
        self,
        pad: tuple[int, ...],
        mode: str = "constant",
        value: float = 0.0,
    ) -> None:
        super().__init__()
        self.pad, self.mode, self.value = pad, mode, value

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.pad(x, self.pad, self.mode, self.value or None)


def _padding(name: str, cls: type[nn.Module], axes: int, **fields: Any) -> None:
    fields.setdefault("example", {"padding": 1})
    register(
        f"{name}{axes}d", cls, "padding", inputs=[(2, 3, *[3] * axes)], axes=2 * axes, **fields
    )


register(
    "pad",
    Pad,
    "padding",
    equivalent="torch.nn.functional.pad",
    example={"pad": (1, 2)},
    choices={"mode": PAD_MODES},
)

for axes in (1, 2, 3):
    cls = getattr(nn, f"ConstantPad{axes}d")
    # A table has a default for `value`, which torch lacks.
    with_default = {"signature": signature_of(cls, value=0.0), "make": partial(cls, value=0.0)}
    _padding("pad", cls, axes, example={"padding": 1, "value": 0.5}, **with_default)
    for name, style in _STYLES.items():
        _padding(name, getattr(nn, f"{style}Pad{axes}d"), axes)
