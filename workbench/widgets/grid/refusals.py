"""Words an error for the screen, where advice names a control instead of a Python argument."""

import logging
from typing import NamedTuple

from workbench.errors import ErrorCode, TableError, first_line, python_advice

_ADVICE = {
    ErrorCode.NEEDS_EXAMPLE: "Give the model an input first.",
    ErrorCode.INVALID_GRAPH: "If the model now takes another input, give it one.",
    ErrorCode.CANNOT_FOLLOW: "",  # A button offers to change the row alone.
}


class Refusal(NamedTuple):
    """An error as the screen shows it, with any advice in its cause.

    `is_tied` says that the edit is possible if no other widths follow it.
    """

    error: TableError
    is_tied: bool

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        if isinstance(error, OSError):
            error = TableError(f"{error}.")
        if not isinstance(error, TableError):
            logging.getLogger(__name__).error("A command failed.", exc_info=error)
            error = TableError(f"{type(error).__name__}: {first_line(error)}")
        advice = _ADVICE.get(error.code, python_advice(error))
        shown = TableError(f"{error.cause} {advice}".rstrip(), row=error.row, column=error.column)
        return cls(shown, error.code is ErrorCode.CANNOT_FOLLOW)

    def message_at(self, path: str | None) -> str:
        """The message at a row. It names the row at fault if that is another one."""
        return self.error.cause if path in (None, self.error.row) else str(self.error)


def alone_label(rows: int) -> str:
    return "Change only this row" if rows == 1 else "Change only these rows"
