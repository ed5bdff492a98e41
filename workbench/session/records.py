"""The last part of every edit: the model's stored sizes and configs follow it."""

from typing import Any

from torch import nn

from workbench.editing.metadata.snapshot import MetadataSnapshot
from workbench.editing.metadata.writer import MetadataWriter
from workbench.model.read import unwrap
from workbench.model.writes import Write
from workbench.rows.row import is_within
from workbench.session.report import Report
from workbench.session.trace_cache import TraceCache


def update_records(
    records: MetadataSnapshot, model: nn.Module, example: Any, looks: TraceCache
) -> tuple[list[Write], Report]:
    """Returns the writes that undo the update, and what the edit's report is to say of it."""
    model = unwrap(model)
    latest = looks.cached(model)
    root = records.root if records.path else model
    amendments = MetadataWriter(root, example, lambda: looks.recent(model))
    records.update(root, amendments)
    if latest and amendments.undo and amendments.keeps_pass:
        looks.restamp(latest)
    followed: dict[str, dict[str, Any]] = {}
    for path, values in amendments.followed.items():
        # What has changed in the model around the bench's is listed under the root.
        own = path.removeprefix(records.path).lstrip(".") if is_within(path, records.path) else ""
        followed.setdefault(own, {}).update(values)
    return amendments.undo, Report("", followed=followed, notes=tuple(amendments.notes))
