"""Edits that are made without a Workbench. Stored sizes and configs follow these too."""

from collections.abc import Sequence

from torch import nn

from workbench.catalog.registry import KINDS
from workbench.editing.first_layer import move_parts_to_first_layers
from workbench.editing.metadata.layer_lists import built_list_updates, layer_list_updates
from workbench.editing.metadata.snapshot import MetadataSnapshot
from workbench.editing.metadata.writer import MetadataWriter
from workbench.editing.settings import swaps
from workbench.model.build import Builder, prepare
from workbench.model.devices import Placement
from workbench.model.read import read, unwrap
from workbench.model.trust import Trust
from workbench.model.writes import Write, all_or_nothing, perform
from workbench.rows.row import Row, walk


def edit_in_place(model: nn.Module, before: Row, writes: Sequence[Write]) -> None:
    """Make the writes to a model whose rows are `before`."""
    if not (writes and _has_foreign_rows(before)):
        perform(writes)
        return
    records = MetadataSnapshot(model := unwrap(model))
    with all_or_nothing():
        perform(writes)
        perform(swaps(layer_list_updates(before, read(model))))
        records.update(records.root, MetadataWriter(records.root))


def build_model(root: Row, trust: Trust, placement: Placement, *, strict: bool) -> nn.Module:
    """A new model from a table, which may have been edited since it was read from another."""
    rows, decoder = prepare(root, trust)
    is_edited = _has_foreign_rows(rows) and any(_is_edited(row) for _, _, row in walk(root))
    if is_edited and rows.live is not None:
        rows = move_parts_to_first_layers(read(rows.live), rows)
    model = Builder(decoder, placement, strict=strict).build(rows)
    if is_edited:
        perform(swaps(built_list_updates(root, read(model))))
        MetadataSnapshot(model, is_edited=True).update(model, MetadataWriter(model))
    return model


def _has_foreign_rows(root: Row) -> bool:
    return any(row.module not in KINDS for _, _, row in walk(root))


def _is_edited(row: Row) -> bool:
    if row.origin is None or row.module != row.origin.module or row.has_new_options:
        return True
    return tuple(child.name for child in row.children) != row.origin.children
