"""The options by which the rows of a graph name the values that they read and write."""

from collections.abc import Mapping
from typing import Any

from workbench.errors import TableError

GRAPH = "graph"
SIDES = ("inputs", "outputs")


class Wires(tuple[str, ...]):
    """A row's inputs or outputs in a graph. The type sets them apart from constructor options."""


def value_names(value: Any) -> tuple[str, ...]:
    """One name or several. Files often name values by numbers, which are typed without quotes."""
    if type(value) is Wires:  # These have been checked, and a large graph asks very often.
        return tuple(value)
    names = value if isinstance(value, list | tuple) else (value,)
    if not all(name is None or type(name) in (str, int) for name in names):
        raise TableError(
            f"inputs and outputs are the names of values, not {value!r}.", column="options"
        )
    return tuple("" if name is None else str(name) for name in names)


def wires_in(options: Mapping[str, Any]) -> dict[str, Wires]:
    """The wiring among a row's options, by side."""
    return {side: options[side] for side in SIDES if isinstance(options.get(side), Wires)}


def unwired(options: Mapping[str, Any]) -> dict[str, Any]:
    """A row's options without its wiring."""
    return {key: value for key, value in options.items() if not isinstance(value, Wires)}
