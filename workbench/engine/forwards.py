"""Tells from a class's code which children its `forward` can reach, without running it."""

import inspect
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any

from torch import nn

from workbench.catalog.registry import KINDS
from workbench.engine.attributes import closed_over
from workbench.rows.errors import TableError
from workbench.rows.row import Row, join

# With these, code reaches children that it does not name.
_LOOPS = frozenset({"children", "named_children", "modules", "named_modules", "_modules"})
_LOOKUPS = frozenset({"getattr", "get_submodule"})


def require_usable(
    cls: type, path: str, before: Collection[str], now: Sequence[str], *, removals: bool
) -> None:
    """Refuse a change of children that the class's own `forward` would ignore, or fail on."""
    words = _words(cls)
    if not words:
        return
    for name in before if removals else ():
        if name not in now and name in words:
            raise TableError(
                f"{cls.__name__}.forward needs this row, under this name. To make it do nothing, "
                f"replace it by identity: bench.replace({join(path, name)!r}, 'identity').",
                row=join(path, name),
            )
    for position, name in enumerate(now if _names_its_children(cls, before) else ()):
        if name not in before and name not in words:
            neighbour = next((n for n in (*now[:position][::-1], *now) if n in before), None)
            raise TableError(
                f"{cls.__name__}.forward would never call this row. "
                + wrap_advice(join(path, neighbour) if neighbour else path),
                row=join(path, name),
            )


def require_order_matters(parent: Row, path: str) -> None:
    """Refuse to move the row at `path` among siblings that `forward` calls by name."""
    is_container = parent.module in KINDS and KINDS[parent.module].container
    names = [child.name for child in parent.children]
    if parent.cls and not is_container and _names_its_children(parent.cls, names):
        cause = f"{parent.cls.__name__}.forward decides the order, so moving it changes nothing."
        raise TableError(cause, row=path)


def wrap_advice(path: str) -> str:
    return (
        "Wrap a row that it does call in a sequential, and add the new one there: "
        f"bench.wrap({path!r}), or Ctrl+G in the grid."
    )


def _names_its_children(cls: type, children: Collection[str]) -> bool:
    """Whether `forward` calls children by name alone, so that their order means nothing."""
    words = _words(cls)
    if not words or words & _LOOPS:
        return False
    all_named = all(name in words for name in children)
    if issubclass(cls, nn.Sequential | nn.ModuleList | nn.ModuleDict):
        return False
    return all_named or not words & _LOOKUPS


@lru_cache(maxsize=256)
def _words(cls: type) -> frozenset[str]:
    """The names and strings in `forward`, and in the methods that it leads to."""
    owners = [base for base in cls.__mro__ if base not in (nn.Module, object)]
    words: set[str] = set()
    pending, followed = {"forward", "__call__"}, {"__init__"}
    while pending:
        followed.add(name := pending.pop())
        for member in (vars(owner).get(name) for owner in owners):
            for code in _code_of(member, set()):
                words.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
        pending |= words - followed
    return frozenset(words)


def _code_of(member: Any, seen: set[int]) -> Iterator[CodeType]:
    """The code of a method, of what it defines, and of what its decorators wrap."""
    if id(member) in seen:
        return
    seen.add(id(member))
    inner: list[Any] = []
    if isinstance(member, CodeType):
        yield member
        inner = list(member.co_consts)
    elif isinstance(member, property):
        inner = [member.fget]
    elif hasattr(member, "__wrapped__"):
        inner = [member.__wrapped__]
    elif inspect.isfunction(member):
        inner = [member.__code__, *closed_over(member)]
    for part in inner:
        yield from _code_of(part, seen)
