"""The kinds that change an image's resolution."""

from torch import Tensor, nn

from workbench.catalog.layer import Layer
from workbench.catalog.registry import register


class Interpolate(Layer):
    """Resamples the spatial axes to a `size`, or by a `scale_factor`."""

    def __init__(
        self,
        size: int | tuple[int, ...] | None = None,
        scale_factor: float | tuple[float, ...] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
        antialias: bool = False,
    ) -> None:
        super().__init__()
        if (size is None) == (scale_factor is None):
            raise ValueError("give either size or scale_factor")
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.antialias = align_corners, antialias
        self.recompute_scale_factor = recompute_scale_factor

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.interpolate(
            x,
            self.size,
            self.scale_factor,
            self.mode,
            self.align_corners,
            self.recompute_scale_factor,
            self.antialias,
        )


_MODES = ("nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear", "area")

for cls in (nn.Upsample, nn.UpsamplingNearest2d, nn.UpsamplingBilinear2d, Interpolate):
    register(
        cls.__name__.lower(),
        cls,
        "resize",
        equivalent="torch.nn.functional.interpolate" * (cls is Interpolate),
        example={"scale_factor": 2.0},
        inputs=[(2, 3, 2, 2)],
        choices={"mode": _MODES},
    )

_IMAGE = [(2, 4, 2, 2)]
register("pixelshuffle", nn.PixelShuffle, "resize", example={"upscale_factor": 2}, inputs=_IMAGE)
register(
    "pixelunshuffle", nn.PixelUnshuffle, "resize", example={"downscale_factor": 2}, inputs=_IMAGE
)
