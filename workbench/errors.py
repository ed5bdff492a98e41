"""The one error that bad tables and edits raise."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

# What reading JSON raises where a part is missing, too large, too deep or of another type.
DAMAGE = (ValueError, LookupError, TypeError, AttributeError, RuntimeError, OverflowError)
# Comparing takes quadratic time.
_LONGEST_WORD = 200


class TableError(ValueError):
    """A table or an edit that cannot be built. Nothing has changed when it is raised.

    `row` is the path of the row at fault (or its position, before it has a path), `column` the
    cell, `file` the file that was being read, and `cause` the message without the place.
    """

    def __init__(
        self, cause: str, *, row: str | int | None = None, column: str | None = None
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.row = row
        self.column = column
        self.file: str | None = None

    def __str__(self) -> str:
        if self.row is None:
            return f"{self.file}: {self.cause}" if self.file else self.cause
        where = describe_row(self.row)
        if self.file:
            return f"{self.file}, {where}: {self.cause}"
        return f"{where[0].upper()}{where[1:]}: {self.cause}"


class Line(int):
    """A row's place in a file, counting from 1."""


def describe_row(row: str | int) -> str:
    if isinstance(row, Line):
        return f"line {int(row)}"
    if isinstance(row, int):
        return f"the row at position {row}"
    return f'row "{row}"' if row else "the root row"


@contextmanager
def blame(row: str | int | None = None, column: str | None = None) -> Iterator[None]:
    """Give a TableError raised inside its row and column, unless it already knows them."""
    try:
        yield
    except TableError as error:
        if error.row is None:
            error.row = row
        error.column = error.column or column
        raise


@contextmanager
def blame_file(file: object) -> Iterator[None]:
    try:
        yield
    except TableError as error:
        error.file = error.file or str(file)
        raise


def suggest(word: str, known: Iterable[str], otherwise: str = "", cutoff: float = 0.6) -> str:
    """The end of a sentence about an unknown word: the nearest known one, or `otherwise`."""
    spellings = {name.lower(): name for name in known}
    nearest = get_close_matches(word[:_LONGEST_WORD].lower(), spellings, n=1, cutoff=cutoff)
    if nearest:
        return f"; did you mean {spellings[nearest[0]]!r}?"
    return f". {otherwise}".rstrip()


def first_line(error: BaseException) -> str:
    """Torch appends signatures and stack frames to its messages; a cell has room for one line."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
