"""Turns gestures on operations into the same edits as those of rows, with the operations' paths."""

from collections.abc import Sequence

from workbench.editing.edits.draft import Draft
from workbench.editing.edits.structure import Replace
from workbench.editing.row_keys import is_operation_key, operation_keys, owner_key
from workbench.errors import TableError
from workbench.model.read import unwrap
from workbench.rows.row import is_within
from workbench.widgets.grid.cells import split_module
from workbench.widgets.protocol.grid import TypedCells

GONE = "That row is not in the model."
FIXED_IN_FORWARD = (
    "An operation is part of its row's forward. You can type a kind in its module cell, delete it, "
    "or add a row after it."
)


def operation_paths(draft: Draft, keys: Sequence[str]) -> list[str]:
    """The paths of the selected operations, except those that are inside a selected row."""
    if not (chosen := set(filter(is_operation_key, keys))):
        return []
    row_keys = draft.state.keys.of(draft.rows())
    flow = draft.traces.with_operations(unwrap(draft.model)).dataflow
    known = operation_keys(row_keys, flow.operations) if flow else {}
    if chosen.difference(known.values()):
        raise TableError(GONE)
    paths, selected = {key: path for path, key in row_keys.items()}, set(keys)
    rows = [path for path, key in row_keys.items() if key in selected]
    return [
        path
        for path, key in known.items()
        if key in chosen and not any(is_within(paths[owner_key(key)], row) for row in rows)
    ]


def replace_operations(draft: Draft, keys: Sequence[str], cells: TypedCells) -> None:
    if "module" not in cells:
        raise TableError(FIXED_IN_FORWARD)
    if paths := operation_paths(draft, keys):
        module, inline = split_module(cells["module"])
        draft.add(Replace(paths, module, cells.get("options", inline)))
