"""`weights`: the statistics and histograms of a model's tensors, or of those in a file."""

import os
from collections.abc import Collection
from typing import TYPE_CHECKING

import pandas as pd
from torch import nn

from workbench.analysis.weights import statistics, summaries
from workbench.editing.standalone import build_sharing_tensors
from workbench.errors import TableError, suggest
from workbench.execution.statistics import Summary
from workbench.files.model_files import PathLike, load_model_or_table
from workbench.model import progress
from workbench.model.lock import model_lock
from workbench.model.spec import Spec
from workbench.model.trust import Trust
from workbench.out_of_memory import recovering_memory

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


class Weights(pd.DataFrame):
    """The DataFrame that `wb.weights` returns. What is computed from it is a plain DataFrame.

    Examples:
        >>> wb.weights(nn.LayerNorm(3)).at["weight", "mean"].item()
        1.0
    """

    _metadata = ["_summaries"]  # noqa: RUF012  # What pandas keeps in a pickle.
    _summaries: dict[str, Summary]

    def histogram(self, path: str) -> "Figure":
        """Chart the distribution of one tensor's values.

        Args:
            path: The tensor's path, as in the index.

        Returns:
            A plotly figure.

        Examples:
            >>> figure = wb.weights(nn.Linear(40, 30)).histogram("weight")
        """
        from workbench.widgets.charts import colours, distributions, figures

        if path not in self._summaries:
            raise TableError(f"No tensor {path!r} has values{suggest(str(path), self._summaries)}")
        chart = distributions.histogram(self._summaries[path], path, colours.GREEN)
        return figures.as_figure(chart).update_layout(height=260)


@progress.call("wb.weights")
@recovering_memory()
@model_lock()
def weights(model: nn.Module | Spec | PathLike, *, trust: Collection[str] = ()) -> Weights:
    """List each parameter and buffer with its statistics. No forward pass is run.

    Args:
        model: A module, a table, or the path of a file with weights. The file's tensors are read
            one at a time, so it may be larger than the memory.
        trust: The packages whose code the file may name.

    Returns:
        By path: shape, dtype, mean, std, min, max, zeros (a fraction) and nonfinite (a count).

    Examples:
        >>> torch.save({"epoch": 3, "model": nn.Linear(4, 3).state_dict()}, "last.pt")
        >>> wb.weights("last.pt")["shape"].to_dict()
        {'weight': (3, 4), 'bias': (3,)}
    """
    if isinstance(model, str | os.PathLike):
        model = load_model_or_table(file := model, trust, weights="mapped")
        if not isinstance(model, nn.Module):
            raise TableError(f"{file} is a definition, which holds no weights.")
    elif not isinstance(model, nn.Module):
        model = build_sharing_tensors(model, Trust.of(trust))
    known = summaries(model)
    made = Weights(statistics(model, known))
    made._summaries = known
    return made
