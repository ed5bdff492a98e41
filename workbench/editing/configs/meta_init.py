"""Runs a library's constructor without the time and the memory that its weights would take."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from workbench.memory import CPU, SkipMetaInit
from workbench.seeds import keep_random_state

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)
_MAX_REAL_ELEMENTS = 2**16


class _WeightsOnMeta(SkipMetaInit):
    """Makes weights on the meta device. Small tables, such as rotary ones, keep their values."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _FACTORIES:
            blank = func(*args, **{**(kwargs or {}), "device": "meta"})
            if func is torch.empty or blank.numel() > _MAX_REAL_ELEMENTS:
                return blank
        return super().__torch_function__(func, types, args, kwargs)


@contextmanager
def without_weights() -> Iterator[None]:
    """Construct modules with their weights on the meta device, and keep the random state."""
    # Each mode adds to the time of every call that the constructor makes.
    on_cpu = nullcontext() if torch.get_default_device() == CPU else CPU
    with keep_random_state(), on_cpu, _WeightsOnMeta(), warnings.catch_warnings(action="ignore"):
        yield
