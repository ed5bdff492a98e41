"""Leaves out the points that a chart over thousands of rows has no pixels for.

Plotly makes an element of each point, and redraws them all whenever another row is selected.
"""

from itertools import groupby

from workbench.widgets.charts.figures import Plot

# A trace with more points than this keeps at most so many.
MOST_POINTS = 600


def thinned(figure: Plot) -> Plot:
    """Keeps the lowest and the highest point in each stretch of rows, so no outlier is lost."""
    labels = figure["layout"].get("xaxis", {}).get("categoryarray", ())
    if len(labels) <= MOST_POINTS:
        return figure
    stretches = {label: at * (MOST_POINTS // 2) // len(labels) for at, label in enumerate(labels)}
    return figure | {"data": [_thinned(trace, stretches) for trace in figure["data"]]}


def _thinned(trace: Plot, stretches: dict[str, int]) -> Plot:
    if (count := len(labels := trace["x"])) <= MOST_POINTS:
        return trace
    low, high = (trace.get(fence) or trace["y"] for fence in ("lowerfence", "upperfence"))
    kept: list[int] = []
    for _, group in groupby(range(count), lambda at: stretches.get(labels[at])):
        points = list(group)
        kept += sorted({min(points, key=low.__getitem__), max(points, key=high.__getitem__)})
    lists = {name: each for name, each in trace.items() if isinstance(each, list)}
    return trace | {name: [each[at] for at in kept] for name, each in lists.items()}
