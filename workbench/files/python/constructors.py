"""The constructor call for a module that is a kind, and the module that this call makes."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from workbench.catalog.kind import Kind, Unreadable
from workbench.catalog.registry import KINDS, kind_of
from workbench.errors import TableError
from workbench.files.python.syntax import Expr, call
from workbench.files.python.values import Values

# The kinds that options describe, where those do not say.
_USUAL = {"encoder_layer": "encoderlayer", "decoder_layer": "decoderlayer", "norm": "layernorm"}


@dataclass(frozen=True)
class Construction:
    """The kind and the options that construct a module."""

    kind: Kind
    options: dict[str, Any]


def construction_of(module: nn.Module) -> Construction | None:
    """The kind and options of a module, or None if no options describe it."""
    kind = kind_of(type(module))
    try:
        return Construction(kind, kind.read_options(module)) if kind else None
    except Unreadable:
        return None


def blank_of(construction: Construction) -> nn.Module | None:
    """What the constructor makes, without values, or None if it refuses the options."""
    try:
        return construction.kind.blank(construction.options)
    except TableError:  # Edits of its children gave it options that do not go together.
        return None


def constructor(construction: Construction, cls: type[nn.Module], values: Values) -> Expr:
    """The expression that calls the constructor."""
    kind, options = construction.kind, dict(construction.options)
    for name, parameter in inspect.signature(cls).parameters.items():
        if parameter.default is parameter.empty and name in kind.defaults:
            options.setdefault(name, kind.defaults[name])  # A default that only tables have.
    named = {name: _argument(kind, name, value, values) for name, value in options.items()}
    # Sizes go by position, as people write them; what a bare number would not explain, by name.
    args: list[Expr] = []
    for name in kind.required[:2]:
        is_next = list(kind.options).index(name) == len(args) and kind.options[name].positional
        if not is_next or name in ("kernel_size", "num_layers"):
            break
        args.append(named.pop(name))
    return call(values.name(cls), args, named)


def _argument(kind: Kind, name: str, value: Any, values: Values) -> Expr:
    if name == "normalized_shape" and not kind.unchecked and len(value) == 1:
        return values.write(value[0])
    if kind.family != "transformer" or not isinstance(value, Mapping):
        return values.write(value, name)
    if "module" in value:
        inner = Construction(KINDS[value["module"]], value["options"])
    else:
        inner = Construction(KINDS[_USUAL[name]], dict(value))
    return constructor(inner, inner.kind.cls, values)
