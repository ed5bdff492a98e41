"""Runs a library's constructor without the time and the memory that its weights would take."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from workbench.execution.seeds import random_state

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)
# By name, since transformers swaps `nn.init`'s functions for its own while it initialises.
_FILLS = {name for name in vars(nn.init) if name[0] != "_" and name[-1] == "_"}
_FILLS |= {"zero_", "fill_", "erfinv_", "mul_", "add_", "clamp_"}
_MOST_ELEMENTS = 2**16


class _WeightsOnMeta(TorchFunctionMode):
    """Unlike `torch.device("meta")`, it leaves small tables, such as rotary ones, their values."""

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
            if func is torch.empty or blank.numel() > _MOST_ELEMENTS:
                return blank
        elif getattr(func, "__name__", None) in _FILLS:
            # These are slow on the meta device, and do nothing there.
            target = args[0] if args else kwargs.get("tensor")
            if isinstance(target, Tensor) and target.is_meta:
                return target
        return func(*args, **kwargs)


@contextmanager
def without_weights() -> Iterator[None]:
    """Modules that are made inside have their weights on the meta device."""
    rewind = random_state([])
    try:
        with torch.device("cpu"), _WeightsOnMeta(), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        rewind()
