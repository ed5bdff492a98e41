"""The panel that shows the edits and the model as Python."""

from workbench.files.model_files import to_python
from workbench.session.session import Session
from workbench.widgets.grid.refusals import Refusal
from workbench.widgets.protocol.panels import CodeListing
from workbench.widgets.views import CodeListings


class CodePanel:
    """Shows the two listings. They are written only while the panel is open."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.is_open = False
        self.widget = CodeListings().add_class("wb-code-area")

    def toggle(self) -> None:
        self.is_open = not self.is_open
        self.refresh()

    def refresh(self) -> None:
        self.widget.listings = [self._edits(), self._model()] if self.is_open else []

    def _edits(self) -> CodeListing:
        code = self._session.script()
        return {"title": "Edits", "call": "bench.script()", "code": code, "note": ""}

    def _model(self) -> CodeListing:
        try:
            code, note = to_python(self._session.view.model), ""
        except Exception as error:  # The edit that asked for this has been made all the same.
            code, note = "", str(Refusal.of(error).error)
        return {"title": "Model", "call": "wb.to_python(bench.model)", "code": code, "note": note}
