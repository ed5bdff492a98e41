"""A list of paths, each of which selects its row when it is clicked."""

from collections.abc import Callable, Mapping
from functools import partial
from html import escape

from workbench.widgets import ui
from workbench.widgets.views import button, set_class

_MOST_LINKS = 12


class RowLinks:
    """A label and the first few of some rows, as buttons."""

    def __init__(self, command: Callable[..., object], root: str) -> None:
        """`root` is what to call the row whose path is empty."""
        self._command, self._root = command, root
        self._label, self._rest = ui.HTML(), ui.HTML()
        # They are reused, since making a widget is slow.
        self._buttons: list[ui.Button] = []
        self._keys: list[str] = []
        self.widget = ui.Box([self._label, self._rest]).add_class("wb-row-links")

    def show(self, label: str, keys: Mapping[str, str]) -> None:
        """`keys` are the rows' keys by path."""
        paths, self._keys = list(keys)[:_MOST_LINKS], list(keys.values())
        self._label.value = escape(label)
        self._rest.value = f"and {len(keys) - len(paths):,} more" * (len(keys) > len(paths))
        for at in range(len(self._buttons), len(paths)):
            self._buttons.append(button("path", partial(self._locate, at), "", "Select this row"))
        self.widget.children = [self._label, *self._buttons, self._rest]
        for each, path in zip(self._buttons, paths, strict=False):
            each.description = path or self._root
        for at, each in enumerate(self._buttons):
            set_class(each, "wb-hidden", at >= len(paths))

    def _locate(self, at: int, _: str) -> None:
        for key in self._keys[at : at + 1]:  # The list may have become shorter since the click.
            self._command("locate", {"key": key})
