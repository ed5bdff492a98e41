"""Sizes of tensors that may hold a mask, NaN, or values at the ends of their range."""

import math

import torch
from torch import Tensor

# From this size on, a value is a mask's stand-in for infinity.
MASKED = 1e30


def usual_sizes(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The size of each value, with 0 for a mask's or a NaN, and which values are neither."""
    size = tensor.abs()
    is_usual = size < MASKED
    return size.where(is_usual, 0), is_usual


def is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.is_nested:
        return True
    return bool((tensor._values() if tensor.is_sparse else tensor).isfinite().all())


def norm(tensor: Tensor) -> float:
    """Scaled first, since the squares of what vanishes or explodes leave float32's range."""
    values = (tensor.coalesce().values() if tensor.is_sparse else tensor).detach().abs()
    largest = values.amax().item() if values.numel() else 0.0
    if not 0 < largest < math.inf:
        return largest
    return largest * float(torch.linalg.vector_norm((values / largest).float()))
