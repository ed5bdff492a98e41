"""A run in one line of text."""

import math

from workbench.monitoring.timeline import Timeline


def run_summary(timeline: Timeline) -> str:
    """Such as `120 steps, 14 recorded · loss 0.31`, with the first NaN if there is one."""
    latest = [f"{name} {series.points[-1][1]:.4g}" for name, series in timeline.metrics.items()]
    steps = f"{timeline.steps:,} step{'s' * (timeline.steps != 1)}"
    parts = [f"{steps}, {len(timeline.records)} recorded", *latest[:8]]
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
    return " · ".join(parts)
