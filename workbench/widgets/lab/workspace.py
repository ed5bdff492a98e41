"""A screen under the bar that chooses the model's input and data."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from workbench.session.events import Event, InputsChanged, ModelChanged
from workbench.session.session import Session
from workbench.widgets import ui
from workbench.widgets.lab.input_bar import InputBar
from workbench.widgets.panels.columns import DATA
from workbench.widgets.screen.screen import Screen
from workbench.widgets.source import Source
from workbench.widgets.views import close_all, set_class


class Workspace:
    """The input bar and the screen of one session, which it closes with itself."""

    def __init__(
        self,
        session: Session,
        folder: Path,
        choice: Mapping[str, str],
        *,
        chosen: Callable[[dict[str, str]], None],
        source: Callable[[Session], Source],
        variables: Mapping[str, Any] | None = None,
        may_edit: bool = False,
    ) -> None:
        """`chosen` is told of each new choice. The bar takes the names of `variables`.

        With `may_edit`, the model is fitted to the data of `choice`.
        """
        self.session = session
        self.bar = InputBar(session, folder, choice, chosen, variables, may_edit)
        screen = self.screen = Screen(session, has_input_bar=True, source=source)
        screen.show()
        if self.bar.fitted:
            screen.panels.status.report(self.bar.fitted, None, has_example=False)
        self._show_columns()
        self.widget = ui.VBox([self.bar.widget, screen.widget]).add_class("wb-workspace")
        session.events.subscribe(self._on_event)

    def close(self) -> None:
        self.session.events.unsubscribe(self._on_event)
        self.screen.close()
        self.session.close()
        self.bar.close()
        close_all(self.widget)

    def _on_event(self, event: Event) -> None:
        if isinstance(event, InputsChanged | ModelChanged):
            self.bar.follow_data()
        if isinstance(event, InputsChanged):
            self._show_columns()
        # The browser must know this before it closes a tab, and a busy kernel would not answer.
        set_class(self.widget, "wb-is-training", self.session.trainer.has_own_loop)
        self.bar.set_training(self.session.trainer.is_training)

    def _show_columns(self) -> None:
        """Before anything has run, they are all that there is to see."""
        overview, view = self.screen.panels.overview, self.session.view
        if DATA in overview.tabs.labels and view.snapshot is None and view.run is None:
            overview.open_tab(DATA)
