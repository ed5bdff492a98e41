"""A run in one line of text."""

import math

from workbench.monitoring.timeline import Timeline, means_text
from workbench.session.view import Progress


def run_summary(timeline: Timeline) -> str:
    """Such as `120 steps, 14 recorded · last logged: loss 0.31`, with the first NaN if any."""
    parts = [f"{_steps_text(timeline)}, {len(timeline.records)} recorded", figures_text(timeline)]
    faults = [
        (step, name)
        for name, series in timeline.metrics.items()
        for step, value in series.points
        if not math.isfinite(value)
    ]
    fault = next((record for record in timeline.records if not record.is_finite), None)
    if is_earlier := faults and (fault is None or min(faults)[0] < fault.step):
        parts.append(f"{min(faults)[1]} first NaN or inf at step {min(faults)[0]:,}")
    if fault:
        path, _, what = fault.first_nonfinite()
        where = f"the {what.replace('_', ' ')} of {path or 'the root'}"
        when = "also at" if is_earlier else "from"
        parts.append(f"NaN or inf {when} step {fault.step:,}, first in {where}")
    return " · ".join(filter(None, parts))


def figures_text(timeline: Timeline) -> str:
    """The means of a loop of ours, or else the last values that the user's loop has logged."""
    last = {name: series.points[-1][1] for name, series in list(timeline.metrics.items())[:8]}
    return means_text(timeline.means or {"last logged": last})


def place_text(progress: Progress) -> str:
    timeline, total = progress.timeline, progress.total_steps
    steps = f"{timeline.steps:,} of {total:,} steps" if total else _steps_text(timeline)
    return f"epoch {progress.epoch} · {steps}" if progress.epoch else steps


def _steps_text(timeline: Timeline) -> str:
    return f"{timeline.steps:,} step{'s' * (timeline.steps != 1)}"
