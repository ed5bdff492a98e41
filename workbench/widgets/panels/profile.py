"""The Profile tab: the charts of the last profile, and whether a step fits in some memory."""

from collections.abc import Callable
from html import escape

from workbench.analysis.profiling.profile import ProfiledStep
from workbench.memory import format_bytes
from workbench.session.profiles import PROFILE
from workbench.session.session import Session
from workbench.widgets import ui
from workbench.widgets.charts import costs
from workbench.widgets.views import Chart, button, hide_label, set_class

PROFILE_TAB = "Profile"

_WELCOME = "Press Profile to see each row's time and memory."
_STALE = "From before the last change. Press Profile again."


class ProfilePanel:
    """Draws the session's profile. A forecast is its own, and lasts until the next change."""

    def __init__(self, session: Session, command: Callable[..., object]) -> None:
        self._session = session
        self._drawn: tuple[ProfiledStep, str] | None = None
        shares = [(title, name) for name, (title, _) in costs.SHARES.items()]
        self._share = ui.Dropdown(options=shares, tooltip="What the icicle chart divides")
        self._share.observe(lambda _: self.show(), "value")
        self._memory = ui.Text("24 GB", tooltip="The GPU's memory").add_class("wb-gpu-memory")
        tooltip = "Predict whether a training step fits on such a GPU, and which batch does"
        ask = button("will-fit", command, "Will it fit?", tooltip).add_class("wb-once")
        bar = ui.HBox([hide_label(self._share), hide_label(self._memory), ask])
        self._forecast = ui.HTML().add_class("wb-forecast")
        self._summary = ui.HTML().add_class("wb-profiled")
        self.chart = Chart()
        parts = [bar.add_class("wb-toolbar"), self._forecast, self._summary, self.chart]
        self.widget = ui.VBox(parts).add_class("wb-profile-tab")
        self.show()

    def show(self) -> None:
        found = self._session.view.measurements.get(PROFILE)
        step = found.details if found else None
        set_class(self.widget, "wb-outdated", bool(found and found.is_stale))
        set_class(self._share, "wb-hidden", step is None or step.is_predicted)
        if not (found and step):
            self._drawn, self._summary.value = None, ""
            self.chart.show([], _WELCOME)
            return
        of = "saved" if step.is_predicted else self._share.value
        if not (self._drawn and self._drawn[0] is step and self._drawn[1] == of):
            self._drawn = step, of
            charts = [costs.icicle(step, of), costs.memory_timeline(step)]
            self.chart.show(charts, subject=f"{id(step)} {of}")
        self.chart.note = ""
        notice = f"<b>{_STALE}</b> " * found.is_stale
        self._summary.value = f'<span role="status">{notice}{escape(step.summary)}</span>'

    def forecast(self) -> None:
        self.clear_forecast()
        answer, details = repr(self._session.will_fit(self._memory.value)).rsplit("\n", 1)
        self._forecast.value = f'<p role="status"><b>{escape(answer)}</b> {escape(details)}</p>'

    def clear_forecast(self) -> None:
        self._forecast.value = ""


def outcome(step: ProfiledStep) -> str:
    """A new profile in one line."""
    peak = f"a peak of {format_bytes(step.peak.total)}"
    if step.is_predicted:
        return f"Predicted {peak}."
    times = step.frame.loc[[""], ["forward", "backward"]].iloc[0].dropna()
    listed = ", ".join(f"{costs.format_seconds(time)} {phase}" for phase, time in times.items())
    return f"Profiled one step: {listed}, and {peak}."
