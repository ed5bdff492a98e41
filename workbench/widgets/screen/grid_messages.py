"""Answers the messages of the grid's views."""

from collections.abc import Callable

from workbench.files.model_files import to_python
from workbench.model.lock import model_lock
from workbench.session.session import Session
from workbench.widgets.grid.cells import suggested_options
from workbench.widgets.grid.refusals import Refusal, alone_label
from workbench.widgets.panels.status import STOPPED
from workbench.widgets.protocol.grid import (
    EditArguments,
    GestureMessage,
    GridMessage,
    RefusalInfo,
    Reply,
    SourceRequest,
)
from workbench.widgets.screen.commands import Commands
from workbench.widgets.screen.layout import Panels
from workbench.widgets.screen.selection import Selection
from workbench.widgets.screen.updates import Updates

_OUTDATED = "That was not done, because its rows changed while it waited for the kernel."


class GridMessages:
    """Turns a view's message into a selection or a command, and replies to it."""

    def __init__(
        self,
        session: Session,
        panels: Panels,
        selection: Selection,
        updates: Updates,
        commands: Commands,
        script: Callable[[], str],
    ) -> None:
        self._session, self._panels, self._selection = session, panels, selection
        self._updates, self._commands, self._script = updates, commands, script

    def receive(self, message: GridMessage) -> None:
        try:
            with model_lock(may_stop=message["type"] in ("select", "gesture")):
                self._answer(message)
        except KeyboardInterrupt:  # Stop, during the wait for a training step.
            self._panels.status.say_stopped()
            if message["type"] == "gesture":
                self._panels.grid.post(_refused(message, STOPPED))
            elif message["type"] == "select":
                self._selection.skip(message["keys"], message["view"])

    def _answer(self, message: GridMessage) -> None:
        # A thread or another widget's callback can change a model outside any cell. In a large
        # model, an edit checks for that itself, and a selection waits until the user is idle.
        index = self._session.view.index
        if not (index and index.has_submodels and message["type"] in ("select", "gesture")):
            self._updates.catch_up(thorough=False)
        if message["type"] == "hello":
            self._panels.grid.resend()
            self._selection.select(self._selection.keys)
        elif message["type"] == "select":
            self._selection.select(message["keys"], message["view"])
        elif message["type"] == "ask":
            self._panels.grid.post(self._reply_with_source(message))
        elif message["type"] == "gesture":
            self._panels.grid.post(self._reply_to_gesture(message))

    def _reply_with_source(self, message: SourceRequest) -> Reply:
        reply: Reply = {"type": "reply", "id": message["id"], "keys": [], "refusal": None}
        try:
            is_script = message["what"] == "script"
            reply["text"] = self._script() if is_script else to_python(self._session.view.model)
        except Exception as error:
            reply["refusal"] = {"message": str(Refusal.of(error).error), "column": None}
        return reply

    def _reply_to_gesture(self, message: GestureMessage) -> Reply:
        grid, view = self._panels.grid, message["view"]
        if grid.is_outdated(message):
            self._panels.status.say(_OUTDATED, alarm=True)
            return _refused(message, _OUTDATED)
        with grid.edited_by(view):
            outcome = self._commands.run(message["name"], message["arguments"], view)
        if not isinstance(outcome, Refusal):
            return {"type": "reply", "id": message["id"], "keys": outcome, "refusal": None}
        refusal = self._describe(
            outcome, message["arguments"] if message["name"] == "edit" else None
        )
        return {"type": "reply", "id": message["id"], "keys": [], "refusal": refusal}

    def _describe(self, refusal: Refusal, typed: EditArguments | None) -> RefusalInfo:
        """A refusal for the grid, with what it can offer if the user had typed in a row."""
        path = next(iter(self._panels.table.paths([typed["key"]])), None) if typed else None
        info: RefusalInfo = {"message": refusal.message_at(path), "column": refusal.error.column}
        cells = typed["cells"] if typed else {}
        if refusal.is_tied:
            info["alone"] = alone_label(1 + len(typed["others"]) if typed else 1)
        elif typed and info["column"] == "options" and "module" in cells and "options" not in cells:
            rows = self._commands.keyed_rows()
            row = rows.row(typed["key"]) if typed["key"] in rows else None
            info["options"] = suggested_options(cells["module"], row)
        return info


def _refused(message: GestureMessage, why: str) -> Reply:
    refusal: RefusalInfo = {"message": why, "column": None}
    return {"type": "reply", "id": message["id"], "keys": [], "refusal": refusal}
