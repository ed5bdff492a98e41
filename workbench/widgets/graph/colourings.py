"""What the graph can be coloured by. A new colouring is an entry in `COLOURINGS`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from workbench.execution.observers import Site
from workbench.execution.statistics import Summary
from workbench.session.profiles import PROFILE
from workbench.session.quality import SENSITIVITY
from workbench.session.view import Snapshot, View

# By a path, for all of its calls, or by one call. NaN stands for values that are not finite.
Values = Mapping[str, float] | Mapping[Site, float]


class Sources(NamedTuple):
    """What a colouring takes its values from."""

    view: View
    # The statistics on show: those of the last batch, or of the chosen step of a run.
    snapshot: Snapshot | None
    # By a row's or an operation's key, the path that it has now.
    paths: Mapping[str, str]
    flops: Mapping[Site, int]


@dataclass(frozen=True)
class Colouring:
    """One entry of the graph's menu. Its scale is logarithmic.

    Attributes:
        values: It is called whenever the open graph is redrawn, so it must only look things up.
        missing: What the legend says while there are no values.
        unit: What follows a value, after an SI prefix. With None, a value is written as `3.7e-2`.
        is_total: Whether a row's value is for all that is in it. If not, a folded row shows the
            values of the rows inside it, side by side.
        is_stale: Whether the values are from before the last change.
    """

    name: str
    values: Callable[[Sources], Values]
    missing: str
    unit: str | None = None
    is_total: bool = False
    is_stale: Callable[[Sources], bool] = lambda _: False


def _statistic(name: str, what: str, size: Callable[[Summary], float]) -> Colouring:
    def values(sources: Sources) -> Values:
        if not (snapshot := sources.snapshot):
            return {}
        summaries, found = snapshot.result.summaries, {}
        now = {old: sources.paths.get(key) for key, old in snapshot.paths.items()}
        for (old, call, kind), activation in summaries.items():
            if kind == "activation" and activation.count and (path := now.get(old)) is not None:
                # An output that no gradient reaches has no summary of one.
                summary = summaries.get((old, call, what))
                value = size(summary) if summary and summary.count else 0.0
                found[Site(path, call)] = math.nan if summary and summary.nonfinite else value
        return found

    return Colouring(name, values, "Press Run batch.", is_stale=_is_snapshot_stale)


def _is_snapshot_stale(sources: Sources) -> bool:
    return bool(sources.snapshot and sources.snapshot.stale)


def _parameters(sources: Sources) -> Values:
    index = sources.view.index
    return dict(zip(index.paths, index.shapes["parameters"].tolist(), strict=True)) if index else {}


def _measured(name: str, key: str, column: str, missing: str, unit: str | None = None) -> Colouring:
    """A column of the measurement that the session keeps under `key`."""

    def values(sources: Sources) -> Values:
        if not (found := sources.view.measurements.get(key)):
            return {}
        figures = found.frame[column].dropna()
        paths = (sources.paths.get(found.keys.get(old, "")) for old in figures.index)
        pairs = zip(paths, figures.tolist(), strict=True)
        return {p: v if math.isfinite(v) else math.nan for p, v in pairs if p is not None}

    def is_stale(sources: Sources) -> bool:
        return key in sources.view.measurements and sources.view.measurements[key].is_stale

    return Colouring(name, values, missing, unit, is_total=True, is_stale=is_stale)


COLOURINGS = [
    _statistic("Gradient norm", "gradient", lambda summary: summary.norm),
    _statistic("Activation RMS", "activation", lambda summary: summary.rms),
    Colouring("Parameters", _parameters, "", unit="", is_total=True),
    Colouring("FLOPs", lambda sources: sources.flops, "FLOPs need an example.", "", is_total=True),
    _measured("Forward time", PROFILE, "forward", "Press Profile.", "s"),
    _measured("Backward time", PROFILE, "backward", "Press Profile.", "s"),
    _measured("Saved memory", PROFILE, "saved", "Press Profile.", "B"),
    _measured("Sensitivity", SENSITIVITY, SENSITIVITY, "Press Sensitivity under Versions."),
]
