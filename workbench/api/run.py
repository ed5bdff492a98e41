"""A training run as the user holds it: its figures, its charts and its folder."""

import os
from collections.abc import Callable
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast
from weakref import finalize

import numpy as np
import pandas as pd
from torch import Tensor, nn

from workbench.api import run_registry
from workbench.api.display import run_html, run_text, widgets_can_run
from workbench.diagnostics import diagnosis
from workbench.diagnostics.finding import as_frame
from workbench.errors import TableError, blame_file
from workbench.monitoring import store
from workbench.monitoring.follow import Tail
from workbench.monitoring.tables import figures_frame, metrics_frame, units_frame
from workbench.monitoring.timeline import Timeline
from workbench.monitoring.watcher import Watcher

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

    from workbench.widgets.panels.dashboard import Dashboard


class Run:
    """The result of `wb.watch`, `wb.fit` and `Run.open`. It displays as a live dashboard.

    Steps count from 0. Where a method takes a `step`, it shows the nearest recorded one, and by
    default the latest. `against` is another run to draw beside this one.
    """

    def __init__(self, source: Watcher | Tail) -> None:
        self._watcher = source if isinstance(source, Watcher) else None
        self._tail = source if isinstance(source, Tail) else None
        self._history = source.timeline
        self._dashboard: Dashboard | None = None
        # Whether a display or a Workbench may hold it, and whether `with` will close it.
        self._is_shown = self._is_entered = False
        if self._watcher:
            finalize(self, self._watcher.close).atexit = False

    @staticmethod
    def latest(model: nn.Module | None = None) -> "Run":
        """Find the run of a `wb.watch` whose result was not kept.

        Args:
            model: The model that was watched. By default, any model.

        Returns:
            The run of the latest `wb.watch` of that model, whether it still records or not.

        >>> import workbench as wb
        >>> model = nn.Linear(4, 1)
        >>> with wb.watch(model):
        ...     model.weight.sum().backward()
        >>> wb.Run.latest(model).steps
        1
        """
        if not isinstance(model, nn.Module | None):
            raise TableError(f"Expected a torch.nn.Module, not a {type(model).__name__}.")
        if runs := run_registry.runs(model):
            return runs[-1]
        raise TableError(f"wb.watch has not been called{' on this model' * (model is not None)}.")

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Self:
        """The run that `save` or `workbench train` wrote there. It follows one that goes on."""
        with blame_file(folder):
            return cls(Tail(Path(folder).expanduser()))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the run so far. `frame.csv` and `metrics.csv` in the folder are for pandas."""
        store.write(self._timeline, Path(folder).expanduser())

    def log(self, /, **metrics: float | Tensor) -> None:
        """Add numbers of your own, such as `loss=loss`, to the step that the loop is at.

        It may be called anywhere in an iteration. Of several values in one step, the last counts.
        A tensor's device is not waited for.
        """
        if self._watcher is None:
            raise TableError("A run that was opened from a folder takes no more metrics.")
        if "step" in metrics:
            raise TableError("The run counts its steps itself, so no metric can be named step.")
        self._watcher.metrics.log({name: _number(name, value) for name, value in metrics.items()})

    def close(self) -> None:
        """Stop recording, and take all hooks off. The figures stay."""
        if source := self._watcher or self._tail:
            source.close()
        self._timeline.notify()

    def __enter__(self) -> Self:
        self._is_entered = True
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _timeline(self) -> Timeline:
        """With all that was still on its way from a GPU, or from other processes."""
        if self._watcher:
            self._watcher.collect()
        if self._tail:
            self._tail.refresh()
        return self._history

    @property
    def steps(self) -> int:
        """How many steps have ended, recorded or not."""
        return (self._timeline if self._tail else self._history).steps

    @property
    def notes(self) -> list[str]:
        """What could not be recorded and why, and why `fit` ended early if it did."""
        return list(self._timeline.notes)

    @property
    def metrics(self) -> pd.DataFrame:
        """step, and a column for each name that was logged."""
        return metrics_frame(self._timeline)

    def frame(self) -> pd.DataFrame:
        """step, path, call, what, mean, std, min, max, norm, zeros (a fraction), nonfinite.

        `what` is activation or gradient for a row; weight, weight_gradient or update for a
        parameter. `zeros` comes from a sample, and so does a large update that is evenly spread.
        The rest are exact.
        """
        return figures_frame(list(self._timeline.records))

    def units(self, step: int | None = None) -> pd.DataFrame:
        """step, path, call, unit, activity: the share of each unit's outputs that were active."""
        record = self._timeline.nearest(step)
        if record is None:
            raise TableError("No step has been recorded yet.")
        return units_frame(record)

    def findings(self) -> pd.DataFrame:
        """What `wb.diagnose` gives, by the rules that the figures since the last edit support."""
        return as_frame(diagnosis.diagnose_run(self._timeline))

    def curves(self, *names: str, against: "Run | None" = None) -> "Figure":
        """The loss and the other metrics by step, or just those named."""
        return self._chart(lambda c: c.curves, names, _timeline_of(against))

    def gradient_flow(self, step: int | None = None, *, against: "Run | None" = None) -> "Figure":
        """The size of each row's gradient, in the order in which the rows ran."""
        return self._chart(lambda c: c.gradient_flow, step, _timeline_of(against))

    def activation_spread(self, step: int | None = None) -> "Figure":
        """The range and quartiles of each row's output."""
        return self._chart(lambda c: c.activation_spread, step)

    def gradient_map(self) -> "Figure":
        """The size of each row's gradient, as a heat map of rows by steps."""
        return self._chart(lambda c: c.gradient_map)

    def histograms(self, path: str, what: str | None = None, *, call: int = 0) -> "Figure":
        """How a row's activation or a parameter's weight, or another `what`, spread over time."""
        return self._chart(lambda c: c.histograms, path, what, call)

    def update_ratios(self, *, against: "Run | None" = None) -> "Figure":
        """The norm of each layer's update over that of its weight, with a line at 1e-3."""
        return self._chart(lambda c: c.update_ratios, _timeline_of(against))

    def dead_units(self, *, against: "Run | None" = None) -> "Figure":
        """For each activation row, the share of its units that were never active in a step."""
        return self._chart(lambda c: c.dead_units, _timeline_of(against))

    def compare(self, other: "Run") -> "Dashboard":
        """A dashboard of this run with another behind it, such as the one from before an edit."""
        from workbench.widgets.panels.dashboard import Dashboard

        self._is_shown = True
        return Dashboard(self, _timeline_of(other))

    def _chart(self, pick: Callable[[Any], Callable[..., Any]], *arguments: Any) -> "Figure":
        from workbench.widgets.charts import figures, run_charts

        return figures.as_figure(pick(run_charts)(self._timeline, *arguments))

    def __repr__(self) -> str:
        return run_text(self._timeline)

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, Any]:
        self._is_shown = True
        bundle = {"text/plain": repr(self), "text/html": run_html(self._timeline)}
        if not widgets_can_run():
            return bundle
        from workbench.widgets.panels.dashboard import Dashboard

        self._dashboard = self._dashboard or Dashboard(self)
        return self._dashboard._repr_mimebundle_() | bundle


def _timeline_of(run: Run | None) -> Timeline | None:
    if not isinstance(run, Run | None):
        raise TableError(f"A run is compared with another Run, not a {type(run).__name__}.")
    return run._timeline if run else None


def _number(name: str, value: Any) -> float | Tensor:
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        return value
    if isinstance(value, Real | np.bool_):
        return float(value)
    if isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "biuf":
        return cast(float, value.astype(float).item())
    found = f"{value.numel()} values" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    raise TableError(f"The metric {name!r} must be one number, not {found}.")
