"""Checks options' values against the limits, before anything recurses into or prints them."""

from collections.abc import Iterable, Iterator
from typing import Any

from workbench.errors import TableError
from workbench.rows import limits

_LARGEST = 10**limits.MAX_DIGITS


def nested_values(values: Iterable[Any]) -> Iterator[Any]:
    """Yield the values and all that they hold, level by level. A limit raises TableError.

    A part counts each time that it appears, as it would in text.
    """
    level, count = list(values), 0
    for _ in range(limits.MAX_NESTING + 1):
        below: list[Any] = []
        count += len(level)
        for value in level:
            yield value
            if isinstance(value, (list, tuple, dict)):
                below += value
                below += value.values() if isinstance(value, dict) else ()
                require_count(count + len(below))
            elif type(value) is int and abs(value) >= _LARGEST:
                raise too_many_digits()
        if not (level := below):
            return
    raise too_deep()


def require_plain(values: Iterable[Any]) -> None:
    """Refuse values that are too many, too deeply nested or have too many digits."""
    for _ in nested_values(values):
        pass


def require_count(count: int) -> None:
    if count > limits.MAX_OPTION_VALUES:
        what, fix = f"Its options hold {count:,} values or more", "Keep large data in a buffer."
        raise limits.exceeded(what, limits.MAX_OPTION_VALUES, fix, column="options")


def too_deep() -> TableError:
    what = f"An option holds itself, or is nested {limits.MAX_NESTING + 1} levels deep or more"
    return limits.exceeded(what, limits.MAX_NESTING, "Flatten it.", column="options")


def too_many_digits() -> TableError:
    what = f"A whole number has {limits.MAX_DIGITS + 1} digits or more"
    return limits.exceeded(what, limits.MAX_DIGITS, "Write it as text.", column="options")
