"""What the dialogs for files have in common. They lie over the grid, and report in place."""

from collections.abc import Callable, Sequence
from html import escape
from pathlib import Path

import ipywidgets as widgets

from workbench.errors import TableError
from workbench.model import interrupts, progress
from workbench.session.session import Session
from workbench.widgets import ui
from workbench.widgets.grid.refusals import Refusal
from workbench.widgets.panels.status import STOPPED
from workbench.widgets.source import Source
from workbench.widgets.views import button, set_class


class FileDialog:
    """A title, a subclass's controls, a message, and buttons.

    Its widgets are made when it first opens, since most screens never need them.
    """

    title: str

    def __init__(self, session: Session, source: Source) -> None:
        self._session, self._source = session, source
        self.widget = ui.VBox().add_class("wb-dialog").add_class("wb-file-dialog")
        # The file that the user has been warned about replacing.
        self._may_replace: Path | None = None
        self.close()

    def open(self) -> None:
        if not self.widget.children:
            self._message = ui.HTML()
            close = button("close-dialog", lambda _: self.close(), "Close", "Close the dialog")
            above, below, buttons = self._make()
            row = ui.HBox([*buttons, close.add_class("wb-offer")]).add_class("wb-dialog-buttons")
            title = ui.HTML(f"<b>{self.title}</b>")
            self.widget.children = (title, *above, self._message, *below, row)
        self.say("")
        self._reset()
        set_class(self.widget, "wb-hidden", False)

    def close(self) -> None:
        self._may_replace = None
        set_class(self.widget, "wb-hidden", True)

    def say(self, text: str, *, alarm: bool = False) -> None:
        self._message.value = f'<span role="{"alert" if alarm else "status"}">{escape(text)}</span>'
        set_class(self._message, "wb-hidden", not text)

    def _make(self) -> tuple[Sequence[widgets.Widget], ...]:
        """The controls above the message, those below it, and the buttons."""
        raise NotImplementedError

    def _reset(self) -> None:
        """Bring the controls up to date, as the dialog opens."""
        raise NotImplementedError

    def _folder(self) -> Path:
        return self._source.file.parent

    def _button(self, label: str, tooltip: str, action: Callable[[], object]) -> ui.Button:
        made = button("once", lambda _: self._attempt(action), label, tooltip)
        return made.add_class("wb-offer")

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            with interrupts.stoppable(), progress.task(self.title):
                action()
        except KeyboardInterrupt:
            self.say(STOPPED)
        except Exception as error:  # A handler's exception would otherwise go unseen.
            self.say(str(Refusal.of(error).error), alarm=True)

    def _confirm_replacing(self, path: Path, label: str) -> None:
        """Refuse the first press of the button with this label, if the path is taken."""
        warned, self._may_replace = self._may_replace, None
        if path.exists() and path != warned:
            self._may_replace = path
            raise TableError(f"{path.name} exists already. Press {label} again to replace it.")
