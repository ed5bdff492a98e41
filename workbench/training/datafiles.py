"""Data to train on, from a file: a table with a target column, arrays, or the digits."""

import csv
import io
import re
import zipfile
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from workbench.rows.errors import TableError, first_line
from workbench.rows.sheet import read_text

DIGITS = "digits"
MAX_BYTES = 2**31

_SUFFIXES = (".csv", ".tsv", ".npz")
_TARGETS = re.compile(r"(train_?)?(y|labels?|targets?|class(es)?)(_?train)?", re.IGNORECASE)
_INPUTS = re.compile(r"(train_?)?(x|data|features|images|inputs?)(_?train)?", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_WORDS = {"true": "1", "false": "0"}
_GAPS = ("", "na", "n/a", "nan", "null", "#n/a")


class DataFile(ABC):
    # The columns or arrays that could be the target.
    targets: Sequence[str]
    is_pictures = False

    @property
    def usual_target(self) -> str:
        return next(filter(_TARGETS.fullmatch, self.targets), self.targets[-1])

    @abstractmethod
    def pair(self, target: str) -> tuple[Tensor, Tensor]:
        """Inputs and targets. Classes are whole numbers from 0."""


def is_data(file: Path) -> bool:
    name = file.name.lower()
    return name.endswith(_SUFFIXES) and not name.endswith(".model.csv")


def read(file: Path | str) -> DataFile:
    """`DIGITS` stands for the UCI handwritten digits (E. Alpaydin and C. Kaynak, CC BY 4.0)."""
    if file == DIGITS:
        digits = _Arrays(Path(__file__).with_name("digits.npz"))
        digits.targets, digits.is_pictures = ["y"], True
        return digits
    file = Path(file)
    if file.suffix.lower() not in _SUFFIXES:
        raise TableError(f"A data file's name ends in one of {', '.join(_SUFFIXES)}.")
    if not file.is_file():
        raise TableError(f"There is no file {file}.")
    _require_size(file.stat().st_size)
    return _Arrays(file) if file.suffix.lower() == ".npz" else _Table(read_text(file))


def describe(targets: Tensor) -> str:
    classes = "real targets" if targets.is_floating_point() else f"{int(targets.max()) + 1} classes"
    return f"{len(targets):,} samples, {classes}"


def _require_size(size: int) -> None:
    if size > MAX_BYTES:
        raise TableError(
            "Data is held in memory, up to 2 GB. For more, use wb.fit with a DataLoader."
        )


def _as_targets(values: np.ndarray) -> Tensor:
    """Text is a class, in any letter case. So are whole numbers from 0, unless they are many."""
    if values.dtype.kind in "OUS":
        folded = pd.Series(values.ravel()).astype(str).str.casefold()
        return torch.tensor(pd.factorize(folded, sort=True)[0].reshape(values.shape))
    targets = torch.tensor(values.astype(np.float64))
    is_whole = (targets == targets.round().abs()).all()
    has_few = targets.max() < 2 * len(targets.unique()) + 8
    return targets.long() if is_whole and has_few else targets.float()


class _Arrays(DataFile):
    def __init__(self, file: Path) -> None:
        try:
            with zipfile.ZipFile(file) as archive:
                _require_size(sum(member.file_size for member in archive.infolist()))
            with np.load(file, allow_pickle=False) as stored:
                arrays = {name: np.asarray(stored[name]) for name in stored.files}
        except TableError:
            raise
        except Exception as error:  # A damaged archive fails in zlib, zipfile or numpy.
            raise TableError(f"It is no whole .npz of plain arrays: {first_line(error)}") from error
        self._arrays = {name: array for name, array in arrays.items() if array.ndim and array.size}
        self.targets = list(self._arrays)
        if len(self.targets) < 2:
            raise TableError("It must hold two arrays or more, such as x and y.")

    def pair(self, target: str) -> tuple[Tensor, Tensor]:
        y = self._arrays[target]
        names = [n for n, a in self._arrays.items() if n != target and len(a) == len(y)]
        names = [name for name in names if self._arrays[name].dtype.kind in "biuf"]
        if len(names := list(filter(_INPUTS.fullmatch, names)) or names) != 1:
            raise TableError(
                f"{len(names)} arrays of numbers are as long as {target!r}. Name the inputs x."
            )
        x = self._arrays[names[0]]
        for name, array in ((names[0], x), (target, y)):
            if array.dtype.kind == "f" and not (is_finite := np.isfinite(array)).all():
                raise TableError(f"{name}[{np.argwhere(~is_finite)[0][0]}] is NaN or infinite.")
        x = x.astype({"u1": np.uint8, "f8": float}.get(x.dtype.str[1:], np.float32))
        return torch.from_numpy(x if x.ndim > 1 else x[:, None]), _as_targets(y)


class _Table(DataFile):
    """The cells as text, indexed by their line in the file."""

    def __init__(self, text: str) -> None:
        delimiter = max(";\t|,", key=lambda each: _usual_width(text, each))
        reader = _reader(text, delimiter)
        try:
            lines = [(reader.line_num, [c.strip() for c in line]) for line in reader if any(line)]
        except csv.Error as error:
            raise TableError(f"Line {reader.line_num} cannot be read: {error}.") from None
        cells = pd.DataFrame(
            [line for _, line in lines], [at for at, _ in lines], dtype=object
        ).fillna("")
        filled = (cells != "").sum(axis=1)
        if len(cells) < 2 or (width := filled.mode().max()) < 2:
            raise TableError("It must have a header and rows, with two columns or more.")
        # A title stands above the header, with fewer cells. An index's own header is empty.
        cells = cells.loc[(filled >= max(width - 1, 2)).idxmax() :][filled > 0]
        cells = cells.loc[:, (cells != "").any()]
        header = list(cells.iloc[0])
        # pandas counts the columns that have no names.
        numbers = [cell for at, cell in enumerate(filter(None, header)) if cell != str(at)]
        if sum(bool(_NUMBER.fullmatch(cell)) for cell in numbers) * 2 >= len(header):
            raise TableError(f"Line {cells.index[0]} has numbers where the header should be.")
        self._cells = cells[(cells != header).any(axis=1)].set_axis(header, axis=1)
        self._cells = self._cells.iloc[:, not header[0] :]
        self.targets = list(self._cells.columns)
        if "" in self.targets:
            line = (self._cells.loc[:, [""]] != "").any(axis=1).idxmax()
            raise TableError(f"Line {line} has a cell in a column that has no name.")
        if len(set(self.targets)) < len(self.targets):
            raise TableError(f"Several columns are named {Counter(header).most_common()[0][0]!r}.")
        if self._cells.empty or len(self.targets) < 2:
            raise TableError("It must have a header and rows, with two columns or more.")
        self._has_decimal_commas = delimiter != "," and not self._has(r"\d\.\d")

    def _has(self, pattern: str) -> bool:
        return any(column.str.contains(pattern).any() for _, column in self._cells.items())

    def pair(self, target: str) -> tuple[Tensor, Tensor]:
        x = np.stack([self._numbers(name) for name in self.targets if name != target], 1)
        column = self._cells[target]
        self._require(target, ~column.str.lower().isin(_GAPS))
        is_text = column.str.fullmatch(_NUMBER).mean() < 0.5
        y = column.to_numpy() if is_text else self._numbers(target)
        return torch.tensor(x, dtype=torch.float32), _as_targets(y)

    def _numbers(self, name: str) -> np.ndarray:
        column = self._cells[name]
        numbers = pd.to_numeric(column, errors="coerce")
        if numbers.isna().any():
            column = column.str.lower().replace(_WORDS)
            if self._has_decimal_commas and not self._is_ambiguous(column):
                column = column.str.replace(",", ".")
            numbers = pd.to_numeric(column, errors="coerce")
        self._require(name, numbers.abs() < np.inf)
        return numbers.to_numpy(float)

    @staticmethod
    def _is_ambiguous(column: "pd.Series[str]") -> bool:
        """1,234 may be a thousand and more, unless another cell shows that it is not."""
        return bool(column[column.str.contains(",")].str.fullmatch(r"-?[1-9]\d{0,2},\d{3}").all())

    def _require(self, name: str, is_good: "pd.Series[bool]") -> None:
        if not is_good.all():
            line = is_good.idxmin()
            cell = self._cells.at[line, name]
            fault = f"{cell!r}, which is no plain number" if cell else "no value"
            raise TableError(f"Line {line} has {fault} in the column {name!r}. Mend or remove it.")


def _reader(text: str, delimiter: str) -> Any:
    return csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)


def _usual_width(text: str, delimiter: str) -> tuple[int, int]:
    """How many of the first lines have the commonest number of cells above one, and that number."""
    widths = Counter(len(line) for line in islice(_reader(text[: 2**20], delimiter), 50))
    return max(((lines, width) for width, lines in widths.items() if width > 1), default=(0, 0))
