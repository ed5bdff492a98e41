"""Tells the spatial axes of a row's output from its channels."""

from torch import Tensor

from workbench.analysis.capture import CapturedPass
from workbench.model.nested import tensors_in
from workbench.rows.row import is_within

# A class token, a distillation token and registers.
_EXTRA_TOKENS = 9


def main_tensor(value: object) -> Tensor | None:
    """The first floating-point tensor in a value that is not a scalar."""
    return next((t for t in tensors_in(value) if t.is_floating_point() and t.ndim), None)


class SpatialAxes:
    """Infers the layout of outputs from the input's shape and from rows whose layout is known."""

    def __init__(self, result: CapturedPass) -> None:
        inputs = [t for t in tensors_in(result.input.value) if t.ndim and not t.is_nested]
        # Samples × channels × height × width.
        self.pictures = next((_channels_first(t) for t in inputs if t.ndim == 4), None)
        first = inputs[:1] if self.pictures is None else [self.pictures]
        self.samples = len(first[0]) if first else 0
        self._attentions = {attention.row for attention in result.attentions}
        self._modules = result.modules
        # The outputs of kinds such as conv1d and maxpool2d, which have their channels first.
        self._known = [
            tuple(tensor.shape[1:])
            for path, calls in result.calls.items()
            if _has_channels_first(result.modules[path])
            for call in calls
            if (tensor := main_tensor(call.value)) is not None and not tensor.is_nested
        ]

    def fold(self, path: str, sample: Tensor) -> Tensor | None:
        """One sample of a row's output as channels × height × width, or channels × length."""
        shape = tuple(sample.shape)
        if len(shape) not in (2, 3):
            return None
        last = self._modules[path] in ("linear", "layernorm", "rmsnorm")
        if shape in self._known and not last:
            return sample
        if len(shape) == 2 and (grid := self._token_grid(shape[0])):
            return sample[-grid[0] * grid[1] :].T.reshape(-1, *grid)
        if len(shape) == 3:
            if any(path != row and is_within(path, row) for row in self._attentions) and not last:
                return None  # Heads × queries × keys can pass for a square picture.
            if self._fits(*shape[1:]) and not last:
                return sample
            if self._fits(*shape[:2]):
                return sample.permute(2, 0, 1)
        # After a concatenation or a functional pool, one of the two is still as it was.
        alike = (known for known in self._known if len(known) == len(shape) and not last)
        return sample if any(k[0] == shape[0] or k[1:] == shape[1:] for k in alike) else None

    def _fits(self, height: int, width: int) -> bool:
        """Whether a grid has the picture's proportions, give or take rounding."""
        if self.pictures is None:
            return False
        full_height, full_width = self.pictures.shape[2:]
        error = abs(height * full_width - width * full_height)
        return error < max(full_height, full_width) or any(
            known[1:] == (height, width) for known in self._known
        )

    def _token_grid(self, tokens: int) -> tuple[int, int] | None:
        """The height and width of the grid of patches that so many tokens cover."""
        if self.pictures is None:
            return None
        height, width = self.pictures.shape[2:]
        # A convolution usually cuts the patches, and later stages may merge them in fours.
        cut = [known[1:] for known in self._known if len(known) == 3]
        merged = [(-(-h // n), -(-w // n)) for n in (2, 4, 8) for h, w in cut]
        sides = [side for side in range(1, height + 1) if height % side == 0 == width % side]
        squares = [] if cut else [(height // side, width // side) for side in sides]
        for grids in (cut, merged, squares):
            fitting = [(h, w) for h, w in grids if 0 <= tokens - h * w <= min(_EXTRA_TOKENS, h * w)]
            if fitting:
                return max(fitting)
        return None


def _has_channels_first(module: str) -> bool:
    return "." not in module and module.endswith(("1d", "2d"))


def _channels_first(pictures: Tensor) -> Tensor:
    is_last = pictures.shape[3] in (1, 3, 4) and pictures.shape[1] > 4
    return pictures.permute(0, 3, 1, 2) if is_last else pictures
