"""Finds the functions that edits name. Nothing is imported, and no attribute is computed."""

import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from workbench.catalog.edited_classes import layers_of
from workbench.catalog.restoring import nested_code
from workbench.model.forward.source import changed_source

_MEMBERS = FunctionType, staticmethod, property
# An edit of one of these would take effect while a file is still being loaded.
_SPECIAL = ("__init__", "__new__", "__setstate__", "__getattr__", "__setattr__")


class Function(NamedTuple):
    """A method of the class `holder`, or a plain function, which is its own holder."""

    holder: Any
    name: str

    @property
    def layers(self) -> list[Any]:
        return layers_of(self.holder, self.name)

    @property
    def is_method(self) -> bool:
        """Whether it takes an instance of its holder."""
        return isinstance(self.holder, type) and not isinstance(self.layers[0], staticmethod)

    @property
    def full_name(self) -> str:
        inside = f".{self.name}" if isinstance(self.holder, type) else ""
        return f"{self.holder.__module__}:{self.holder.__qualname__}{inside}"

    def runs(self, code: CodeType) -> bool:
        """Whether the code is the function's own, or that of a function which it defines."""
        return any(code is part for part in self._code())

    def names(self, attribute: str) -> bool:
        return any(attribute in part.co_names for part in self._code())

    def _code(self) -> list[CodeType]:
        own = getattr(self.layers[-1], "__code__", None)
        return [] if own is None else [own, *nested_code(own)]


def methods_of(cls: type) -> Iterator[Function]:
    """The methods that the model's author wrote, overridden ones too, in the order of lookup."""
    for holder in cls.__mro__:
        if not is_ours_or_torchs(holder.__module__):
            for name, member in vars(holder).items():
                if isinstance(member, _MEMBERS) and name not in _SPECIAL:
                    yield Function(holder, name)


def is_ours_or_torchs(module: str) -> bool:
    return module.partition(".")[0] in ("torch", "workbench", "builtins")


def method_named(cls: type, name: str) -> Function | None:
    """What `self.name` is, if an override can take its place."""
    holder = next((each for each in cls.__mro__ if name in vars(each)), None)
    found = Function(holder, name)
    return found if found in methods_of(cls) and found.is_method else None


def function_named(cls: type, name: str, near: Mapping[str, Any]) -> Function:
    """The function of a `Step`. `near` are the globals of its caller."""
    module, is_full, qualname = name.partition(":")
    if not is_full:
        found = method_named(cls, name)
    elif not (found := next((f for f in methods_of(cls) if f.full_name == name), None)):
        loaded = getattr(sys.modules.get(module), "__dict__", {})
        found = function_in(near if near.get("__name__") == module else loaded, qualname)
    if found is None:
        raise changed_source(
            f"there is no function {name if is_full else cls.__name__ + '.' + name}"
        )
    return found


def function_in(names: Mapping[str, Any], qualname: str) -> Function | None:
    """The top-level function or method that is, or defines, the one of this qualified name."""
    holder = None
    for word in qualname.split("."):
        member = names.get(word)
        if not isinstance(member, type):
            is_function = isinstance(member, _MEMBERS if holder else _MEMBERS[0])
            return Function(holder or member, word) if is_function else None
        holder, names = member, vars(member)
    return None
