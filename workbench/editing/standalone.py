"""Edits that are made without a Workbench. Stored sizes and configs follow these too."""

from collections.abc import Sequence

from torch import nn

from workbench.catalog.registry import KINDS
from workbench.editing.amendments import Amendments, module_at
from workbench.editing.first_layer import with_parts_in_first_layers
from workbench.editing.layer_lists import restacked
from workbench.editing.records import Records
from workbench.model.build import Builder, prepare
from workbench.model.devices import Placement
from workbench.model.read import read, unwrap
from workbench.model.settings import swaps
from workbench.model.trust import Trust
from workbench.model.writes import Write, all_or_nothing, perform
from workbench.rows.row import Row, walk


def edit_in_place(model: nn.Module, before: Row, writes: Sequence[Write]) -> None:
    """Make the writes to a model whose rows are `before`."""
    if not (writes and _has_foreign_rows(before)):
        perform(writes)
        return
    records = Records(model := unwrap(model))
    with all_or_nothing():
        perform(writes)
        perform(swaps(restacked(before, read(model))))
        records.update(records.root, Amendments(records.root))


def build_model(root: Row, trust: Trust, placement: Placement, *, strict: bool) -> nn.Module:
    """A new model from a table, which may have been edited since it was read from another."""
    rows, decoder = prepare(root, trust)
    is_edited = _has_foreign_rows(rows) and any(_is_edited(row) for _, _, row in walk(root))
    before = read(rows.live) if is_edited and rows.live is not None else None
    if before:
        rows = with_parts_in_first_layers(before, rows)
    model = Builder(decoder, placement, strict=strict).build(rows)
    if before:
        copies = {row.live: module_at(model, path) for path, _, row in walk(rows)}
        perform(swaps(restacked(before, read(model), copies)))
    if is_edited:
        Records(model, is_edited=True).update(model, Amendments(model))
    return model


def _has_foreign_rows(root: Row) -> bool:
    return any(row.module not in KINDS for _, _, row in walk(root))


def _is_edited(row: Row) -> bool:
    if row.origin is None or row.module != row.origin.module or row.has_new_options:
        return True
    return tuple(child.name for child in row.children) != row.origin.children
