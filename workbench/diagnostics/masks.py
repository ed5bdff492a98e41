"""Tells a tensor's ordinary values from NaN and from the huge values of an attention mask."""

from torch import Tensor

# From this size on, a value is a mask's stand-in for infinity.
MASKED = 1e30


def ordinary_magnitudes(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Each value's magnitude, with 0 for a mask's or a NaN, and which values are ordinary."""
    size = tensor.abs()
    is_usual = size < MASKED
    return size.where(is_usual, 0), is_usual
