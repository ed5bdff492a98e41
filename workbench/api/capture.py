"""One batch in full: what every row put out, and the gradient that came back to it."""

from typing import TYPE_CHECKING, Any

import pandas as pd

from workbench.analysis.capture import CapturedPass
from workbench.editing.report import few
from workbench.memory import format_bytes

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_FIGURES = ("mean", "std", "min", "max", "norm", "zeros", "nonfinite")


class _ByRow(dict[str, Any]):
    def __init__(self, found: dict[str, Any], result: CapturedPass) -> None:
        super().__init__(found)
        self._left_out, self._budget = result.left_out, result.budget

    def __missing__(self, path: str) -> Any:
        raise KeyError(str(self._budget.refusal(path)) if path in self._left_out else path)


class Capture:
    """The result of `wb.capture`.

    `activations[path]` is a row's output and `gradients[path]` the loss's gradient with respect
    to it, in the same structure, or None where none arrives. For a row that is called several
    times they are those of the first call, and `calls[path]` has each call's `value` and
    `gradient`. A row that is never called is in none of these. Nor are those in `left_out`, whose
    tensors did not fit the budget; `frame()` and the charts have them all the same.
    """

    def __init__(self, result: CapturedPass) -> None:
        self.left_out = list(result.left_out)
        kept = {path: calls for path, calls in result.calls.items() if not calls[0].figures}
        self.calls = _ByRow(kept, result)
        self.activations = _ByRow({path: calls[0].value for path, calls in kept.items()}, result)
        self.gradients = _ByRow({path: calls[0].gradient for path, calls in kept.items()}, result)
        self.weight_gradients = {path: record.gradient for path, record in result.weights.items()}
        self.input_gradient = result.input.gradient
        self.loss = result.loss
        self._pass = result

    def __repr__(self) -> str:
        result = self._pass
        text = f"Capture of {len(result.calls)} rows: {result.objective} is {self.loss:.4g}"
        if self.left_out:
            names = few([path or "the root" for path in self.left_out])
            text += f". Left out, to stay within {format_bytes(result.budget.size)}: {names}"
        return f"<{text}>"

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
        from workbench.widgets.charts import distributions, figures

        return figures.as_figure(distributions.gradient_flow(self._pass))

    def activation_spread(self) -> "Figure":
        """The range and quartiles of each row's output, in the order in which the rows ran."""
        from workbench.widgets.charts import distributions, figures

        return figures.as_figure(distributions.activation_spread(self._pass))

    def attention(
        self, path: str, sample: int = 0, *, call: int = 0, head: int | None = None, window: int = 0
    ) -> "Figure":
        """A row's attention weights, with queries down and keys across: a heat map for each head.

        A row with one attention inside it serves too. `window` is for models such as Swin, which
        attend within each window of a sample.
        """
        from workbench.widgets.charts import figures, maps

        chart = maps.attention(self._pass, path, sample, call=call, head=head, window=window)
        return figures.as_figure(chart)

    def grad_cam(
        self, path: str, sample: int = 0, *, call: int = 0, target: int | None = None
    ) -> "Figure":
        """Where a row found the evidence for a class, over the input if that is a picture.

        The class is `target`, or else the sample's target, or else the predicted one. Where `loss`
        was a function of the output alone, the evidence is for that. The title says which.
        """
        from workbench.widgets.charts import figures, maps

        return figures.as_figure(maps.grad_cam(self._pass, path, sample, call=call, target=target))
