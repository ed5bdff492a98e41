"""Compares a value that a constructor has just made with the one that the live module holds."""

import inspect
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from workbench.model.attributes import closed_over
from workbench.rows.options import is_literal, same

_MAX_DEPTH = 12


def equivalent(made: Any, live: Any, live_by_id: Mapping[int, Any], depth: int = 0) -> bool:
    """Whether `made` can stand for `live`.

    `live_by_id` has the live module or tensor for the id of each constructed one that is kept.
    """
    if isinstance(made, nn.Module | Tensor):
        # Values of a loose tensor may have been drawn at random, so they are always written.
        return made is live or live_by_id.get(id(made)) is live
    if same(made, live) or depth > _MAX_DEPTH:
        return True
    if type(made) is not type(live) or is_literal(made) or isinstance(made, type | np.ndarray):
        return False
    if inspect.isfunction(made) and made.__code__ is not live.__code__:
        return False
    ours, theirs = _parts(made), _parts(live)
    if ours is None or theirs is None:
        # What cannot be compared, such as a lock, stays as the constructor makes it.
        by_identity = inspect.getattr_static(type(made), "__eq__") is vars(object)["__eq__"]
        return not callable(made) if by_identity else bool(made == live)
    pairs = zip(ours, theirs, strict=False)
    return len(ours) == len(theirs) and all(
        equivalent(*pair, live_by_id, depth + 1) for pair in pairs
    )


def _parts(value: Any) -> list[Any] | None:
    if isinstance(value, RemovableHandle):
        return []
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isfunction(value):
        return [*closed_over(value), value.__defaults__]
    return [vars(value)] if hasattr(value, "__dict__") else None
