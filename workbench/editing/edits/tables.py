"""The edits that apply a whole table, or append one."""

from dataclasses import dataclass
from itertools import accumulate

import pandas as pd
from torch import nn

from workbench.catalog.registry import KINDS
from workbench.editing.diff import RowDiff, diff_rows
from workbench.editing.edits.draft import Draft, Edit
from workbench.editing.edits.plan import Call
from workbench.errors import TableError
from workbench.model.read import read
from workbench.model.spec import Spec, placed_rows
from workbench.rows import edits
from workbench.rows.frame import nest
from workbench.rows.row import Row


@dataclass(frozen=True)
class SetTable(Edit):
    """Makes the model match a whole table."""

    rows: Row
    summary: str = "Applied an edited table."

    def call(self) -> Call:
        return Call("table", (self.rows,))

    def stage(self, draft: Draft) -> None:
        draft.set_rows(draft.rows(), self.rows, self.summary, refill=True)


@dataclass(frozen=True)
class WriteDiff(Edit):
    """Makes the writes that turn the rows `before` into others, such as those of a file."""

    before: Row
    diff: RowDiff

    def stage(self, draft: Draft) -> None:
        draft.write_diff(self.before, self.diff, "")


@dataclass(frozen=True)
class Append(Edit):
    """Adds rows or a module to the model's last branch, for `wb.extend`."""

    spec: Spec | nn.Module
    depth: int | None = None

    def stage(self, draft: Draft) -> None:
        before = rows = draft.rows()
        modules: list[nn.Module] = []
        flat = placed_rows(self.spec, modules)
        if flat[0].depth == 0:
            start = self.depth or _deepest_container(before) + 1
            if start < 1:
                raise TableError(f"depth counts from 1, not {self.depth}.")
            trees = [(start, row) for row in nest(flat)]
        else:
            # Each row that is shallower than all before it starts a tree of its own.
            least = accumulate((placed.depth for placed in flat), min)
            tops = [at for at, depth in enumerate(least) if flat[at].depth == depth]
            spans = zip(tops, [*tops[1:], None], strict=True)
            trees = [(flat[first].depth, nest(flat[first:last])[0]) for first, last in spans]
        is_copied = isinstance(self.spec, pd.DataFrame)
        for depth, row in trees:
            rows = edits.append(rows, edits.as_copy(row) if is_copied else row, depth)
        adopted, trust = list(map(read, modules)), draft.state.trust
        diff = diff_rows(before, rows, trust, draft.placement, refill=True, adopted=adopted)
        draft.write_diff(before, diff, f"Appended {', '.join(row.module for _, row in trees)}.")


def _deepest_container(root: Row) -> int:
    """The depth of the last of the containers that lead down the model's last branch."""
    depth, row, deepest = 0, root, 0
    while not ((kind := KINDS.get(row.module)) and kind.implied):
        if kind and kind.container:
            deepest = depth
        if not row.children or (depth and not kind):
            break
        depth, row = depth + 1, row.children[-1]
    return deepest
