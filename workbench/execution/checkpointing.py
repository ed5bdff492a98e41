"""Runs gradient checkpoints so that their rows can be observed and patched."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from workbench import _torch


@contextmanager
def plain_checkpoints() -> Iterator[None]:
    """Run this thread's checkpointed functions only once, since a second run is not patched."""
    with non_reentrant_checkpoints(), _torch.no_recomputation():
        yield


@contextmanager
def non_reentrant_checkpoints() -> Iterator[None]:
    """Run this thread's reentrant checkpoints as non-reentrant ones, with the same gradients.

    A reentrant checkpoint runs its forward pass without autograd, so no gradient would come back
    to the outputs that a capture has seen.
    """
    thread, reentrant = threading.get_ident(), CheckpointFunction.apply
    replaced = vars(CheckpointFunction).get("apply")

    def apply(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        # Without such an input the user's own pass gets no gradients here, and so must ours.
        is_differentiable = any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
        if threading.get_ident() != thread or not is_differentiable:
            return reentrant(function, preserve_rng_state, *args)
        return checkpoint(
            function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state
        )

    CheckpointFunction.apply = staticmethod(apply)
    try:
        yield
    finally:
        if replaced is None:
            del CheckpointFunction.apply
        else:
            CheckpointFunction.apply = replaced
