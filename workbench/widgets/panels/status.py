"""The lines below the grid: the model's totals, and what the last command did."""

from collections.abc import Callable
from html import escape

import pandas as pd

from workbench.editing.report import Report
from workbench.errors import describe_row
from workbench.model import interrupts
from workbench.widgets import ui
from workbench.widgets.grid.records import format_count, format_quantity
from workbench.widgets.views import button, set_class

STOPPED = "Stopped."


class Status:
    """Shows the totals, the last message or report, and the button that measures drift."""

    def __init__(self, command: Callable[[str], object], named: Callable[[str], str]) -> None:
        """`named` gives the calls in a report the bench's real name."""
        self._named = named
        self._report: Report | None = None
        self._totals = ui.HTML().add_class("wb-totals")
        self._text = ui.HTML().add_class("wb-status-text")
        tooltip = "How far this edit moved the outputs. It takes two passes of the example."
        self._drift = button("drift", command, "Measure drift", tooltip).add_class("wb-offer")
        line = ui.HBox([self._text, self._drift]).add_class("wb-status")
        self.widget = ui.VBox([self._totals, line]).add_class("wb-footer")

    def show_totals(self, shapes: pd.DataFrame, *, training: bool) -> None:
        root = shapes.iloc[0]
        totals = [f"{format_count(root['parameters'])} parameters"]
        if root["output"] is not None and root["flops"]:
            totals.append(format_quantity(root["flops"], "FLOP"))
        totals.append("train mode" if training else "eval mode")
        note = _span(shapes.attrs.get("note", ""), 'class="wb-shapes-note"')
        self._totals.value = f"{' · '.join(totals)} {note}"

    def say(self, message: str, *, alarm: bool = False) -> None:
        self.hide_drift()
        self._text.value = _span(message, f'role="{"alert" if alarm else "status"}"')

    def say_stopped(self) -> None:
        self.say(STOPPED)

    def forget_stop(self) -> None:
        """Other work begins, which would else seem to have been stopped too."""
        if self._text.value == _span(STOPPED, 'role="status"'):
            self.say("")

    def retract(self, sentence: str) -> None:
        self._text.value = self._text.value.replace(escape(sentence), "")

    def report(self, report: Report, problem: str | None, *, has_example: bool) -> None:
        """What was asked for on one line, and all that came of it below."""
        parts = [_span(report.summary, 'class="wb-summary"')]
        if problem is not None:
            parts.append(_span(f"There is a problem at {describe_row(problem)}.", 'role="alert"'))
        details = self._named(repr(report).removeprefix(report.summary).strip())
        parts.append(_span(details, 'class="wb-details"'))
        self._text.value = f'<span role="status">{" ".join(parts)}</span>'
        self._report = report if report.measure and has_example and problem is None else None
        set_class(self._drift, "wb-hidden", self._report is None)

    def measure_drift(self) -> None:
        if report := self._report:
            self.hide_drift()
            shown = self._text.value
            self._text.value = shown + _span("Measuring…", 'class="wb-details"')
            drift = ""
            with interrupts.shielded(), interrupts.skippable():
                drift = str(report.drift())
            self._text.value = shown + _span(drift, 'role="status" class="wb-drift-text"')
            if not drift:  # It was stopped, and is offered again.
                self._report = report
                set_class(self._drift, "wb-hidden", False)

    def hide_drift(self) -> None:
        """Drift is offered only while the model is as the edit left it."""
        self._report = None
        set_class(self._drift, "wb-hidden", True)


def _span(text: str, attributes: str) -> str:
    return f"<span {attributes}>{escape(text)}</span>" if text else ""
