"""The methods of a Run that draw charts. Plotly is imported when the first is called."""

from typing import TYPE_CHECKING, Any

from workbench.errors import TableError
from workbench.monitoring.timeline import Timeline
from workbench.session.runs import Recording

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

    from workbench.widgets.panels.dashboard import Dashboard


class RunCharts:
    """The charts of a recording, as plotly figures."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording

    @property
    def _timeline(self) -> Timeline:
        return self._recording.collect()

    def curves(self, *names: str, against: "RunCharts | None" = None) -> "Figure":
        """Chart the loss and the other metrics by step.

        Args:
            *names: The metrics to draw. By default, the losses and then the others, in up to six
                panels.
            against: Another run, to draw behind this one.

        Returns:
            A plotly figure.

        Examples:
            >>> data = torch.randn(8, 4), torch.arange(8) % 2
            >>> run = wb.fit(nn.Sequential(nn.Linear(4, 2), nn.ReLU()), data, progress=False)
            >>> figure = run.curves("loss")
        """
        return self._chart("curves", names, _timeline_of(against))

    def gradient_flow(
        self, step: int | None = None, *, against: "RunCharts | None" = None
    ) -> "Figure":
        """Chart the size of each row's gradient, in the order in which the rows ran.

        Args:
            step: The recorded step nearest to this one is shown. By default, the latest.
            against: Another run, to draw behind this one.

        Returns:
            A plotly figure.

        Examples:
            >>> data = torch.randn(8, 4), torch.arange(8) % 2
            >>> run = wb.fit(nn.Sequential(nn.Linear(4, 2), nn.ReLU()), data, progress=False)
            >>> figure = run.gradient_flow(step=0)
        """
        return self._chart("gradient_flow", step, _timeline_of(against))

    def activation_spread(self, step: int | None = None) -> "Figure":
        """Chart the range and quartiles of each row's output.

        Args:
            step: The recorded step nearest to this one is shown. By default, the latest.

        Returns:
            A plotly figure.

        Examples:
            >>> data = torch.randn(8, 4), torch.arange(8) % 2
            >>> run = wb.fit(nn.Sequential(nn.Linear(4, 2), nn.ReLU()), data, progress=False)
            >>> figure = run.activation_spread()
        """
        return self._chart("activation_spread", step)

    def gradient_map(self) -> "Figure":
        """Chart the size of each row's gradient as a heat map of rows by steps.

        Returns:
            A plotly figure.

        Examples:
            >>> data = torch.randn(8, 4), torch.arange(8) % 2
            >>> run = wb.fit(nn.Sequential(nn.Linear(4, 2), nn.ReLU()), data, progress=False)
            >>> figure = run.gradient_map()
        """
        return self._chart("gradient_map")

    def histograms(self, path: str, what: str | None = None, *, call: int = 0) -> "Figure":
        """Chart how the distribution of some values changes from step to step.

        Args:
            path: The path of a row or of a parameter.
            what: For a row, `"activation"` or `"gradient"`. For a parameter, `"weight"`,
                `"weight_gradient"` or `"update"`. The default is the first of these.
            call: Which call, for a row that is called several times in a pass.

        Returns:
            A plotly figure.

        Examples:
            >>> data = torch.randn(8, 4), torch.arange(8) % 2
            >>> run = wb.fit(nn.Sequential(nn.Linear(4, 2), nn.ReLU()), data, progress=False)
            >>> figure = run.histograms("0.weight", "update")
        """
        return self._chart("histograms", path, what, call)

    def update_ratios(self, *, against: "RunCharts | None" = None) -> "Figure":
        """Chart the norm of each layer's update over that of its weight, with a line at 1e-3.

        Args:
            against: Another run, to draw behind this one.

        Returns:
            A plotly figure.

        Examples:
            >>> data = torch.randn(8, 4), torch.arange(8) % 2
            >>> run = wb.fit(nn.Sequential(nn.Linear(4, 2), nn.ReLU()), data, progress=False)
            >>> figure = run.update_ratios()
        """
        return self._chart("update_ratios", _timeline_of(against))

    def dead_units(self, *, against: "RunCharts | None" = None) -> "Figure":
        """Chart, for each activation row, the share of its units that were never active in a step.

        Args:
            against: Another run, to draw behind this one.

        Returns:
            A plotly figure.

        Examples:
            >>> data = torch.randn(8, 4), torch.arange(8) % 2
            >>> run = wb.fit(nn.Sequential(nn.Linear(4, 2), nn.ReLU()), data, progress=False)
            >>> figure = run.dead_units()
        """
        return self._chart("dead_units", _timeline_of(against))

    def compare(self, other: "RunCharts") -> "Dashboard":
        """Show all of this run's charts with another run behind them.

        Args:
            other: The other run, such as the one from before an edit.

        Returns:
            A dashboard, to display in a notebook.

        Examples:
            >>> data = torch.randn(8, 4), torch.arange(8) % 2
            >>> slow, fast = (wb.fit(nn.Linear(4, 2), data, lr=x, progress=False) for x in (0.1, 1))
            >>> dashboard = fast.compare(slow)
        """
        from workbench.widgets.panels.dashboard import Dashboard

        self._recording.is_shown = True
        return Dashboard(self._recording, _timeline_of(other))

    def _chart(self, name: str, *arguments: Any) -> "Figure":
        from workbench.widgets.charts import figures, run_charts

        return figures.as_figure(getattr(run_charts, name)(self._timeline, *arguments))


def _timeline_of(run: RunCharts | None) -> Timeline | None:
    if not isinstance(run, RunCharts | None):
        raise TableError(f"A run is compared with another Run, not a {type(run).__name__}.")
    return run._timeline if run else None
