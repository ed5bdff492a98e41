"""The selected rows, which the grid, the charts and the inspector share."""

from workbench.model.lock import model_lock
from workbench.session.session import Session
from workbench.widgets.screen.layout import Panels


class Selection:
    """Holds the keys of the selected rows, and shows them in every panel."""

    def __init__(self, session: Session, panels: Panels) -> None:
        self._session, self._panels = session, panels
        self.keys: list[str] = []
        panels.overview.on_row_click(self._chart_clicked)

    @model_lock()
    def select(self, keys: list[str], source: str | None = None) -> None:
        """Set the selection of all views but the `source`, which may have moved on already."""
        self._panels.grid.post({"type": "select", "keys": keys, "source": source})
        if keys != self.keys:
            self.keys = keys
            self.show()

    def show(self, *, charts_only: bool = False) -> None:
        panels = self._panels
        paths, snapshot = panels.table.paths(self.keys), panels.snapshot()
        if not charts_only and (index := self._session.view.index):
            panels.table.show_neighbours(paths)
            rows = {path: index.rows[index.positions[path]] for path in paths}
            panels.inspector.show(rows, index.shapes)
        chosen = self.keys[0] if paths else ""
        panels.overview.mark_row(snapshot.paths.get(chosen) if snapshot else None)
        result = snapshot.result if snapshot and not snapshot.stale else None
        panels.inspector.show_measured(
            result, panels.overview.feed.timeline, panels.overview.cursor
        )

    def _chart_clicked(self, path: str) -> None:
        paths = snapshot.paths if (snapshot := self._panels.snapshot()) else {}
        self.select([key for key in paths if paths[key] == path])
