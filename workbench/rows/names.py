"""The dotted name under which a class, function or Python module can be found again."""

import inspect
import sys
import types
from typing import Any

import torch

from workbench import _torch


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
        if found is value:
            return f"{module.__name__}.{name}"
    # A class that a function made may still be the type of one of its module's globals.
    for name, known in vars(module).items():
        if known is value or type(known) is value:
            return f"{module.__name__}.{name}" + ".__class__" * (known is not value)
    return None
