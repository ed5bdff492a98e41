"""How large a table, a file or a loop may be. docs/reference/limits.md lists these for users."""

from collections.abc import Iterable, Iterator
from typing import Any

from workbench.errors import TableError

# The largest mixtures of experts have about 100,000 modules.
MAX_ROWS = 250_000
# torch takes several of Python's 1,000 stack frames for each level.
MAX_DEPTH = 120
# Each row's path repeats its ancestors' names. Fused ONNX nodes have names of some thousands.
MAX_PATH = 20_000
# The layers of a kind that makes its own, such as lstm or encoder.
# The deepest transformers have 1,000.
MAX_LAYERS = 5_000

# These hold for one row's options. Long text is cheap, as an ONNX node that is kept whole needs.
MAX_OPTION_TEXT = 100_000_000
# Parsing takes about a kilobyte a value. A config with 21,843 labels has 90,000.
MAX_OPTION_VALUES = 2_000_000
# A stored object takes two levels, and Python's parser ends at 200.
MAX_NESTING = 64
# Any such number converts to a float, and Python prints it.
MAX_DIGITS = 300
_LARGEST = 10**MAX_DIGITS

# The size of a definition, or of an unpacked workbook. It allows 1,000 bytes for each of MAX_ROWS.
MAX_DEFINITION_BYTES = 250_000_000
# A spreadsheet may save all its lines, empty or not.
MAX_LINES = 2**20
MAX_CELLS = 20_000_000
# These are the limits of a safetensors header and of a protobuf message.
MAX_HEADER_BYTES = 100_000_000
MAX_ONNX_BYTES = 2**31 - 1
# protobuf reads 100 levels. Each subgraph takes three, and the types of its values some more.
MAX_SUBGRAPHS = 31

# The trips of an ONNX Loop and the loops within it. Decoders take tens of thousands.
MAX_TRIPS = 1_000_000


def exceeded(
    what: str, limit: int, fix: str, *, row: str | int | None = None, column: str | None = None
) -> TableError:
    """The error for a limit that was passed. `what` says how large the thing is."""
    return TableError(f"{what}, and the limit is {limit:,}. {fix}", row=row, column=column)


def nested_values(values: Iterable[Any]) -> Iterator[Any]:
    """Yield the values and all that they hold, level by level. A limit raises TableError.

    A part counts each time that it appears, as it would in text.
    """
    level, count = list(values), 0
    for _ in range(MAX_NESTING + 1):
        below: list[Any] = []
        count += len(level)
        for value in level:
            yield value
            if isinstance(value, (list, tuple, dict)):
                below += value
                below += value.values() if isinstance(value, dict) else ()
                if count + len(below) > MAX_OPTION_VALUES:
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
    if count > MAX_OPTION_VALUES:
        what, fix = f"Its options hold {count:,} values or more", "Keep large data in a buffer."
        raise exceeded(what, MAX_OPTION_VALUES, fix, column="options")


def too_deep() -> TableError:
    what = f"An option holds itself, or is nested {MAX_NESTING + 1} levels deep or more"
    return exceeded(what, MAX_NESTING, "Flatten it.", column="options")


def too_many_digits() -> TableError:
    what = f"A whole number has {MAX_DIGITS + 1} digits or more"
    return exceeded(what, MAX_DIGITS, "Write it as text.", column="options")
