"""A refused edit, in words for the screen."""

import logging
from typing import NamedTuple

from workbench.errors import TableError, first_line
from workbench.session.surgery import ALONE_ADVICE


class Refusal(NamedTuple):
    """`is_tied` says that the edit is possible if no other widths follow it."""

    error: TableError
    is_tied: bool

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        if isinstance(error, OSError):
            error = TableError(f"{error}.")
        if not isinstance(error, TableError):
            logging.getLogger(__name__).error("A command failed.", exc_info=error)
            error = TableError(f"{type(error).__name__}: {first_line(error)}")
        cause = error.cause.removesuffix(ALONE_ADVICE)
        return cls(TableError(cause, row=error.row, column=error.column), cause != error.cause)

    def beside(self, path: str | None) -> str:
        """The message at a row. It names the row at fault if that is another one."""
        return self.error.cause if path in (None, self.error.row) else str(self.error)


def alone_label(rows: int) -> str:
    return "Change only this row" if rows == 1 else "Change only these rows"
