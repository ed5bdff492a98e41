"""Kinds that users register."""

import inspect
from functools import partial
from typing import Any

from torch import nn

from workbench.catalog.kind import Unreadable
from workbench.catalog.registry import KINDS, kind_named, kind_of, register
from workbench.errors import TableError
from workbench.rows.options import same
from workbench.rows.row import SHARED

FAMILY = "custom"
# Many constructors use an argument without keeping it, so what they were given is noted here.
ARGUMENTS = "_workbench_arguments"


def register_class(cls: type[nn.Module], name: str) -> None:
    """Make a user's class a kind, whose options are its constructor's parameters."""
    same_name = kind_named(name)
    if name.lower() == SHARED or (same_name and same_name.family != FAMILY):
        raise TableError(f"{name!r} is a built-in kind. Choose another with name=.")
    if (known := kind_of(cls)) and known is not same_name:
        raise TableError(f"{cls.__name__} is already the kind {known.name!r}.")
    name = same_name.name if same_name and same_name.name.lower() == name.lower() else name
    names = inspect.signature(cls).parameters
    takes_more = any(parameter.kind is parameter.VAR_KEYWORD for parameter in names.values())
    takes_more &= cls.__init__ is not nn.Module.__init__
    register(
        name,
        cls,
        FAMILY,
        inputs=(),
        implied=True,
        unchecked=True,
        make=partial(_make, cls, name),
        read={option: partial(_read, option) for option in names},
        read_more=partial(_read_more, set(names)) if takes_more else None,
    )


def _make(cls: type[nn.Module], name: str, /, **options: Any) -> nn.Module:
    module = cls(**options)
    # Beside each argument, the attribute that came of it, to tell if that is changed later.
    given = KINDS[name].defaults | options
    vars(module)[ARGUMENTS] = {k: (v, vars(module).get(k)) for k, v in given.items()}
    return module


def _read(option: str, module: nn.Module) -> Any:
    """The value that an option was given, unless its attribute has been changed since."""
    attributes = vars(module)
    value, kept = attributes.get(ARGUMENTS, {}).get(option, (..., ...))
    if not same(kept, attributes.get(option)):
        value = attributes.get(option, ...)
    # A module that was an argument is a row now, and cannot be an option too.
    if value is ... or isinstance(value, nn.Module):
        raise Unreadable
    return value


def _read_more(named: set[str], module: nn.Module) -> dict[str, Any]:
    """The options that went into the constructor's `**kwargs`."""
    if ARGUMENTS not in vars(module):
        raise Unreadable
    return {name: _read(name, module) for name in vars(module)[ARGUMENTS] if name not in named}
