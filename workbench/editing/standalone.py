"""Builds a new model from rows. Its stored sizes and configs follow any edit of the table."""

from typing import Any

from torch import nn

from workbench.analysis.trace import Trace, trace
from workbench.catalog.registry import KINDS
from workbench.editing.first_layer import move_parts_to_first_layers
from workbench.editing.infer import with_input_sizes
from workbench.editing.metadata.layer_lists import built_list_updates
from workbench.editing.metadata.snapshot import MetadataSnapshot
from workbench.editing.metadata.writer import MetadataWriter
from workbench.editing.settings import swaps
from workbench.model.build import Builder, prepare
from workbench.model.devices import Placement
from workbench.model.read import read
from workbench.model.trust import Trust
from workbench.model.writes import perform
from workbench.rows.row import Row, walk
from workbench.seeds import random_state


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


def build_for_example(root: Row, example: Any, trust: Trust, placement: Placement) -> nn.Module:
    """`build_model`, with the input sizes that the rows leave out taken from an example."""

    def trace_rows(rows: Row) -> Trace:
        rewind = random_state(filter(None, [placement.device]))
        model = build_model(rows, trust, placement, strict=True)
        rewind()
        return trace(model, example)

    root = root if example is None else with_input_sizes(root, trace_rows)
    return build_model(root, trust, placement, strict=True)


def _has_foreign_rows(root: Row) -> bool:
    return any(row.module not in KINDS for _, _, row in walk(root))


def _is_edited(row: Row) -> bool:
    if row.origin is None or row.module != row.origin.module or row.has_new_options:
        return True
    return tuple(child.name for child in row.children) != row.origin.children
