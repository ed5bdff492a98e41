"""The tabs below the grid: charts of the last batch or the latest run, findings and versions."""

from collections.abc import Callable

import ipywidgets as widgets

from workbench.monitoring.timeline import Timeline
from workbench.session.session import Session
from workbench.session.view import Snapshot
from workbench.widgets.charts import distributions, run_charts
from workbench.widgets.charts.figures import Plot
from workbench.widgets.live import Feed, StepSlider
from workbench.widgets.panels.versions import VersionList
from workbench.widgets.views import Chart, set_class

FINDINGS, VERSIONS = "Findings", "Versions"
_STEP_TABS = ("Gradient flow", "Activations")
_RUN_TABS: dict[str, Callable[[Timeline, Timeline | None], Plot]] = {
    "Loss": lambda run, against: run_charts.curves(run, (), against),
    "History": lambda run, _: run_charts.gradient_map(run),
    "Updates": run_charts.update_ratios,
    "Dead units": run_charts.dead_units,
}


class Overview:
    """The tabs. They also decide whether the grid shows the last batch or the latest run."""

    def __init__(
        self,
        session: Session,
        redraw: Callable[[], None],
        checks: widgets.Widget,
        versions: VersionList,
    ) -> None:
        self._session, self._redraw = session, redraw
        self._shows_run = False
        # The rows' paths by key, as they were when the run's figures were last up to date.
        self._paths: dict[str, str] = {}
        self._checks, self._count = checks.add_class("wb-hidden"), 0
        self.chart = Chart()
        self.tabs = widgets.ToggleButtons(options=self._tabs()).add_class("wb-tabs")
        self._slider = StepSlider(self._show_run)
        self._compare = widgets.Checkbox(value=True, description="Run before", indent=False)
        self._compare.tooltip = "Draw the run before this one behind it"
        self._controls = widgets.HBox([self._slider.widget, self._compare.add_class("wb-compare")])
        self._controls.add_class("wb-run-controls").add_class("wb-hidden")
        self._charts = widgets.VBox([self.chart, self._controls])
        parts = [self.tabs, self._charts, checks, versions.widget]
        self.widget = widgets.VBox(parts).add_class("wb-overview")
        self.feed = Feed(self._show_run)
        for control in (self.tabs, self._compare):
            control.observe(lambda _: self.draw(self.snapshot(None)), "value")
        self.tabs.observe(lambda change: versions.set_open(change["new"] == VERSIONS), "value")
        self.follow_latest_run()

    def close(self) -> None:
        self.feed.follow(None)

    def open_tab(self, name: str) -> None:
        self.tabs.value = name

    def show_batch(self) -> None:
        self._shows_run = False
        if self.tabs.value not in _STEP_TABS:
            self.tabs.value = _STEP_TABS[0]

    def snapshot(self, keys: dict[str, str] | None) -> Snapshot | None:
        """The statistics to show. `keys` are the rows' keys by path, if they are known."""
        run = self.feed.timeline
        if not (self._shows_run and run and (figures := run.figures(self._slider.step))):
            return self._session.view.snapshot
        is_stale = figures.step < self._session.view.edited_at
        if keys and not (is_stale and self._paths):
            self._paths = {key: path for path, key in keys.items()}
        return Snapshot(figures, self._paths, is_stale)

    def draw(self, snapshot: Snapshot | None) -> None:
        run, tab = self.feed.timeline, self.tabs.value
        set_class(self._checks, "wb-hidden", tab != FINDINGS)
        set_class(self._charts, "wb-hidden", tab in (FINDINGS, VERSIONS))
        if tab in (FINDINGS, VERSIONS, None):
            return
        before = self._session.view.previous_run
        against = before.timeline if before and self._compare.value else None
        set_class(self._compare, "wb-hidden", before is None)
        if run:
            self._slider.show(run)
        if run and tab in _RUN_TABS:
            self.chart.show([_RUN_TABS[tab](run, against)])
        elif snapshot is None:
            self.chart.show([], "Press Run batch to see activations and gradients here.")
        else:
            behind = against.figures(self._slider.step) if against and self._shows_run else None
            is_flow = tab == "Gradient flow"
            result = snapshot.result
            made = (
                distributions.gradient_flow(result, behind)
                if is_flow
                else distributions.activation_spread(result)
            )
            self.chart.show([made], self._staleness(snapshot))

    def note_edit(self, snapshot: Snapshot | None) -> None:
        """As `draw` after an edit, but it leaves a chart of all rows as it is."""
        if snapshot and self.tabs.value in _STEP_TABS:
            self.chart.note = self._staleness(snapshot)
        else:
            self.draw(snapshot)

    def _staleness(self, snapshot: Snapshot) -> str:
        advice = "" if self._shows_run else " Press Run batch again."
        return f"From before the last change.{advice}" * snapshot.stale

    def follow_latest_run(self) -> None:
        if run := self._session.view.run:
            self._slider.step, self._paths = None, {}
            self._shows_run = self._shows_run or self._session.view.snapshot is None
            self.feed.follow(run)
            self._relabel()
            set_class(self._controls, "wb-hidden", False)

    def count_findings(self, count: int) -> None:
        self._count = count
        self._relabel()

    def _tabs(self) -> tuple[tuple[str, str], ...]:
        charts = (*_STEP_TABS, *(_RUN_TABS if self._session.view.run else ()))
        label = f"{FINDINGS} ({self._count})" if self._count else FINDINGS
        return (*((name, name) for name in charts), (label, FINDINGS), (VERSIONS, VERSIONS))

    def _relabel(self) -> None:
        if (tabs := self._tabs()) != self.tabs.options:
            with self.tabs.hold_sync():
                tab, self.tabs.options = self.tabs.value, tabs
                self.tabs.value = tab

    def _show_run(self) -> None:
        self._shows_run = True
        self._redraw()
