"""What has become of a document's model since it was read or saved."""

from collections.abc import Callable, Mapping
from typing import Any

from workbench.session.history import Step
from workbench.session.report import Report
from workbench.session.script import Line
from workbench.session.session import Session
from workbench.widgets.lab.draft import Draft


class Unsaved:
    """Follows a session to tell whether it has edits or trained weights that no file has."""

    def __init__(
        self,
        session: Session,
        sources: Mapping[str, str | None],
        report: Callable[[Mapping[str, Any]], None],
        *,
        is_edited: bool,
    ) -> None:
        """`report` gets the draft's news whenever there is something to tell."""
        self._session, self._report = session, report
        self.draft = Draft(session, sources)
        self.has_weights = self._was_trained = False
        # The saved table's place in the history, or None if no undo leads to it.
        self._saved: tuple[int, Step | None] | None = None if is_edited else self._position()
        self._steps = 0
        # Before the screen, which uses up the news of an excerpt.
        session.listeners.insert(0, self._changed)
        session.runs.listeners.append(self._run_began)

    @property
    def has_edits(self) -> bool:
        return self._position() != self._saved

    def note_save(self, *, edits: bool, weights: bool) -> None:
        self.has_weights &= not weights
        if edits:
            self._saved, self.draft = self._position(), Draft(self._session)

    def note_other_format(self, *, had_weights: bool) -> None:
        """The file has been given another suffix, and is not of that format until it is saved."""
        self._saved = None
        self.has_weights |= had_weights

    def script_lines(self) -> list[Line] | None:
        """The edits since the save, unless the table was reached another way."""
        history = self._session.history
        if self._saved is None or self._saved[1] in history.redoable:
            return None
        lines, (count, step) = history.lines, self._saved
        return (
            lines[count:] if step is None or lines[count - 1 : count] == step.lines[-1:] else None
        )

    def _position(self) -> tuple[int, Step | None]:
        history = self._session.history
        return len(history.lines), next(reversed(history.undoable), None)

    def _changed(self, report: Report | None) -> None:
        if report:
            # After a save, restoring a version may bring back other trained weights.
            self.has_weights |= self._was_trained
            self._report(self.draft.news())

    def _run_began(self) -> None:
        assert self._session.runs.latest
        timeline, self._steps = self._session.runs.latest._history, 0
        timeline.listeners.append(lambda: self._stepped(timeline.steps))

    def _stepped(self, steps: int) -> None:
        is_news, self._steps = steps > self._steps and not self.has_weights, steps
        if is_news:
            self.has_weights = self._was_trained = True
            self._report({})
