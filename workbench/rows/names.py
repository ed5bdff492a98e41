"""The dotted name under which a class, function or Python module can be found again."""

import inspect
import sys
import types
from contextlib import suppress
from typing import Any

import torch

from workbench import _torch

# Python adds some of these to a class only once they are asked for.
_CLASS_BOOKKEEPING = frozenset(
    {"__dict__", "__weakref__", "__annotations__", "__slotnames__", "__firstlineno__", "__doc__"}
    | {"_abc_impl"}
)
# By type, the attributes that decide what an object does.
_PARTS: dict[type, tuple[str, ...]] = {
    types.FunctionType: ("__code__", "__defaults__", "__kwdefaults__", "__closure__"),
    types.CodeType: ("co_code", "co_consts", "co_names", "co_varnames", "co_exceptiontable"),
    types.CellType: ("cell_contents",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
}


def importable_name(value: Any) -> str | None:
    """None for a lambda, a local class, and anything that is no named thing. It imports nothing."""
    if inspect.ismodule(value):
        return value.__name__
    if value is types.NoneType or value is types.MethodType:  # They claim to be in builtins.
        return "types.MethodType" if value is types.MethodType else "types.NoneType"
    if isinstance(value, torch.memory_format | torch.layout | torch.qscheme):
        return str(value)
    if isinstance(value, _torch.OpOverload | _torch.OpOverloadPacket):
        return f"torch.ops.{value}"
    if not callable(value) or isinstance(value, torch.nn.Module):
        return None
    if isinstance(cls := getattr(value, "__self__", None), type):  # Such as a Function's `apply`.
        name = importable_name(cls)
        return name and f"{name}.{value.__name__}"
    owner = getattr(value, "__objclass__", None)  # Methods of torch.Tensor have no module.
    module = sys.modules.get(getattr(value, "__module__", None) or getattr(owner, "__module__", ""))
    if module is None:
        return None
    for name in (getattr(value, "__qualname__", ""), getattr(value, "__name__", "")):
        found: Any = module
        for key in name.split("."):
            found = getattr(found, key, None)
        if found is value or _is_defined_again(value, found):
            return f"{module.__name__}.{name}"
    # A class that a function made may still be the type of one of its module's globals.
    for name, known in vars(module).items():
        if known is value or type(known) is value:
            return f"{module.__name__}.{name}" + ".__class__" * (known is not value)
    return None


def why_unnamed(cls: type) -> str:
    """What to do about a class that has no `importable_name`."""
    if isinstance(getattr(sys.modules.get(cls.__module__), cls.__qualname__, None), type):
        return (
            "It has been defined again, with other code, since this module was made. Run its old "
            "definition again, or load the state_dict into a new instance."
        )
    return "Define it at the top of a module."


def _is_defined_again(old: Any, new: Any) -> bool:
    """Whether both come from the same definition, as when a notebook's cell is run twice."""
    is_alike = type(old) is type(new) and isinstance(old, type | types.FunctionType)
    return is_alike and _definition(old, old.__module__) == _definition(new, old.__module__)


def _definition(value: Any, home: str, outer: tuple[int, ...] = ()) -> Any:
    """What a function or a class of `home` does, without its place in the file.

    Objects that cannot be compared by their parts count by their identity.
    """
    if id(value) in outer:  # A method that uses `super()` refers to its class.
        return outer.index(id(value))
    if isinstance(value, str | bytes | int | float | frozenset | None):
        return type(value), value
    if isinstance(value, tuple | list):
        parts = list(value)
    elif isinstance(value, dict):
        parts = list(value.items())
    elif isinstance(value, type) and value.__module__ == home:
        members = {k: v for k, v in vars(value).items() if k not in _CLASS_BOOKKEEPING}
        parts = [value.__qualname__, value.__bases__, members]
    elif isinstance(value, types.MethodType):  # As in the decorator `torch.no_grad()`.
        parts = [value.__func__, getattr(value.__self__, "__dict__", value.__self__)]
    elif type(value) in _PARTS:
        parts = []
        with suppress(ValueError):  # A cell may be empty.
            parts = [getattr(value, key) for key in _PARTS[type(value)]]
    else:
        return id(value)
    return [_definition(part, home, (*outer, id(value))) for part in parts]
