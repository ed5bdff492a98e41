"""The methods of a Workbench that ask "what if" without editing its model."""

from collections.abc import Iterable
from typing import Any

import pandas as pd
from torch import nn

from workbench.analysis.ablation import Ablation, AblationResult
from workbench.api.arguments import Paths, path_list, require_module
from workbench.errors import TableError
from workbench.widgets.host import ScreenHost


class Questions(ScreenHost):
    """They run the example in the model's present mode, and leave the model as it was."""

    __slots__ = ()

    def ablate(
        self,
        path: Paths,
        *,
        patch: str = "zero",
        channels: int | Iterable[int] | None = None,
        heads: int | Iterable[int] | None = None,
    ) -> AblationResult:
        """Run the example with and without a row, some of its channels or some attention heads.

        Args:
            path: The path of a row or an operation, a pattern, or several of those.
            patch: What takes the place of the values: `"zero"`, or their `"mean"` over the batch.
            channels: The channels or features of the output to replace, instead of all of it.
            heads: The heads to set to zero, in a row that has one attention inside it.

        Returns:
            The `outputs`, the `loss` and the top `predictions`, each before and after, and the
                `drift` of the output.

        Examples:
            >>> bench = wb.Workbench(nn.ReLU(), torch.ones(1, 2), target=torch.ones(1, 2))
            >>> bench.ablate("", channels=1).loss
            (0.0, 0.5)
        """
        if channels is not None and heads is not None:
            raise TableError("Pass channels or heads, not both.")
        units = channels if heads is None else heads
        unit: Any = None if units is None else "channel" if heads is None else "head"
        ablation = Ablation(tuple(path_list(path)), patch, unit, _indices(units))
        return self._session.whatif.ablate(ablation)

    def compare(
        self,
        other: nn.Module | None = None,
        *,
        operations: bool = False,
        tolerance: float | None = None,
    ) -> pd.DataFrame:
        """Run `wb.compare` on the bench's model and example, and show the result in the grid.

        Args:
            other: The second model. By default, it is this one as it was before the last edit.
            operations: Whether to compare what each `forward` computes itself too.
            tolerance: The relative error up to which two outputs are the same.

        Returns:
            The columns other, error and status, indexed by the paths of the bench's model.

        Examples:
            >>> bench = wb.Workbench(nn.Sequential(nn.ReLU(), nn.Tanh()), torch.randn(2, 4))
            >>> report = bench.replace("0", "gelu")
            >>> bench.compare()["status"].tolist()
            ['differs', 'follows', 'follows']
        """
        if other is not None:
            require_module(other)
        return self._session.whatif.compare(other, operations=operations, tolerance=tolerance)


def _indices(given: Any) -> tuple[Any, ...]:
    given = given.tolist() if hasattr(given, "tolist") else given
    return () if given is None else tuple(given) if isinstance(given, Iterable) else (given,)
