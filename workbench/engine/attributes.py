"""Copies modules' plain attributes, so that a copy never points back into its original."""

import copy
import weakref
from collections.abc import Mapping, MutableMapping
from typing import Any

from torch import Tensor

Memo = MutableMapping[int, Any]


def copy_attributes(attributes: Mapping[str, Any], memo: Memo) -> dict[str, Any]:
    """Deep copies. `memo` maps the id of each module and tensor to the one that replaces it."""
    copies = {}
    for name, value in attributes.items():
        _prepare(value, memo, set())
        try:
            copies[name] = copy.deepcopy(value, memo)  # type: ignore[arg-type]
        except TypeError:  # Locks, open files and Python modules exist only once.
            memo.pop(id(value), None)
            copies[name] = value
    return copies


def _prepare(value: Any, memo: Memo, seen: set[int]) -> None:
    """Put into the memo what `deepcopy` would get wrong."""
    if id(value) in memo or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Tensor) and not value.is_leaf:
        memo[id(value)] = value.detach().clone()
    elif isinstance(value, weakref.ref) and id(value()) in memo:
        memo[id(value)] = weakref.ref(memo[id(value())])
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _prepare(item, memo, seen)
