"""The kinds for padding."""

from torch import Tensor, nn

from workbench.catalog.layer import Layer
from workbench.catalog.registry import register

PAD_MODES = ("constant", "reflect", "replicate", "circular")


class Pad(Layer):
    """Pads by (before, after) pairs, last axis first."""

    def __init__(self, pad: tuple[int, ...], mode: str = "constant", value: float = 0.0) -> None:
        super().__init__()
        self.pad, self.mode, self.value = pad, mode, value

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.pad(x, self.pad, self.mode, self.value or None)


def _constant(padding: int | tuple[int, ...], value: float = 0.0) -> None:
    """The signature of constant padding, with the default for `value` that torch lacks."""


register(
    "pad",
    Pad,
    "padding",
    equivalent="torch.nn.functional.pad",
    example={"pad": (1, 2)},
    choices={"mode": PAD_MODES},
)

for axes in (1, 2, 3):
    inputs = [(2, 3, *[3] * axes)]
    cls = getattr(nn, f"ConstantPad{axes}d")
    register(
        f"pad{axes}d",
        cls,
        "padding",
        example={"padding": 1, "value": 0.5},
        inputs=inputs,
        signature=_constant,
        make=lambda padding, value=0.0, cls=cls: cls(padding, value),
        axes=2 * axes,
    )
    styles = {
        "zeropad": "Zero",
        "reflect": "Reflection",
        "replicate": "Replication",
        "circular": "Circular",
    }
    for name, style in styles.items():
        cls = getattr(nn, f"{style}Pad{axes}d")
        register(
            f"{name}{axes}d", cls, "padding", example={"padding": 1}, inputs=inputs, axes=2 * axes
        )
