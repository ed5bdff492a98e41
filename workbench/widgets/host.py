"""The owner of a session and of its screen. It imports no display library until it is shown."""

from typing import TYPE_CHECKING

import pandas as pd

from workbench.session.session import Session

if TYPE_CHECKING:
    from workbench.widgets.screen.screen import Screen


class ScreenHost:
    """The base class of Workbench. All displays of one host share one screen."""

    __slots__ = ("__weakref__", "_screen", "_session")

    def __init__(self, session: Session) -> None:
        self._session = session
        self._screen: Screen | None = None

    def _open_screen(self, shapes: pd.DataFrame | None = None) -> "Screen":
        from workbench.widgets.screen.screen import Screen

        self._screen = self._screen or Screen(self._session)
        self._screen.show(shapes)
        return self._screen

    def _close_screen(self) -> None:
        if self._screen:
            self._screen.close()
        self._screen = None


def screen_of(host: ScreenHost) -> "Screen":
    """A host's screen, brought up to date."""
    return host._open_screen()
