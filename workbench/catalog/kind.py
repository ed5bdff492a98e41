"""A kind: the one entry that drives reading, building, completion, the form and the tests."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn

from workbench.catalog.option import KTORCH_KEYS, REQUIRED, Option, plain
from workbench.rows.errors import TableError, first_line, suggest
from workbench.rows.options import format_options, same

_SPATIAL = ("kernel_size", "stride", "padding", "dilation", "output_padding", "output_size")


@dataclass(frozen=True, eq=False)
class Kind:
    name: str
    cls: type[nn.Module]
    family: str
    example: Mapping[str, Any] = field(default_factory=dict)
    # An input that the example accepts; None where the kind has no forward.
    input_shape: tuple[int, ...] | None = (2, 4)
    input_dtype: torch.dtype = torch.float32
    # Stands in for a constructor whose signature is `*args`, or takes the children.
    signature: Callable[..., Any] | None = None
    # For the options that the module does not keep as an attribute of the same name.
    read: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    # The number of spatial axes, for which one integer stands.
    axes: int = 0
    # Options whose default is the value of another.
    follows: Mapping[str, str] = field(default_factory=dict)
    # The option that must equal the input's size on an axis, and that axis.
    reads: tuple[str, int] | None = None
    # The words that an option accepts, where its annotation says only `str`.
    choices: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    container: bool = False

    @cached_property
    def options(self) -> dict[str, Option]:
        parameters = inspect.signature(self.signature or self.cls).parameters.values()
        return {
            p.name: Option.from_parameter(p, self.choices.get(p.name, ()))
            for p in parameters
            # Where a tensor lives is a fact about the tensor, not an option of the row.
            if p.name not in ("device", "dtype")
            and not p.name.startswith("_")
            and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        }

    @cached_property
    def required(self) -> tuple[str, ...]:
        return tuple(name for name, option in self.options.items() if option.default is REQUIRED)

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return {n: o.default for n, o in self.options.items() if o.default is not REQUIRED}

    @cached_property
    def own_attributes(self) -> frozenset[str]:
        """The attributes that the constructor sets. Any other was added by someone."""
        with torch.device("meta"):
            return frozenset(vars(self.construct(self.example)))

    def read_options(self, module: nn.Module, *, defaults: bool = False) -> dict[str, Any]:
        options = {}
        for name, option in self.options.items():
            read = self.read.get(name)
            # A module unpickled from an older torch lacks the options that were added since.
            value = read(module) if read else getattr(module, name, option.default)
            options[name] = self._spell(name, value)
        if defaults:
            return options
        usual = self.defaults | {name: options[other] for name, other in self.follows.items()}
        return {k: v for k, v in options.items() if k not in usual or v != usual[k]}

    def _spell(self, name: str, value: Any) -> Any:
        value = plain(value)
        if name in _SPATIAL and isinstance(value, tuple) and len(value) == self.axes:
            return value[0] if len(set(value)) == 1 and value[0] is not None else value
        return value

    def option_name(self, key: str) -> str:
        """Torch's name for an option, given that name in any letter case or ktorch's key."""
        for name in (key.lower(), *KTORCH_KEYS.get(key.lower(), ())):
            if name in self.options:
                return name
        listing = f"Its options are {', '.join(self.options)}." if self.options else "It has none."
        raise TableError(f"{self.name} has no option {key!r}{suggest(key, self.options, listing)}")

    def bind(
        self, args: tuple[Any, ...], named: Mapping[str, Any], accepted: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Checked options under torch's names. Values in `accepted` came from a live module."""
        slots = [name for name, option in self.options.items() if option.positional]
        if len(args) > len(slots):
            takes = f"at most {len(slots)} ({', '.join(slots)})" if slots else "none"
            raise TableError(f"{self.name} was given {len(args)} options, but takes {takes}.")
        given = dict(zip(slots, args, strict=False))
        for key, value in named.items():
            name = self.option_name(key)
            if name in given:
                raise TableError(f"{self.name} was given {name} twice.")
            given[name] = value
        if missing := [name for name in self.required if name not in given]:
            example = format_options(self.example, self.required)
            raise TableError(f"{self.name} needs {', '.join(missing)}. For example: {example}")
        return {
            name: value
            if name in accepted and same(value, accepted[name])
            else self.options[name].check(self._spell(name, value), self.axes * (name in _SPATIAL))
            for name, value in given.items()
        }

    def construct(self, options: Mapping[str, Any]) -> nn.Module:
        try:
            return self.cls(**options)
        except Exception as error:  # Constructors raise all sorts, AssertionError among them.
            cause = f"{self.name}({format_options(options)}) cannot be built: {first_line(error)}"
            raise TableError(cause, column="options") from error
