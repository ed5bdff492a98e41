"""The button under a finding of NaN, which opens that step's batch in a grid."""

from html import escape

from workbench.errors import TableError
from workbench.model import interrupts
from workbench.session.failed_batch import open_failed
from workbench.session.runs import Recording
from workbench.widgets import ui
from workbench.widgets.panels.status import STOPPED
from workbench.widgets.screen.screen import Screen
from workbench.widgets.views import button, set_class

_TOOLTIP = "Run that batch on a copy of the model from before the step, and show it in a grid"


class FailedBatch:
    """The button, and the screen that it opens. Both are hidden while no batch is kept."""

    def __init__(self, run: Recording) -> None:
        self._run = run
        self._screen: Screen | None = None
        self._button = button("open-batch", lambda _: self._toggle(), "", _TOOLTIP, "table")
        self._problem = ui.HTML()
        self._bar = ui.HBox([self._button, self._problem]).add_class("wb-toolbar")
        self.widget = ui.VBox([self._bar]).add_class("wb-failed-batch")
        self.refresh()

    def refresh(self) -> None:
        failed = self._run.failed_step
        set_class(self.widget, "wb-hidden", failed is None or failed.value is None)
        if failed:
            verb = "Close" if self._screen else "Open"
            self._button.description = f"{verb} the batch of step {failed.failure.step:,}"

    def _toggle(self) -> None:
        shown, self._screen, self._problem.value = self._screen, None, ""
        if shown is None and (failed := self._run.failed_step):
            try:
                with interrupts.stoppable():
                    session = open_failed(self._run, failed)
                self._screen = Screen(session)
                self._screen.show()
            except KeyboardInterrupt:
                self._problem.value = STOPPED
            except TableError as error:
                self._problem.value = escape(error.cause)
        self.widget.children = [self._bar, *([self._screen.widget] if self._screen else [])]
        if shown:
            shown.close()
        self.refresh()
