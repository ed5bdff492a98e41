"""Wraps functions of torch that have no hooks, for as long as anything listens to them."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, Generic, TypeVar

Function = Callable[..., Any]
Listener = TypeVar("Listener")


class Wrapping(Generic[Listener]):
    """`wrappers` makes each wrapper from the original, by the original's owner and name."""

    def __init__(self, wrappers: Mapping[tuple[Any, str], Callable[[Function], Function]]) -> None:
        # It is replaced and never changed, so a wrapper may go through it while one is removed.
        self.listeners: tuple[Listener, ...] = ()
        self._wrappers = wrappers
        self._installed: dict[tuple[Any, str], tuple[Function, Function]] = {}

    def add(self, listener: Listener) -> None:
        if listener not in self.listeners:
            self.listeners += (listener,)
        if len(self._installed) == len(self._wrappers):
            return
        for place in self._wrappers.keys() - self._installed.keys():
            original = getattr(*place)
            wrapper = wraps(original)(self._wrappers[place](original))
            self._installed[place] = original, wrapper
            setattr(*place, wrapper)

    def remove(self, listener: Listener) -> None:
        self.listeners = tuple(each for each in self.listeners if each is not listener)
        for place, (original, wrapper) in () if self.listeners else list(self._installed.items()):
            # Otherwise someone has wrapped it in turn, and will put the wrapper back.
            if getattr(*place) is wrapper:
                setattr(*place, original)
                del self._installed[place]
