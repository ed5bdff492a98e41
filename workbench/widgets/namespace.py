"""Finds objects among a notebook's variables, also inside dicts, lists and attributes.

No code of the objects runs: a property or a lazy proxy could load a file or change something.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import count, islice
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from workbench.files.python.syntax import is_name, quote

_MAX_DEPTH = 4
# A notebook may hold millions of samples in lists. These bound the search to milliseconds.
_MAX_ITEMS = 2_000
_MAX_OBJECTS = 20_000
# What IPython itself puts among the variables.
_SHELL_NAMES = {"In", "Out", "exit", "quit", "get_ipython", "open"}


def variables() -> dict[str, Any]:
    """The notebook's own namespace."""
    return vars(sys.modules["__main__"])


def find(matches: Callable[[Any], bool], within: Mapping[str, Any] | None = None) -> str | None:
    """The shortest expression for an object that matches, such as `models["small"].encoder`."""
    return next((name for name, value in _reachable(within) if matches(value)), None)


def outermost(matches: Callable[[Any], bool]) -> list[tuple[str, Any]]:
    """Each object that matches, with its expression, except those that are inside another."""
    found: dict[int, tuple[str, Any]] = {}
    insides: tuple[str, ...] = ()
    for name, value in _reachable():
        if not name.startswith(insides) and matches(value):
            found.setdefault(id(value), (name, value))
            insides += (f"{name}.",)
    return list(found.values())


def name_of(value: Any) -> str | None:
    """The shortest expression for this very object."""
    return find(lambda other: other is value)


def value_of(expression: str) -> Any:
    """The object that an expression from `find` now stands for, or None."""
    if expression.isidentifier():
        return variables().get(expression)
    found = (value for name, value in _reachable(on_way_to=expression) if name == expression)
    return next(found, None)


def free_name(name: str, may_replace: Callable[[Any], bool] = lambda _: False) -> str:
    """`name`, or else `name_2` and so on, so that assigning it loses nothing of the user's."""
    names = (f"{name}_{number}" if number > 1 else name for number in count(1))
    return next(each for each in names if each not in variables() or may_replace(variables()[each]))


def _reachable(
    within: Mapping[str, Any] | None = None, on_way_to: str | None = None
) -> Iterator[tuple[str, Any]]:
    if within is None:
        named = variables().copy().items()
        within = {name: v for name, v in named if name[:1] != "_" and name not in _SHELL_NAMES}
    queue = deque((name, value, 0) for name, value in within.items())
    seen: set[int] = set()
    while queue:
        name, value, depth = queue.popleft()
        if on_way_to is not None and not on_way_to.startswith(name):
            continue
        yield name, value
        if depth < _MAX_DEPTH and id(value) not in seen and len(queue) + len(seen) < _MAX_OBJECTS:
            seen.add(id(value))
            parts = list(islice(_parts(value), _MAX_ITEMS))
            queue += ((name + step, part, depth + 1) for step, part in parts if _may_hold(part))


def _may_hold(value: Any) -> bool:
    return type(value) not in (int, float, bool, str, bytes, type(None))


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """What an object holds, each part with the code that follows the object's name to reach it."""
    cls = type(value)
    if issubclass(cls, dict):
        for key, part in list(islice(dict.items(value), _MAX_ITEMS)):
            if type(key) in (str, int, float):
                yield f"[{quote(key) if type(key) is str else key}]", part
    elif issubclass(cls, list | tuple):
        items = list.__iter__(value) if issubclass(cls, list) else tuple.__iter__(value)
        yield from ((f"[{at}]", part) for at, part in enumerate(items))
    elif not issubclass(cls, type | ModuleType | FunctionType):
        with suppress(AttributeError):
            attributes = dict(object.__getattribute__(value, "__dict__"))
            yield from ((f".{n}", v) for n, v in attributes.items() if is_name(n) and n[0] != "_")
            children = attributes.get("_modules", {}) if issubclass(cls, nn.Module) else {}
            for name, child in list(children.items()):
                yield f".{name}" if is_name(name) else f".get_submodule({quote(name)})", child
