"""Joins the panels, the selection, the commands and the updates into the screen of a session."""

from collections.abc import Callable
from typing import Any
from weakref import proxy

import pandas as pd

from workbench.model.lock import model_lock
from workbench.session.session import Session
from workbench.widgets.after_cells import AfterCells
from workbench.widgets.grid.columns import GRADIENTS
from workbench.widgets.screen.commands import Commands
from workbench.widgets.screen.grid_messages import GridMessages
from workbench.widgets.screen.layout import Panels
from workbench.widgets.screen.selection import Selection
from workbench.widgets.screen.updates import Updates
from workbench.widgets.source import Source
from workbench.widgets.still.picture import StillPicture


class Screen:
    """The grid with its toolbars and panels, for one session.

    Attributes:
        source: Writes the Python that the screen shows.
    """

    def __init__(
        self,
        session: Session,
        *,
        has_input_bar: bool = False,
        source: Callable[[Session], Source] = Source,
    ) -> None:
        """`has_input_bar` says that the screen is under a bar that chooses the input and data."""
        # Widgets refer to each other in cycles, which would keep the model alive after `close`.
        # So this is the only strong reference to the session.
        self._open_session: Session | None = session
        self._session: Session = (session := proxy(session))
        self.source = source(session)
        panels = self.panels = Panels(
            session,
            self.source,
            command=lambda *given: self.commands.run(*given),
            command_on_selection=lambda name, **given: self.commands.run_on_selection(name, given),
            show_run=lambda: self.updates.show_run(),
        )
        self.widget = panels.widget
        self.selection = Selection(session, panels)
        self.updates = Updates(session, panels, self.selection)
        self.commands = Commands(session, panels, self.selection, self.updates, has_input_bar)
        self.messages = GridMessages(
            session, panels, self.selection, self.updates, self.commands, self.source.cell
        )
        if session.view.snapshot or session.view.run:
            panels.grid.show_group(GRADIENTS)
        self._is_new = True
        panels.grid.on_message(self.messages.receive)
        session.events.subscribe(self.updates.on_event)
        self._after_cells = AfterCells(self._cell_ran)

    @model_lock()
    def show(self, shapes: pd.DataFrame | None = None) -> None:
        """Bring the screen up to date. `shapes` are the model's present ones, if they are known."""
        self.updates.catch_up()
        if self._is_new and self._session.view.is_batch_latest:
            self.panels.overview.show_batch()
        self._is_new = False
        self.updates.refresh(shapes)
        self.updates.show_checks()

    @model_lock()
    def mimebundle(self) -> dict[str, Any]:
        """The widget and its still picture, for a cell's output."""
        still = self.panels.still = self.panels.still or StillPicture(self.widget)
        self.panels.show_still()
        return still.mimebundle()

    def close(self) -> None:
        self._after_cells.close()
        self._session.events.unsubscribe(self.updates.on_event)
        self.commands.close()
        self.panels.close()
        self._open_session = None

    def _cell_ran(self) -> None:
        self.updates.catch_up()
        self.panels.code.refresh_names()
        self.panels.comparison.list_models()
