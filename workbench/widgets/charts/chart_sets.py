"""The charts that a bench and a dashboard show, by name. A new one is an entry here."""

from collections.abc import Callable

from workbench.execution.statistics import Figures
from workbench.monitoring.timeline import Timeline
from workbench.widgets.charts import distributions, run_charts
from workbench.widgets.charts.figures import Plot, placeholder, with_meta
from workbench.widgets.charts.over_steps import NO_STEPS
from workbench.widgets.charts.thinning import thinned

# Each takes what it shows, and what to draw behind that for comparison.
OVER_ROWS: dict[str, Callable[[Figures, Figures | None], Plot]] = {
    "Gradient flow": distributions.gradient_flow,
    "Activations": lambda result, _: distributions.activation_spread(result),
}
OVER_STEPS: dict[str, Callable[[Timeline, Timeline | None], Plot]] = {
    "Loss": lambda run, against: run_charts.curves(run, (), against),
    "Gradient map": lambda run, _: run_charts.gradient_map(run),
    "Updates": run_charts.update_ratios,
    "Dead units": run_charts.dead_units,
}


def over_rows(result: Figures, against: Figures | None = None) -> dict[str, Plot]:
    figures = {name: thinned(draw(result, against)) for name, draw in OVER_ROWS.items()}
    return {name: with_meta(figure, name=name) for name, figure in figures.items()}


def over_steps(run: Timeline, against: Timeline | None = None) -> dict[str, Plot]:
    return {name: with_meta(draw(run, against), name=name) for name, draw in OVER_STEPS.items()}


def of_run(
    run: Timeline, step: int | None = None, against: Timeline | None = None
) -> dict[str, Plot]:
    """All the charts of a run, with the loss first."""
    if now := run.figures(step):
        rows = over_rows(now, against.figures(step) if against else None)
    else:
        rows = {name: placeholder(NO_STEPS) for name in OVER_ROWS}
    loss, *others = over_steps(run, against).items()
    return dict([loss, *rows.items(), *others])
