"""The selected rows, which the grid, the charts and the inspector share."""

from contextlib import suppress

from workbench.editing.model_index import LARGE, ModelIndex
from workbench.errors import TableError
from workbench.model import interrupts
from workbench.model.lock import model_lock
from workbench.session.profiles import PROFILE
from workbench.session.session import Session
from workbench.widgets.screen.layout import Panels

# A pass with at most this many of torch's operations is made as quickly as a chart.
_QUICK_PASS = 3000


class Selection:
    """Holds the keys of the selected rows, and shows them in every panel."""

    def __init__(self, session: Session, panels: Panels) -> None:
        self._session, self._panels = session, panels
        self.keys: list[str] = []
        # The step of the history at which the user last chose a row.
        self._chosen_at: int | None = None
        panels.overview.on_row_click(self._chart_clicked)
        panels.profile.chart.on_row_click(self._profile_clicked)

    @interrupts.shielded()
    @model_lock()
    def select(self, keys: list[str], source: str | None = None, *, by_edit: bool = False) -> None:
        """Set the selection of all views but the `source`, which may have moved on already."""
        self._panels.table.reveal(keys)
        self._panels.grid.post({"type": "select", "keys": keys, "source": source})
        if keys != self.keys:
            self.keys, self._chosen_at = keys, None if by_edit else self._session.view.step
            self.show()

    def skip(self, keys: list[str], source: str) -> None:
        """The newly selected rows could not be read, and no panel may act on the old ones."""
        self._panels.grid.post({"type": "select", "keys": keys, "source": source})
        self.keys = []
        self._panels.inspector.clear()
        self._panels.prune.select([])

    @interrupts.shielded()
    def show(self, *, charts_only: bool = False) -> None:
        panels = self._panels
        paths, snapshot = panels.table.paths(self.keys), panels.snapshot()
        if not charts_only and (index := self._session.view.index):
            self._show_rows(paths, index)
            panels.prune.select([path for path in paths if path in index.positions])
        chosen = self.keys[0] if paths else ""
        panels.overview.mark_row(snapshot.paths.get(chosen) if snapshot else None)
        # A run, or a batch that ran without operations, has no figures of them.
        is_measured = snapshot and not snapshot.stale and chosen in snapshot.paths
        result = snapshot.result if snapshot and is_measured else None
        panels.inspector.show_measured(
            result, panels.overview.feed.timeline, panels.overview.cursor
        )

    def _show_rows(self, paths: list[str], index: ModelIndex) -> None:
        table, inspector, first = self._panels.table, self._panels.inspector, next(iter(paths), "")
        if first and not table.operations.listing and self._may_trace(index):
            with suppress(TableError):  # The inspector's button asks again, and says why not.
                table.operations.require_listing()
        listing = table.operations.listing
        operations = listing.operations if listing else {}
        rows = {path: operations.get(path) or index.rows[index.positions[path]] for path in paths}
        shapes = listing.shapes if listing and first in operations else index.shapes
        table.show_neighbours(paths)
        inspector.show(rows, shapes)
        self._panels.ablation.follow(first)
        is_called = bool(first) and (first in operations or shapes.at[first, "input"] is not None)
        inspector.origin.show_feeders(table.operations.feeders(first), is_called=is_called)

    def _may_trace(self, index: ModelIndex) -> bool:
        """Whether to find what feeds a row unasked. An edit never waits for that."""
        is_small = len(index.rows) <= LARGE and "note" not in index.shapes.attrs
        is_chosen = self._chosen_at == self._session.view.step
        return is_chosen and is_small and len(self._session.trace().ops) <= _QUICK_PASS

    def _chart_clicked(self, path: str) -> None:
        paths = snapshot.paths if (snapshot := self._panels.snapshot()) else {}
        self.select([key for key in paths if paths[key] == path])

    def _profile_clicked(self, path: str) -> None:
        found = self._session.view.measurements.get(PROFILE)
        if found and path in found.keys:
            self.select([found.keys[path]])
