"""The panel that shows the edits and the model as Python."""

from collections.abc import Callable

from workbench.files.model_files import to_python
from workbench.model import interrupts, progress
from workbench.widgets.grid.refusals import Refusal
from workbench.widgets.protocol.panels import CodeListing
from workbench.widgets.source import Source
from workbench.widgets.views import CodeListings


class CodePanel:
    """Shows the two listings. They are written only while the panel is open."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.is_open = False
        self.widget = CodeListings().add_class("wb-code-area")

    def toggle(self) -> None:
        self.is_open = not self.is_open
        self.refresh()

    def refresh(self) -> None:
        if not self.is_open:
            self.widget.listings = []
            return
        model, call = self._source.session.view.model, self._source.model_call()
        self.widget.listings = [self._edits(), _listing("Model", call, lambda: to_python(model))]

    def refresh_names(self) -> None:
        """Follow a cell, a save or another input, none of which changes the model's source."""
        if self.widget.listings:
            model = self.widget.listings[1].copy()
            model["call"] = self._source.model_call()
            self.widget.listings = [self._edits(), model]

    def _edits(self) -> CodeListing:
        return _listing("Edits", self._source.script_call(), self._source.edits)


def _listing(title: str, call: str, write: Callable[[], str]) -> CodeListing:
    code, note = "", "It was stopped. Close and open this panel to write it again."
    try:
        with interrupts.shielded(), interrupts.skippable(), progress.task("Writing the code"):
            code, note = write(), ""
    except Exception as error:  # The edit that asked for this has been made all the same.
        note = str(Refusal.of(error).error)
    return {"title": title, "call": call, "code": code, "note": note}
