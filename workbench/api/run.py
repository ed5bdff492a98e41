"""A training run as the user holds it: its metrics, its statistics and its folder."""

import os
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast
from weakref import WeakValueDictionary

import numpy as np
import pandas as pd
from torch import Tensor, nn

from workbench.api.display import run_html, run_text, widgets_can_run
from workbench.api.nonfinite import NonfiniteStep
from workbench.api.run_charts import RunCharts
from workbench.diagnostics import diagnosis
from workbench.diagnostics.finding import as_frame
from workbench.errors import TableError, blame_file
from workbench.model.lock import model_lock
from workbench.monitoring import store
from workbench.monitoring.follow import RunTail
from workbench.monitoring.tables import figures_frame, metrics_frame, units_frame
from workbench.session.runs import Recording, held_recordings

if TYPE_CHECKING:
    from workbench.widgets.panels.dashboard import Dashboard


class Run(RunCharts):
    """A recorded training run, from `wb.watch`, `wb.fit` or `Run.open`.

    In a notebook it displays as a live dashboard. Steps count from 0.

    Examples:
        >>> data = torch.randn(8, 4), torch.arange(8) % 2
        >>> wb.fit(nn.Linear(4, 2), data, epochs=3, progress=False).metrics["step"].tolist()
        [0, 1, 2]
    """

    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self._dashboard: Dashboard | None = None

    @staticmethod
    def latest(model: nn.Module | None = None) -> "Run":
        """Find the run of a `wb.watch` whose result was not kept.

        Args:
            model: The model that was watched. By default, any model.

        Returns:
            The run of the latest `wb.watch` of that model, whether it still records or not.

        Examples:
            >>> model = nn.Linear(4, 1)
            >>> with wb.watch(model):
            ...     model.weight.sum().backward()
            >>> wb.Run.latest(model).steps
            1
        """
        if not isinstance(model, nn.Module | None):
            raise TableError(f"Expected a torch.nn.Module, not a {type(model).__name__}.")
        if recordings := held_recordings(model):
            return run_of(recordings[-1])
        raise TableError(f"wb.watch has not been called{' on this model' * (model is not None)}.")

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Self:
        """Read a run from a folder. If another process is still writing it, follow that.

        Args:
            folder: A folder that `save` or `workbench train` has written, or that a job which has
                just started is going to write.

        Returns:
            The run.

        Examples:
            >>> data = torch.randn(8, 4), torch.arange(8) % 2
            >>> run = wb.fit(nn.Sequential(nn.Linear(4, 2), nn.ReLU()), data, progress=False)
            >>> run.save("runs/first")
            >>> wb.Run.open("runs/first").steps
            1
        """
        with blame_file(folder):
            return cls(Recording(RunTail(Path(folder).expanduser())))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the run so far, for `Run.open`. `frame.csv` and `metrics.csv` are for pandas.

        Args:
            folder: Where to write. It is made if it does not exist.

        Examples:
            >>> data = torch.randn(8, 4), torch.arange(8) % 2
            >>> run = wb.fit(nn.Sequential(nn.Linear(4, 2), nn.ReLU()), data, progress=False)
            >>> run.save("runs/first")
        """
        store.write(
            self._recording.inspect(), Path(folder).expanduser(), is_own=not self._recording.tail
        )

    def log(self, /, **metrics: float | Tensor) -> None:
        """Add numbers of your own to the step that the loop is at.

        Call it anywhere in an iteration. Of several values in one step, the last counts.

        Args:
            **metrics: Numbers, or tensors of one element. A GPU is not waited for.

        Examples:
            >>> model = nn.Linear(4, 1)
            >>> with wb.watch(model) as run:
            ...     model.weight.sum().backward()
            ...     run.log(loss=0.5)
            >>> run.metrics["loss"].tolist()
            [0.5]
        """
        if (watcher := self._recording.watcher) is None:
            if self._recording.tail:
                raise TableError("A run that was opened from a folder takes no more metrics.")
            raise TableError("The run takes metrics only once its trainer has begun to train.")
        if "step" in metrics:
            raise TableError("The run counts its steps itself, so no metric can be named step.")
        watcher.metrics.log({name: _number(name, value) for name, value in metrics.items()})

    def close(self) -> None:
        """Stop recording and remove all hooks. What has been recorded stays.

        If the run is that of the Train button, this stops the training.

        Examples:
            >>> wb.watch(nn.Linear(4, 1)).close()
        """
        self._recording.close()

    @model_lock()
    def roll_back(self) -> None:
        """Return to whole weights, after an update of `fit` or the Train button has broken off.

        The weights and the optimiser go back to the step that the error named.

        Examples:
            >>> run = wb.fit(nn.Linear(4, 1), (torch.ones(2, 4), torch.ones(2, 1)), progress=False)
            >>> run.roll_back()
            Traceback (most recent call last):
            workbench.errors.TableError: No update of this run has broken off and left a copy.
        """
        if (backup := self._recording.backups.fallback) is None:
            raise TableError("No update of this run has broken off and left a copy.")
        backup.restore()
        self._recording.timeline.mark(f"Rolled back to the weights of step {backup.step:,}.")

    def __enter__(self) -> Self:
        self._recording.is_entered = True
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def steps(self) -> int:
        """How many steps have ended, recorded or not."""
        # A watcher counts steps on the host, so there is nothing to wait for.
        return (self._timeline if self._recording.tail else self._recording.timeline).steps

    @property
    def notes(self) -> list[str]:
        """What could not be recorded and why, and why `fit` ended early if it did."""
        return list(self._timeline.notes)

    @property
    def metrics(self) -> pd.DataFrame:
        """A DataFrame with the column `step`, and a column for each name that was logged."""
        return metrics_frame(self._timeline)

    @property
    def nonfinite(self) -> NonfiniteStep | None:
        """The first step that gave NaN or infinity, with its batch. A run's folder has none."""
        self._recording.collect()
        failed = self._recording.failed_step
        return NonfiniteStep(self._recording, failed) if failed else None

    def frame(self) -> pd.DataFrame:
        """List the statistics of every row and parameter at every recorded step.

        Returns:
            The columns step, path, call, what, mean, std, min, max, norm, zeros (a fraction) and
                nonfinite (a count). `what` is activation or gradient for a row, and weight,
                weight_gradient or update for a parameter. `zeros` comes from a sample, and so does
                a large update that is evenly spread. The rest are exact.

        Examples:
            >>> data = torch.randn(8, 4), torch.arange(8) % 2
            >>> run = wb.fit(nn.Sequential(nn.Linear(4, 2), nn.ReLU()), data, progress=False)
            >>> run.frame().query("path == '0.bias'")["what"].tolist()
            ['weight', 'weight_gradient', 'update']
        """
        return figures_frame(list(self._timeline.records))

    def units(self, step: int | None = None) -> pd.DataFrame:
        """List how often each unit of each activation row was active.

        Args:
            step: The recorded step nearest to this one is used. By default, the latest.

        Returns:
            The columns step, path, call, unit and activity, which is the share of the unit's
                outputs that were active.

        Examples:
            >>> data = torch.randn(8, 4), torch.arange(8) % 2
            >>> run = wb.fit(nn.Sequential(nn.Linear(4, 2), nn.ReLU()), data, progress=False)
            >>> run.units()["unit"].tolist()
            [0, 1]
        """
        record = self._timeline.nearest(step)
        if record is None:
            raise TableError("No step has been recorded yet.")
        return units_frame(record)

    def findings(self) -> pd.DataFrame:
        """Apply the diagnosis rules to the steps since the last edit.

        A large model may be run a few times on a batch that the run has seen. Nothing is changed.

        Returns:
            A row for each finding: path, rule, severity, message and fix.

        Examples:
            >>> data = torch.randn(8, 4), torch.arange(8) % 2
            >>> run = wb.fit(nn.Sequential(nn.Linear(4, 2), nn.ReLU()), data, progress=False)
            >>> list(run.findings())
            ['path', 'rule', 'severity', 'message', 'fix']
        """
        return as_frame(diagnosis.diagnose_run(self._recording.inspect()))

    def __repr__(self) -> str:
        return run_text(self._timeline)

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> dict[str, Any]:
        self._recording.is_shown = True
        if not widgets_can_run():
            self._recording.collect()
            (findings := self._recording.findings).settle()
            return {
                "text/plain": repr(self),
                "text/html": run_html(self._timeline, findings.current),
            }
        from workbench.widgets.panels.dashboard import Dashboard

        self._dashboard = self._dashboard or Dashboard(self._recording)
        return self._dashboard._repr_mimebundle_() | {"text/plain": repr(self)}


_runs: WeakValueDictionary[Recording, Run] = WeakValueDictionary()


def run_of(recording: Recording) -> Run:
    """The Run of a recording. It is the same object for as long as anything refers to it."""
    return _runs.setdefault(recording, Run(recording))


def _number(name: str, value: Any) -> float | Tensor:
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        return value
    if isinstance(value, Real | np.bool_):
        return float(value)
    if isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "biuf":
        return cast(float, value.astype(float).item())
    found = f"{value.numel()} values" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    raise TableError(f"The metric {name!r} must be one number, not {found}.")
