"""The Compare tab. It chooses the other model, and sums up the grid's status and error columns."""

from collections.abc import Callable
from html import escape

from torch import nn

from workbench.editing.row_keys import is_operation_key
from workbench.errors import TableError
from workbench.session.session import Session
from workbench.widgets import ui
from workbench.widgets.grid.measured import COMPARE
from workbench.widgets.host import model_of
from workbench.widgets.namespace import outermost, value_of
from workbench.widgets.panels.row_links import RowLinks
from workbench.widgets.source import Source
from workbench.widgets.views import button, hide_label, set_class

_BEFORE = "the model before the last edit"
_WELCOME = "Compare runs both models on the example, and finds the rows at which they part."
_COUNTED = {
    "differs": "differing",
    "follows": "following",
    "same": "same",
    "unmatched": "unmatched",
}
_STALE = "From before the last change. Press Compare again."


class Comparison:
    """Lists the notebook's other models while it is open."""

    def __init__(self, session: Session, source: Source, command: Callable[..., object]) -> None:
        self._session, self._source, self._is_open = session, source, False
        self._other = hide_label(ui.Dropdown(options=[_BEFORE], tooltip="The other model"))
        self._clear = button("uncompare", command, "Clear", "Take the comparison out of the grid")
        start = button("compare_with", command, "Compare with", _WELCOME, "code-fork")
        bar = ui.HBox([start.add_class("wb-once"), self._other, self._clear])
        self._summary, self._code = ui.HTML(), ui.HTML()
        self._causes = RowLinks(command, "root")
        # Of the last comparison that this tab made: the other model, the call, and the result.
        self._name = self._call = ""
        self._frame: object = None
        body = ui.VBox([self._summary, self._causes.widget, self._code])
        self.widget = ui.VBox([bar.add_class("wb-toolbar"), body.add_class("wb-outcome")])
        self.widget.add_class("wb-what-if")
        self.show()

    def set_open(self, is_open: bool) -> None:
        self._is_open = is_open
        self.list_models()

    def list_models(self) -> None:
        if not self._is_open:
            return
        own, chosen = set(self._session.view.model.modules()), self._other.value
        found = outermost(lambda value: model_of(value) is not None)
        names = [_BEFORE, *(name for name, value in found if _is_other(model_of(value), own))]
        # A menu that is given options goes back to its first, which the browser must not see.
        with self._other.hold_sync():
            self._other.options = names
            self._other.value = chosen if chosen in names else _BEFORE

    def compare(self, *, operations: bool) -> None:
        self._compare(self._other.value, operations)

    def add_operations(self) -> None:
        """Repeat a comparison of this tab's that is still current, and has only rows."""
        found = self._session.view.measurements.get(COMPARE)
        is_own = found and found.frame is self._frame and not found.is_stale
        if found and is_own and not any(map(is_operation_key, found.keys.values())):
            self._compare(self._name, operations=True)

    def show(self) -> None:
        found = self._session.view.measurements.get(COMPARE)
        set_class(self._clear, "wb-hidden", found is None)
        if found is None or found.is_stale:
            self._summary.value, self._code.value = _STALE if found else _WELCOME, ""
            self._causes.show("", {})
            return
        name = self._name if self._frame is found.frame else ""
        statuses = found.frame["status"]
        counts = ", ".join(f"{(statuses == s).sum():,} {word}" for s, word in _COUNTED.items())
        error = found.frame["error"].dropna().get("")
        output = "" if error is None else f" The relative error of the output is {error:.2g}."
        against = escape(name or found.about)
        self._summary.value = (
            f'<p role="status">Rows against <b>{against}</b>: {counts}.{output}</p>'
        )
        causes = {
            p: found.keys[p] for p in statuses.index[statuses == "differs"] if p in found.keys
        }
        self._causes.show("The differences begin at" if causes else "", causes)
        call = self._source.on_bench(self._call)
        self._code.value = f"<code>{escape(call)}</code>" if name else ""

    def _compare(self, name: str, operations: bool) -> None:
        value = None if name == _BEFORE else value_of(name)
        if (other := model_of(value)) is None and name != _BEFORE:
            raise TableError(f"The kernel has no model called {name} any more.")
        self._session.whatif.compare(other, operations=operations)
        self._name, self._frame = name, self._session.view.measurements[COMPARE].frame
        arguments = [name + ".model" * (other is not value)] * (other is not None)
        self._call = f"bench.compare({', '.join(arguments + ['operations=True'] * operations)})"
        self.show()


def _is_other(model: nn.Module | None, own: set[nn.Module]) -> bool:
    """A loss or a transform is a module too, but has no parameters."""
    return model is not None and model not in own and any(m._parameters for m in model.modules())
