"""The Findings tab: it runs the checks, and keeps their results for each row."""

from collections.abc import Callable
from html import escape
from time import perf_counter
from typing import Any, TypeVar

import ipywidgets as widgets
import pandas as pd
import torch
from torch import nn

from workbench.diagnostics.diagnosis import diagnose_run
from workbench.diagnostics.finding import Finding, by_severity
from workbench.diagnostics.rowwise.gradcheck import gradcheck
from workbench.diagnostics.rowwise.parity import parity
from workbench.errors import TableError
from workbench.model.devices import available_devices
from workbench.model.read import unwrap
from workbench.monitoring.timeline import Timeline
from workbench.session.events import Diagnosed
from workbench.session.session import Session
from workbench.widgets.panels.findings import MARKS, FindingList
from workbench.widgets.protocol.grid import Mark, RowDetails
from workbench.widgets.views import button, hide_label, set_class

Result = TypeVar("Result")

_WELCOME = "Diagnose trains a copy for a few steps, and names what is wrong."
_STALE = "From before the last change."
# A diagnosis that took fewer seconds than this is run again after a fix.
_QUICK = 5
_DTYPES = ("float32", "bfloat16", "float16")
_STATUS_MARKS = {"pass": "✓", "fail": "✖", "skip": "○"}
_MOST_FAILURES = 8


class Checks:
    """The buttons of the three checks, their results, and the marks that those put on rows."""

    def __init__(
        self,
        session: Session,
        command: Callable[..., object],
        settings: Callable[[], dict[str, Any]],
        changed: Callable[[], None],
    ) -> None:
        """`settings` gives the training bar's settings. `changed` is called when marks change."""
        self._session = session
        self._settings, self._changed = settings, changed
        self.findings: list[Finding] = []
        # The rows' keys by path, as they were for the findings.
        self._keys: dict[str, str] = {}
        self._is_stale, self._seconds = False, float("inf")
        # The latest record that has been diagnosed, and whether the findings come from its run.
        self._run: object = None
        self._is_of_run = False
        # By key: the last gradient or parity check's status, and the words for it.
        self._verdicts: dict[str, Mark] = {}

        targets = [f"{dtype} on {device}" for device in available_devices() for dtype in _DTYPES]
        self._target = widgets.Dropdown(options=targets, tooltip="What to compare with float64")
        self._buttons = [
            button("diagnose", command, "Diagnose", _WELCOME, "stethoscope"),
            button("gradcheck", command, "Check gradients", "Against finite differences"),
            button("parity", command, "Check parity", "Against the CPU in float64"),
        ]
        bar = widgets.HBox([*self._buttons, hide_label(self._target)]).add_class("wb-toolbar")
        self._checked = widgets.HTML().add_class("wb-checked")
        self._about = widgets.HTML(_WELCOME).add_class("wb-diagnosed")
        self._list = FindingList(command)
        body = widgets.VBox([self._checked, self._about, self._list.widget])
        self.widget = widgets.VBox([bar, body.add_class("wb-results")]).add_class("wb-checks")

    @property
    def marks(self) -> dict[str, RowDetails]:
        """By key, the cells that the checks add to a row's record."""
        marks: dict[str, RowDetails] = {k: {"verdict": v} for k, v in self._verdicts.items()}
        for finding in self.findings:
            badge: Mark = {
                "text": f"{MARKS[finding.severity]} {finding.rule}",
                "hint": f"{_STALE} {finding.message}" if self._is_stale else finding.message,
                "tone": "stale" if self._is_stale else finding.severity,
            }
            if key := self._keys.get(finding.path):
                details = marks.setdefault(key, {})
                details["badges"] = [*(details.get("badges") or []), badge]
        return marks

    def key_of(self, at: int) -> str:
        return self._keys.get(self.findings[at].path, "")

    def diagnose(self) -> None:
        start = perf_counter()
        self._while_busy("Training a copy…", lambda: self._session.diagnose(**self._settings()))
        self._seconds = perf_counter() - start

    def try_fix(self, at: int) -> None:
        if (fix := self.findings[at].fix) and not self._is_stale:
            losses = self._while_busy(
                "Training two copies…", lambda: self._session.try_fix(fix, **self._settings())
            )
            self._list.show_trial(at, losses)

    def apply(self, at: int) -> None:
        if (fix := self.findings[at].fix) and not self._is_stale:
            self._session.apply(fix)
            if self._seconds < _QUICK:
                self.diagnose()

    def gradcheck(self) -> None:
        self._check("Gradients", gradcheck)

    def parity(self) -> None:
        name, _, device = self._target.value.split()
        dtype, title = getattr(torch, name), f"Parity of {self._target.value}"
        self._check(title, lambda model, example: parity(model, example, device, dtype))

    def note_change(self, *, is_training: bool = False) -> None:
        """Mark the results as outdated. Training alone does not outdate its own run's findings."""
        self._verdicts, self._checked.value = {}, ""
        if self._about.value != _WELCOME and not (is_training and self._is_of_run):
            self._is_stale, self._about.value = True, f"{_STALE} Press Diagnose to look again."
            self._list.show(self.findings, stale=True)

    def follow(self, run: Timeline | None, keys: dict[str, str]) -> None:
        """Diagnose the run's latest step if it is new. Its findings replace any earlier ones."""
        latest = run.records[-1] if run and run.records else None
        if (
            run
            and latest
            and latest is not self._run
            and latest.step >= self._session.view.edited_at
        ):
            self._run, self._is_of_run, self._seconds = latest, True, float("inf")
            found = diagnose_run(run)
            about = "From the run's figures." if found else "The run's figures show nothing wrong."
            self._show(found, keys, f"{about} Diagnose looks further.")

    def show_diagnosis(self, diagnosis: Diagnosed) -> None:
        about = "" if diagnosis.findings else "The trial found nothing wrong."
        if not diagnosis.has_targets:
            about += " There is no data, so the rules on the loss and the rate were left out."
        run = self._session.view.run
        self._run = run and next(reversed(run.timeline.records), None)
        self._is_of_run = False
        self._show(diagnosis.findings, self._session.row_keys(), about)

    def _show(self, findings: list[Finding], keys: dict[str, str], about: str) -> None:
        self.findings = by_severity(findings)
        self._keys, self._is_stale, self._about.value = keys, False, about
        self._list.show(self.findings, stale=False)
        self._changed()

    def _check(self, title: str, check: Callable[[nn.Module, Any], pd.DataFrame]) -> None:
        if (example := self._session.view.example) is None:
            raise TableError("There is no batch to check with. Give the Workbench an example.")
        model = unwrap(self._session.view.model)
        found = self._while_busy("Checking each row…", lambda: check(model, example))
        keys, self._verdicts = self._session.row_keys(), {}
        for path, status, error, reason in found.itertuples():
            hint = f"{title}: {status}. {reason or f'The relative error is {error:.1e}.'}"
            self._verdicts[keys[path]] = {
                "text": _STATUS_MARKS[status],
                "hint": hint,
                "tone": status,
            }
        counts = ", ".join(
            f"{(found['status'] == status).sum():,} {status}" for status in _STATUS_MARKS
        )
        failures = found.loc[found["status"] == "fail", "reason"][:_MOST_FAILURES]
        lines = (
            f"<p>✖ <b>{escape(str(p) or 'root')}</b> {escape(r)}</p>" for p, r in failures.items()
        )
        self._checked.value = (
            f'<div role="status"><b>{title}</b> by row: {counts}.{"".join(lines)}</div>'
        )
        self._changed()

    def _while_busy(self, text: str, work: Callable[[], Result]) -> Result:
        set_class(self.widget, "wb-busy", True)
        before, busy = self._about.value, f'<span role="status">{text}</span>'
        self._about.value = busy
        try:
            return work()
        finally:
            set_class(self.widget, "wb-busy", False)
            self._about.value = before if self._about.value == busy else self._about.value
