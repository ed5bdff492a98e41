"""A table's cells as inputs and targets. A column that is not all numbers is text."""

import re
from collections import Counter

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from workbench.errors import TableError
from workbench.training.datafiles.base import DataFile, as_targets

NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_NUMBER_OR_FLAG = re.compile(r"[^a-z]*\d[^a-z]*(e[-+]?\d+)?|true|false", re.IGNORECASE)
_WORDS = {"true": "1", "false": "0"}
TOO_LITTLE = "It must have a header and rows, with two columns or more."
_GAPS = ("", "na", "n/a", "nan", "null", "#n/a")


def with_text(cells: pd.DataFrame) -> pd.DataFrame:
    """Turn the cells of each column that is not numeric into stripped text, with "" for gaps."""
    texts = list(cells.select_dtypes(exclude="number").columns)
    cells[texts] = cells[texts].map(lambda cell: "" if pd.isna(cell) else str(cell).strip())
    return cells


class Columns(DataFile):
    """The columns of a CSV, TSV or Parquet file."""

    def __init__(
        self, cells: pd.DataFrame, header: list[str], place: str, *, decimal_commas: bool = False
    ) -> None:
        """`place` formats an index label for messages. Columns without a name are ignored."""
        self.targets = list(filter(None, header))
        if len(set(self.targets)) < len(self.targets):
            raise TableError(
                f"Several columns are named {Counter(self.targets).most_common()[0][0]!r}."
            )
        if cells.empty or len(self.targets) < 2:
            raise TableError(TOO_LITTLE)
        self._cells = cells.set_axis(header, axis=1)
        self._place, self._has_decimal_commas = place, decimal_commas
        self._words = [
            str(name)
            for name, column in self._cells.select_dtypes(exclude="number").items()
            if name and not column.str.fullmatch(_NUMBER_OR_FLAG).any()
        ]

    def left_out(self, target: str) -> list[str]:
        return [name for name in self._words if name != target]

    def pair(self, target: str) -> tuple[Tensor, Tensor]:
        if not (names := [name for name in self.targets if name not in (target, *self._words)]):
            raise TableError(f"No column but {target!r} holds plain numbers.")
        x = np.stack([self._numbers(name).astype(np.float32) for name in names], 1)
        column = self._cells[target].astype(str).fillna("")
        self._require(target, ~column.str.lower().isin(_GAPS))
        is_text = column.str.fullmatch(NUMBER).mean() < 0.5
        return torch.from_numpy(x), as_targets(
            column.to_numpy() if is_text else self._numbers(target)
        )

    def _numbers(self, name: str) -> np.ndarray:
        column = self._cells[name]
        if not pd.api.types.is_numeric_dtype(column):
            column = column.str.lower().replace(_WORDS).str.replace("\N{MINUS SIGN}", "-")
            # 1,234 may be a thousand and more, unless another cell shows that it is not.
            is_unclear = (
                column[column.str.contains(",")].str.fullmatch(r"-?[1-9]\d{0,2},\d{3}").all()
            )
            if self._has_decimal_commas and not is_unclear:
                column = column.str.replace(",", ".")
        numbers = pd.to_numeric(column, errors="coerce")
        self._require(name, numbers.abs() <= float(np.finfo(np.float32).max))
        return numbers.to_numpy(float)

    def _require(self, name: str, is_good: "pd.Series[bool]") -> None:
        if not is_good.all():
            place = self._place.format(is_good.idxmin())
            cell = self._cells[name][~is_good].iloc[0]
            is_gap = pd.isna(cell) or cell == ""
            fault = "no value" if is_gap else f"{str(cell)!r}, which is no plain number,"
            raise TableError(f"{place} has {fault} in the column {name!r}. Correct or remove it.")
