"""`profile` and `will_fit`: what a step costs in time and memory."""

from html import escape
from typing import TYPE_CHECKING, Any, Literal, Self

import pandas as pd
from torch import nn

from workbench.analysis.profiling import profile as profiling
from workbench.analysis.profiling.advice import advising_on_batch
from workbench.analysis.profiling.largest_batch import MemoryForecast, forecast
from workbench.api.arguments import require_module
from workbench.errors import TableError
from workbench.execution.losses import Loss
from workbench.execution.operations import OperationNames
from workbench.memory import parse_bytes
from workbench.model import progress
from workbench.model.lock import model_lock
from workbench.session.profiles import workload_of
from workbench.training.optimizers import OptimizerLike

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


class Profile(pd.DataFrame):
    """The DataFrame that `wb.profile` returns. What is computed from it is a plain DataFrame.

    `attrs["summary"]` says what was run and where its peak is. `attrs["peak"]` splits that peak
    into the bytes of `weights`, `optimizer`, `gradients` and `activations`.

    Examples:
        >>> wb.profile(nn.Linear(4, 3), torch.ones(2, 4)).attrs["peak"]["weights"]
        60
    """

    _metadata = ["_step"]  # noqa: RUF012  # What pandas keeps in a pickle.
    _step: profiling.ProfiledStep

    @classmethod
    def _of(cls, step: profiling.ProfiledStep) -> Self:
        made = cls(step.frame.copy())
        made._step, made.attrs = step, {"summary": step.summary, "peak": step.peak.parts}
        return made

    def icicle(self, of: str | None = None) -> "Figure":
        """Chart each row as a bar below its parent's, as wide as its share of the whole.

        Args:
            of: "time" for both passes, or "forward", "backward" or "saved". By default, the time
                or, for a prediction, what is saved.

        Returns:
            A plotly figure.

        Examples:
            >>> model = nn.Sequential(nn.Linear(4, 3), nn.ReLU())
            >>> figure = wb.profile(model, torch.ones(2, 4)).icicle("saved")
        """
        from workbench.widgets.charts import costs, figures

        return figures.as_figure(costs.icicle(self._step, of))

    def memory_timeline(self) -> "Figure":
        """Chart the memory in use as the step goes from row to row, by what it is used for.

        Returns:
            A plotly figure.

        Examples:
            >>> figure = wb.profile(nn.Linear(4, 3), torch.ones(2, 4)).memory_timeline()
        """
        from workbench.widgets.charts import costs, figures

        return figures.as_figure(costs.memory_timeline(self._step))

    def __repr__(self) -> str:
        return f"{pd.DataFrame(self)!r}\n\n{self._step.summary}"

    def _repr_html_(self) -> str:
        plain: Any = pd.DataFrame(self)
        return f"{plain._repr_html_() or ''}<p>{escape(self._step.summary)}</p>"


@progress.call("wb.profile")
@model_lock()
def profile(
    model: nn.Module,
    example: Any,
    *,
    target: Any = None,
    loss: Loss | None = None,
    optimizer: OptimizerLike | None = None,
    backward: bool = True,
) -> Profile:
    """Measure the time and the memory of every row and operation, in one training step.

    The step is warmed up and repeated on a copy of the weights, so the model, the optimiser and
    the random state do not change. If the model or the example is on the meta device, the memory
    is predicted without allocating it, and there are no times.

    Args:
        model: Any module. It runs in its present mode, and under any autocast around this call.
        example: One batch of input. A tuple or a dict stands for several arguments.
        target: The example's target, for the loss.
        loss: The name of a loss, or a function of the output and, if there is one, the target.
            Without a target, it is by default the model's own loss or the sum of the outputs.
        optimizer: The name of an optimiser, or your own. Its state and its step count in `peak`.
        backward: If False, only a forward pass without gradients is measured.

    Returns:
        By path: `forward` and `backward` in seconds, `saved`, the bytes that autograd keeps apart
            from parameters, and `peak`, the most bytes of tensors alive while the row runs. A
            row's figures include its children's, and the root's include the loss.

    Examples:
        >>> model = nn.Sequential(nn.Linear(4, 3), nn.ReLU())
        >>> wb.profile(model, torch.ones(2, 4))["saved"].tolist()
        [56, 32, 24]
    """
    require_module(model)
    workload = workload_of(example, target, loss, optimizer, backward)
    with advising_on_batch(model, lambda: workload):
        return Profile._of(profiling.profile(model, workload, OperationNames()))


@progress.call("wb.will_fit")
@model_lock()
def will_fit(
    model: nn.Module,
    example: Any,
    memory: float | str,
    *,
    target: Any = None,
    loss: Loss | None = None,
    optimizer: OptimizerLike | None = "adamw",
    backward: bool = True,
    device: Literal["cuda", "cpu"] = "cuda",
) -> MemoryForecast:
    """Predict whether a training step fits in some memory, and find the largest batch that does.

    It allocates no weights or activations, and needs no GPU. The model does not change.

    Args:
        model: Any module, on the meta device or on another. The step is taken in train mode.
        example: One batch of input, with the samples along the first axis.
        memory: A size such as "24 GB" or "80 GiB", or a number of bytes.
        target: The example's target, for the loss.
        loss: As for `wb.profile`.
        optimizer: The name of an optimiser, your own, or None.
        backward: If False, the question is about a forward pass without gradients.
        device: Whose kernels to predict. They differ in dropout, attention and optimisers.

    Returns:
        An answer that is true if the step fits, with its `peak` and the `largest_batch`.

    Examples:
        >>> layer = nn.Linear(20_000, 20_000, device="meta")
        >>> bool(wb.will_fit(layer, torch.ones(4, 20_000), "6 GB"))
        False
    """
    require_module(model)
    if device not in ("cuda", "cpu"):
        raise TableError(f'device is "cuda" or "cpu", not {device!r}.')
    workload = workload_of(example, target, loss, optimizer, backward)
    return forecast(model, workload, parse_bytes(memory, "memory"), device == "cuda")
