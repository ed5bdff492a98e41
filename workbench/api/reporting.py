"""Gives every long call from Python a progress bar, and keeps a bench whole through Ctrl-C."""

from collections.abc import Callable
from functools import wraps
from inspect import isfunction
from typing import Any, TypeVar

from workbench.model import interrupts, progress
from workbench.out_of_memory import recovering_memory

Class = TypeVar("Class", bound=type)

# Training has a bar of its own, an interrupt ends the wait for it, and the rest take no time.
_UNREPORTED = ("fit", "close", "model", "run")


def reporting(cls: Class) -> Class:
    """Makes a task of each public method of the class and its bases, and of each property."""
    for base in cls.__mro__[:-1]:
        for name, member in list(vars(base).items()):
            if name.startswith("_") or name in _UNREPORTED:
                continue
            title = f"{cls.__name__}.{name}"
            if isfunction(member):
                setattr(base, name, _reported(member, title))
            elif isinstance(member, property):
                get, put = (f and _reported(f, title) for f in (member.fget, member.fset))
                setattr(base, name, property(get, put))
    return cls


def _reported(method: Callable[..., Any], title: str) -> Callable[..., Any]:
    @wraps(method)
    def reported(*args: Any, **kwargs: Any) -> Any:
        with interrupts.deferred(), progress.call(title), recovering_memory():
            return method(*args, **kwargs)

    return reported
