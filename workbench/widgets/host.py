"""The owner of a session and of its screen. It imports no display library until it is shown."""

from typing import TYPE_CHECKING, Any

import pandas as pd
from torch import nn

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


def open_screen_of(host: ScreenHost) -> "Screen | None":
    """A host's screen, unless it has been closed or never shown."""
    return host._screen


def is_host_of(value: Any, owned: Session | nn.Module) -> bool:
    """Whether a value is the bench of a session, which may be a weak proxy, or of a model."""
    session = getattr(value, "_session", None) if issubclass(type(value), ScreenHost) else None
    return session is not None and (session == owned or session.view.model is owned)


def model_of(value: Any) -> nn.Module | None:
    """The value if it is a model, or its model if it is a bench."""
    if issubclass(type(value), ScreenHost):
        session: Session | None = getattr(value, "_session", None)
        return session.view.model if session else None
    return value if issubclass(type(value), nn.Module) else None
