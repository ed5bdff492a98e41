"""The Findings tab's list, with Try fix and Apply."""

from collections.abc import Callable, Sequence
from html import escape

import ipywidgets as widgets
import numpy as np
import pandas as pd

from workbench.diagnostics.finding import Finding
from workbench.widgets.charts.figures import BLUE, GREY, Plot, metric_axis, plot, step_axis
from workbench.widgets.charts.over_steps import line, nonfinite_markers
from workbench.widgets.views import Chart, button, close_all, set_class

MARKS = {"error": "✖", "warning": "⚠", "note": "•"}
_MAX_SHOWN = 20


class FindingList:
    """The list of findings."""

    def __init__(self, command: Callable[..., object]) -> None:
        self._command = command
        self._entries: list[_Entry] = []
        self.widget = widgets.VBox().add_class("wb-finding-list")

    def show(self, findings: Sequence[Finding], *, stale: bool) -> None:
        """Entries are used again, so that a live run takes no button from under the pointer."""
        findings, old = findings[:_MAX_SHOWN], self._entries
        more = (_Entry(at, self._command) for at in range(len(old), len(findings)))
        self._entries = [*old[: len(findings)], *more]
        for entry, finding in zip(self._entries, findings, strict=True):
            entry.show(finding, stale)
        self.widget.children = [entry.widget for entry in self._entries]
        for entry in old[len(findings) :]:
            close_all(entry.widget)

    def show_trial(self, at: int, losses: pd.DataFrame) -> None:
        self._entries[at].show_trial(losses)


class _Entry:
    """One finding, with the buttons for its fix and the chart of a trial."""

    def __init__(self, at: int, command: Callable[..., object]) -> None:
        def make(name: str, label: str, tooltip: str) -> widgets.Button:
            return button(name, lambda _: command(name, {"at": at}), label, tooltip)

        self._finding: Finding | None = None
        self._rule = widgets.HTML().add_class("wb-rule")
        self._row = make("locate", "", "Select this row")
        self._message, self._fix = widgets.HTML(), widgets.HTML().add_class("wb-fix")
        offers = [
            make("try", "Try fix", "Train a copy with and without it, on the same batches"),
            make("apply", "Apply", "Make this edit. Undo takes it back."),
        ]
        self._offer = widgets.HBox([self._fix, *(each.add_class("wb-offer") for each in offers)])
        self._chart: Chart | None = None
        self._parts = [widgets.HBox([self._rule, self._row]), self._message, self._offer]
        self.widget = widgets.VBox(self._parts).add_class("wb-finding")

    def show(self, finding: Finding, stale: bool) -> None:
        old, self._finding = self._finding, finding
        if self._chart and (stale or not old or old.fix != finding.fix):
            self.widget.children = self._parts
            close_all(self._chart)
            self._chart = None
        mark = f'<span aria-hidden="true">{MARKS[finding.severity]}</span>'
        self._rule.value = f"{mark} <b>{finding.rule}</b> · {finding.severity} ·"
        self._row.description = finding.path or "the whole model"
        self._message.value = escape(finding.message)
        self._fix.value = f"Fix: {escape(str(finding.fix))}."
        set_class(self._offer, "wb-hidden", stale or finding.fix is None)
        set_class(self.widget, "wb-outdated", stale)
        for severity in MARKS:
            set_class(self.widget, f"wb-tone-{severity}", severity == finding.severity)

    def show_trial(self, losses: pd.DataFrame) -> None:
        self._chart = self._chart or Chart()
        last = losses.iloc[-(len(losses) // 10 or 1) :].mean(skipna=False)
        before, after = (f"{loss:.3g}".replace("nan", "NaN") for loss in last)
        caption = f"The loss ends at {before} as it is, and at {after} with the fix."
        self._chart.show([_curves(losses)], caption)
        self.widget.children = [*self._parts, self._chart]


def _curves(losses: pd.DataFrame) -> Plot:
    steps, values = losses.index.to_numpy(float), losses.to_numpy().ravel()
    values, data = values[np.isfinite(values)], []
    for name, label, colour in (("before", "as it is", GREY), ("after", "with the fix", BLUE)):
        curve = losses[name].to_numpy()
        data.append(line(steps, curve, label, {"color": colour, "width": 2}))
        data += nonfinite_markers(
            fault := steps[~np.isfinite(curve)][:1], [values.max(initial=1)] * len(fault)
        )
    scale = metric_axis("loss", values)
    return plot(data, height=190, showlegend=True, xaxis=step_axis(), yaxis=scale)
