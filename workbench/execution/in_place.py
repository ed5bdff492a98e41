"""Lets a patch reach the tensor that a call changes in place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from workbench._torch import version_of
from workbench.execution.observers import RowCall


def is_in_place(name: str) -> bool:
    """Whether a torch function of this name writes to its first argument."""
    return name.startswith(("__i", "__set")) or name.removesuffix("__").endswith("_")


class InPlaceCall:
    """Runs such a call on a copy, and then writes its patched result to the tensor itself.

    The forward may ignore the result, as in `x.relu_()`. Without the copy, the second write would
    spoil the result that autograd has saved.
    """

    def __init__(self, call: RowCall, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        if call.operation is None:
            writes = getattr(call.module, "inplace", False) is True
        else:
            name = getattr(function, "__name__", "").partition(".")[0]
            writes = is_in_place(name) or call.operation.name == "setitem" or kwargs.get("inplace")
        has_out = call.operation is not None and "out" in kwargs
        target = kwargs["out"] if has_out else args[0] if writes and args else None
        self.args, self.kwargs, self._target = args, kwargs, None
        if isinstance(target, Tensor):
            # A call such as `squeeze_` has to change the very tensor, and saves nothing.
            self._copy = target if call.operation and call.operation.is_reshape else target.clone()
            self._target, self._version = target, version_of(self._copy)
            if has_out:
                self.kwargs = kwargs | {"out": self._copy}
            else:
                self.args = (self._copy, *args[1:])

    def patched(self, patch: Callable[[Any], Any], output: Any) -> Any:
        if self._target is None or output is not self._copy:
            return patch(output)
        # A dropout in eval mode writes nothing. Below autograd, versions are not counted.
        is_written = version_of(output) > self._version or not torch.is_grad_enabled()
        new = patch(output)
        fits = isinstance(new, Tensor) and new.shape == self._target.shape
        return self._target.copy_(new) if is_written and fits else new
