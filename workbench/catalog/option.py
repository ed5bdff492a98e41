"""One option of a kind: its default, the values that it accepts, and its other spellings."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from types import UnionType
from typing import Any, Literal, Self, Union, get_args, get_origin

import numpy as np
import torch

from workbench.errors import TableError
from workbench.rows.options import format_value

REQUIRED = inspect.Parameter.empty

_NOUNS: dict[type, str] = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "text",
    tuple: "several of them",
    torch.dtype: "a dtype such as torch.float32",
}


def to_python_value(value: Any) -> Any:
    """A value with Python numbers in place of NumPy's and torch's, and tuples for lists."""
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        return to_python_value(value.tolist())
    if isinstance(value, list | tuple):
        return tuple(map(to_python_value, value))
    return value


@dataclass(frozen=True)
class Option:
    """One parameter of a kind's constructor, with the types or the words that it accepts."""

    name: str
    default: Any
    types: frozenset[type]
    choices: tuple[str, ...]
    positional: bool

    @classmethod
    def from_parameter(cls, parameter: inspect.Parameter, choices: tuple[str, ...]) -> Self:
        parts = list(_parts(parameter.annotation))
        words = choices or tuple(part for part in parts if isinstance(part, str))
        types = {part for part in parts if part in _NOUNS}
        if parameter.annotation is parameter.empty and parameter.default in (REQUIRED, None):
            types = {int}  # Torch leaves only sizes bare.
        if not types and not words and type(parameter.default) in _NOUNS:
            types = {type(parameter.default)}
        positional = parameter.kind is not parameter.KEYWORD_ONLY
        accepted = frozenset(types - {str} if words else types)
        return cls(parameter.name, parameter.default, accepted, words, positional)

    def check(self, value: Any, axes: int = 0) -> Any:
        """The value, if it is of a type that the option accepts.

        Torch's constructors take nearly anything: `bias="no"` would quietly give a bias.
        """
        if not (self.types or self.choices) or (value is None and self.default is not REQUIRED):
            return value
        for choice in self.choices:
            spellings = choice.lower(), choice.replace("-", "")
            if isinstance(value, str) and value.lower() in spellings:
                return choice
        if isinstance(value, tuple) and tuple in self.types:
            if axes and len(value) != axes:
                raise TableError(f"{self.name} takes one value or {axes}, not {len(value)}.")
            return tuple(None if item is None else self._scalar(item) for item in value)
        return self._scalar(value)

    def _scalar(self, value: Any) -> Any:
        if type(value) in self.types - {tuple} or (type(value) is int and float in self.types):
            return value
        if isinstance(value, str) and isinstance(dtype := vars(torch).get(value), torch.dtype):
            return self._scalar(dtype)
        if type(value) is int and value in (0, 1) and bool in self.types:
            return bool(value)
        # Spreadsheets and pandas turn whole numbers into floats.
        if type(value) is float and value.is_integer() and int in self.types:
            return int(value)
        accepted = [noun for kind, noun in _NOUNS.items() if kind in self.types]
        wanted = " or ".join([*accepted, *map(repr, self.choices)])
        raise TableError(f"{self.name} must be {wanted}, not {format_value(value)}.")


def _parts(annotation: Any) -> Iterator[Any]:
    """The types and literal words in an annotation, with `tuple` for any sequence."""
    origin = get_origin(annotation)
    if origin in (tuple, list) or annotation is torch.Size:
        yield tuple
    if origin is Literal:
        yield from get_args(annotation)
    elif origin in (Union, UnionType, tuple, list):
        for part in get_args(annotation):
            yield from _parts(part)
    elif isinstance(annotation, type):
        yield annotation
