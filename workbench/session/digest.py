"""A model's state as a few numbers, which tell whether an earlier figure still describes it.

They go by value. A write through `.data` changes them, and undoing an edit brings them back.
"""

from collections.abc import Hashable, Mapping
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor, nn

from workbench.conventions import is_config_class
from workbench.editing.checksums import Checksums, checksum
from workbench.execution.calls import module_paths
from workbench.execution.classes import plain
from workbench.model.lock import model_lock
from workbench.model.read import unwrap
from workbench.model.weights import own_tensors

_BOOKKEEPING = {*vars(nn.Module()), "_compiled_call_impl"}
# How far into nested containers a value is described.
_DEPTH = 4


class Digest(NamedTuple):
    """Hashes of a model at one moment. They keep nothing alive, and hold only in this process."""

    # The modules' paths, classes, attributes and forward hooks.
    rows: int
    # The values of the parameters and buffers.
    weights: int
    # Which modules are in train mode, and which parameters are frozen.
    modes: int

    @property
    def in_eval(self) -> tuple[int, int]:
        """All that the model's output in eval mode depends on."""
        return self.rows, self.weights


@model_lock()
def digest_of(model: nn.Module, checksums: Checksums | None = None) -> Digest:
    """This reads every weight, unless the model's present `checksums` are given."""
    known = (checksums or Checksums({}).updated(model)).lookup(model)
    rows, weights, modes = [], [], []
    for path, module in module_paths(unwrap(model)):
        attributes = {name: v for name, v in vars(module).items() if name not in _BOOKKEEPING}
        hooks = *module._forward_pre_hooks, *module._forward_hooks
        rows.append((path, type(module), hooks, described(attributes)))
        tensors = own_tensors(module)
        weights.append(frozenset((name, known.get(t)) for name, t in tensors.items()))
        modes.append((module.training, *(t.requires_grad for t in tensors.values())))
    return Digest(hash(tuple(rows)), hash(tuple(filter(None, weights))), hash(tuple(modes)))


class DigestReader:
    """Reads a model's digest again and again, and skips the tensors that show no sign of a change.

    Only a write to a part of a large tensor that bypasses its version counter shows none.
    """

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Read every weight next time, since the user's code may have written anywhere."""
        self._checksums = Checksums({})

    @model_lock()
    def read(self, model: nn.Module, *, thorough: bool = False) -> Digest:
        if thorough:
            self.forget()
        self._checksums = self._checksums.updated(model)
        return digest_of(model, self._checksums)


def described(value: Any, depth: int = _DEPTH) -> Hashable:
    """Numbers, text, tensors, tables and configs by their contents, and all else by identity."""
    cls: Any = type(value)  # `isinstance` would fail on a weak proxy whose object is gone.
    if issubclass(cls, int | float | complex | str | bytes | NoneType):
        return repr(value)  # The hashes of -1 and -2 are equal.
    if issubclass(cls, Tensor):
        return checksum(plain(value))
    if issubclass(cls, np.ndarray | np.generic):
        return value.shape, hash(value.tobytes())
    if issubclass(cls, pd.DataFrame | pd.Series):
        return described(pd.util.hash_pandas_object(value, categorize=False).to_numpy())
    if depth and issubclass(cls, list | tuple):
        return tuple(described(item, depth - 1) for item in value)
    if depth and issubclass(cls, Mapping):
        return frozenset((key, described(item, depth - 1)) for key, item in value.items())
    if depth and is_config_class(cls) and hasattr(value, "__dict__"):
        return described(vars(value), depth)
    return cls, id(value)
