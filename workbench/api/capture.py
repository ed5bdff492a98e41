"""One batch in full: what every row put out, and the gradient that came back to it."""

from typing import TYPE_CHECKING

import pandas as pd

from workbench.probe.batch import Pass

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_FIGURES = ("mean", "std", "min", "max", "norm", "zeros", "nonfinite")


class Capture:
    """The result of `wb.capture`.

    `activations[path]` is a row's output and `gradients[path]` the loss's gradient with respect
    to it, in the same structure, or None where none arrives. For a row that is called several
    times they are those of the first call, and `calls[path]` has each call's `value` and
    `gradient`. A row that is never called is in none of these.
    """

    def __init__(self, result: Pass) -> None:
        self.calls = result.calls
        self.activations = {path: calls[0].value for path, calls in self.calls.items()}
        self.gradients = {path: calls[0].gradient for path, calls in self.calls.items()}
        self.weight_gradients = {path: record.gradient for path, record in result.weights.items()}
        self.input_gradient = result.input.gradient
        self.loss = result.loss
        self._pass = result

    def __repr__(self) -> str:
        return f"<Capture of {len(self.calls)} rows: {self._pass.objective} is {self.loss:.4g}>"

    def frame(self) -> pd.DataFrame:
        """path, call, what, mean, std, min, max, norm, zeros (a fraction), nonfinite (a count).

        `what` is activation or gradient for a row, and weight or weight_gradient for a parameter.
        """
        rows = [
            (*key, *(getattr(summary, figure) for figure in _FIGURES))
            for key, summary in self._pass.summaries.items()
        ]
        return pd.DataFrame(rows, columns=["path", "call", "what", *_FIGURES])

    def gradient_flow(self) -> "Figure":
        """The size of each row's gradient, in the order in which the rows ran."""
        from workbench.widgets import charts, figures

        return figures.as_figure(charts.gradient_flow(self._pass))

    def activation_spread(self) -> "Figure":
        """The range and quartiles of each row's output, in the order in which the rows ran."""
        from workbench.widgets import charts, figures

        return figures.as_figure(charts.activation_spread(self._pass))

    def attention(
        self, path: str, sample: int = 0, *, call: int = 0, head: int | None = None, window: int = 0
    ) -> "Figure":
        """A row's attention weights, with queries down and keys across: a heat map for each head.

        A row with one attention inside it serves too. `window` is for models such as Swin, which
        attend within each window of a sample.
        """
        from workbench.widgets import maps

        return maps.attention(self._pass, path, sample, call=call, head=head, window=window)

    def grad_cam(
        self, path: str, sample: int = 0, *, call: int = 0, target: int | None = None
    ) -> "Figure":
        """Where a row found the evidence for a class, over the input if that is a picture.

        The class is `target`, or else the sample's target, or else the predicted one. Where `loss`
        was a function of the output alone, the evidence is for that. The title says which.
        """
        from workbench.widgets import maps

        return maps.grad_cam(self._pass, path, sample, call=call, target=target)
