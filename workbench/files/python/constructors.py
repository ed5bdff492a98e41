"""The constructor call for a kind, and whether what it makes can stand for the live values."""

import inspect
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from workbench.catalog.kind import Kind, Unreadable
from workbench.catalog.registry import KINDS, kind_of
from workbench.errors import TableError
from workbench.files.python.syntax import Expr, call
from workbench.files.python.values import Values
from workbench.model.attributes import closed_over
from workbench.rows.options import is_literal, same

# The kinds that options describe, where those do not say.
_USUAL = {"encoder_layer": "encoderlayer", "decoder_layer": "decoderlayer", "norm": "layernorm"}
# Values that agree down to this depth count as equivalent.
_MAX_DEPTH = 12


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


def equivalent(made: Any, live: Any, live_by_id: Mapping[int, Any], depth: int = 0) -> bool:
    """Whether `made` can stand for `live`.

    `live_by_id` has the live module or tensor for the id of each constructed one that is kept.
    """
    if isinstance(made, nn.Module | Tensor):
        # Values of a loose tensor may have been drawn at random, so they are always written.
        return made is live or live_by_id.get(id(made)) is live
    if same(made, live) or depth > _MAX_DEPTH:
        return True
    if type(made) is not type(live) or is_literal(made) or isinstance(made, type | np.ndarray):
        return False
    if inspect.isfunction(made) and made.__code__ is not live.__code__:
        return False
    ours, theirs = _parts(made), _parts(live)
    if ours is None or theirs is None:
        # What cannot be compared, such as a lock, stays as the constructor makes it.
        by_identity = inspect.getattr_static(type(made), "__eq__") is vars(object)["__eq__"]
        return not callable(made) if by_identity else bool(made == live)
    pairs = zip(ours, theirs, strict=False)
    return len(ours) == len(theirs) and all(
        equivalent(*pair, live_by_id, depth + 1) for pair in pairs
    )


def _parts(value: Any) -> list[Any] | None:
    if isinstance(value, RemovableHandle):
        return []
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isfunction(value):
        return [*closed_over(value), value.__defaults__]
    return [vars(value)] if hasattr(value, "__dict__") else None
