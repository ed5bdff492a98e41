"""Runs a library's constructor without the time and the memory that its weights would take."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from workbench.seeds import random_state

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)
# These go by name, since transformers replaces the functions of `nn.init` while it initialises.
_FILLS = {name for name in vars(nn.init) if name[0] != "_" and name[-1] == "_"}
_FILLS |= {"zero_", "fill_", "erfinv_", "mul_", "add_", "clamp_"}
_MAX_REAL_ELEMENTS = 2**16


class _WeightsOnMeta(TorchFunctionMode):
    """Makes weights on the meta device. Small tables, such as rotary ones, keep their values."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES:
            blank = func(*args, **{**kwargs, "device": "meta"})
            if func is torch.empty or blank.numel() > _MAX_REAL_ELEMENTS:
                return blank
        elif getattr(func, "__name__", None) in _FILLS:
            # These are slow on the meta device, and do nothing there.
            target = args[0] if args else kwargs.get("tensor")
            if isinstance(target, Tensor) and target.is_meta:
                return target
        return func(*args, **kwargs)


@contextmanager
def without_weights() -> Iterator[None]:
    """Construct modules with their weights on the meta device, and keep the random state."""
    rewind = random_state([])
    try:
        with torch.device("cpu"), _WeightsOnMeta(), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        rewind()
