"""Lays the operations of unfolded rows over the grid's rows. They are no part of the table.

Listing them takes a pass of its own, which is made only while something on the screen needs it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from workbench.analysis.shapes import shapes
from workbench.editing.row_keys import is_operation_key, operation_keys, owner_key
from workbench.editing.widths.size_constraints import mismatch_advice
from workbench.errors import TableError
from workbench.execution.operations import Operation
from workbench.rows.row import is_within, parent_path
from workbench.session.session import Session
from workbench.session.view import Snapshot
from workbench.widgets.grid.records import STOPPED, operation_records, shape_cells
from workbench.widgets.grid.refusals import Refusal
from workbench.widgets.protocol.grid import RowRecord


@dataclass(frozen=True)
class Listing:
    """All operations of the model as it is. Unlike a trace, this keeps no module alive."""

    operations: dict[str, Operation]
    # By path, for the rows too. The shapes are in order of execution, and have `inputs`.
    keys: dict[str, str]
    shapes: pd.DataFrame


class Operations:
    """Knows which rows are unfolded into their operations. All views of a grid share this.

    Attributes:
        is_on_show: Whether any row was unfolded when the rows were last laid out.
        listing: What `require_listing` has found, until the model changes.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self.is_on_show = self.shows_reshapes = False
        self.listing: Listing | None = None
        self._error: TableError | None = None
        self._row_keys: Mapping[str, str] = {}
        # Rows that an edit adds are unfolded if all were. The exceptions are listed by key.
        self._are_all_unfolded = False
        self._exceptions: set[str] = set()
        # The keys of operations that show even if they are reshapes.
        self._revealed: set[str] = set()
        self._problems: set[tuple[str, str | None]] = set()

    def follow(self, row_keys: Mapping[str, str]) -> None:
        """The model may have changed. Its rows have these keys now, by path."""
        self._row_keys, self.listing, self._error = row_keys, None, None

    def require_listing(self) -> Listing:
        if self.listing is None and self._error is None:
            try:
                self.listing = self._list()
            except Exception as error:  # An edit must be drawn even if its operations cannot be.
                self._error = Refusal.of(error).error
        if self._error:
            raise self._error.with_traceback(None)
        assert self.listing
        return self.listing

    def unfold(self, owners: Iterable[str] | None, *, show: bool) -> None:
        """Show or hide the operations of the rows with these keys, or of all rows."""
        if owners is None:
            self._are_all_unfolded, self._exceptions, self._revealed = show, set(), set()
            return
        for key in owners:
            is_usual = show == self._are_all_unfolded
            (self._exceptions.discard if is_usual else self._exceptions.add)(key)
        self._revealed = {key for key in self._revealed if self._is_unfolded(owner_key(key))}

    def show_reshapes(self, show: bool) -> None:
        self.shows_reshapes, self._revealed = show, set()

    def reveal(self, keys: Iterable[str]) -> None:
        for key in filter(is_operation_key, keys):
            self.unfold([owner_key(key)], show=True)
            self._revealed.add(key)

    def lay_over(self, rows: list[RowRecord], snapshot: Snapshot | None) -> list[RowRecord]:
        """The table's rows with the operations that are on show, or a TableError."""
        self.is_on_show = False
        self._reveal_new_problems(rows)
        owners = {r["path"]: r for r in rows if r["operations"] and self._is_unfolded(r["key"])}
        if not owners:
            return rows
        listing = self.require_listing()
        figures: Mapping[Any, Any] = listing.shapes.to_dict("index")
        shown = {
            path: operation
            for path, operation in listing.operations.items()
            if operation.owner in owners and self._is_shown(listing.keys[path], operation)
        }
        records = {row["path"]: row for row in rows}
        records |= {path: {**row, "operations": "unfolded"} for path, row in owners.items()}
        for record in operation_records(shown, listing.keys, figures, owners, snapshot):
            records[record["path"]] = record
            if record["problem"]:  # It was its owner's, for lack of a better place.
                owner = records[path := shown[record["path"]].owner]
                record["fix"], cells = owner["fix"], shape_cells(figures[path], STOPPED)
                records[path] = {**owner, **cells, "problem": None, "fix": None}
        self.is_on_show = True
        return _in_order(records, shown, {path: at for at, path in enumerate(figures)})

    def feeders(self, path: str) -> dict[str, str] | None:
        """The keys of what feeds a row, by path, or None while there is no listing.

        An operation that is hidden in another row is known to the user as that row.
        """
        if (listing := self.listing) is None:
            return None
        own = listing.operations[path].owner if path in listing.operations else path

        def known_as(source: str) -> str:
            operation, key = listing.operations.get(source), listing.keys[source]
            if operation is None or is_within(own, operation.owner):
                return source
            is_shown = self._is_unfolded(owner_key(key)) and self._is_shown(key, operation)
            return source if is_shown else operation.owner

        sources = map(known_as, listing.shapes["inputs"].get(path) or ())
        return {source: listing.keys[source] for source in sources}

    def _is_unfolded(self, key: str) -> bool:
        return self._are_all_unfolded != (key in self._exceptions)

    def _is_shown(self, key: str, operation: Operation) -> bool:
        return self.shows_reshapes or not operation.is_reshape or key in self._revealed

    def _list(self) -> Listing:
        trace = self._session.trace_with_operations()
        if trace.dataflow is None:
            raise TableError(trace.note or "Operations need an example of the input.")
        operations = trace.dataflow.operations
        keys = {**self._row_keys, **operation_keys(self._row_keys, operations)}
        return Listing(operations, keys, shapes(trace, mismatch_advice))

    def _reveal_new_problems(self, rows: Sequence[RowRecord]) -> None:
        """A problem that the user has folded away stays so, and is then marked on the owner."""
        known = self._problems
        self._problems = {
            (r["key"], r["problem"]) for r in rows if r["problem"] and r["operations"]
        }
        if self._problems - known:
            listing = self.require_listing()
            self.reveal(listing.keys[path] for path in listing.shapes["problem"].dropna().index)


def _in_order(
    records: Mapping[str, RowRecord], operations: Mapping[str, Operation], ranks: Mapping[str, int]
) -> list[RowRecord]:
    """The records as a tree. What is directly below an unfolded row is in order of execution."""
    children: dict[str, list[RowRecord]] = defaultdict(list)
    for path, record in records.items():
        if path in operations:
            children[operations[path].owner].append(record)
        elif path:
            children[parent_path(path)].append(record)
    found, pending = [], [records[""]]
    while pending:
        found.append(record := pending.pop())
        below = children[record["path"]]
        if record.get("operations") == "unfolded":
            below = [{**child, "slot": slot} for slot, child in enumerate(below)]
            below.sort(key=lambda child: ranks.get(child["path"], len(ranks)))
        pending += reversed(below)
    return found
