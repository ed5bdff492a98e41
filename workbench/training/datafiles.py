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
_NUMBER_OR_FLAG = re.compile(r"[^a-z]*\d[^a-z]*(e[-+]?\d+)?|true|false", re.IGNORECASE)
_WORDS = {"true": "1", "false": "0"}
_TOO_LITTLE = "It must have a header and rows, with two columns or more."
_GAPS = ("", "na", "n/a", "nan", "null", "#n/a")


class DataFile(ABC):
    # The columns or arrays that could be the target.
    targets: Sequence[str]
    is_pictures = False

    @property
    def usual_target(self) -> str:
        return next(filter(_TARGETS.fullmatch, self.targets), self.targets[-1])

    def left_out(self, target: str) -> list[str]:
        """The columns of text, which are no input."""
        return []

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
        folded = pd.Series(values.ravel()).astype(str).str.normalize("NFKC").str.casefold()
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
    """The cells, indexed by their line in the file. A column that is not all numbers is text."""

    def __init__(self, text: str) -> None:
        delimiter = max(";\t|,", key=lambda each: _usual_width(_head(text, each)))
        line, header = _header(head := _head(text, delimiter))
        header += [""] * (max(map(len, head)) - len(header))
        try:
            cells = pd.read_csv(
                io.StringIO("".join(islice(io.StringIO(text, newline=None), line, None))),
                sep=delimiter,
                names=range(len(header)),
                skip_blank_lines=False,
                skipinitialspace=True,
                keep_default_na=False,
                na_values=[""],
                low_memory=False,
            )
        except ValueError as error:
            raise TableError(f"Counting from below the header: {first_line(error)}") from None
        if not isinstance(cells.index, pd.RangeIndex):
            raise TableError(f"Line {line + 1} has more cells than the header.")
        cells = cells.set_axis(cells.index + line + 1).dropna(how="all")
        texts = list(map(int, cells.select_dtypes(exclude="number").columns))
        cells[texts] = cells[texts].map(lambda cell: "" if pd.isna(cell) else str(cell).strip())
        if texts:  # A header may stand again further down.
            cells = cells[cells[texts].ne([header[at] for at in texts]).any(axis=1)]
        # The first column without a name is an index.
        for at in (at for at, name in enumerate(header) if at and not name):
            if (is_filled := cells[at].notna() & (cells[at] != "")).any():
                raise TableError(
                    f"Line {is_filled.idxmax()} has a cell in a column that has no name."
                )
        self.targets = list(filter(None, header))
        if len(set(self.targets)) < len(self.targets):
            raise TableError(
                f"Several columns are named {Counter(self.targets).most_common()[0][0]!r}."
            )
        if cells.empty or len(self.targets) < 2:
            raise TableError(_TOO_LITTLE)
        self._cells = cells.set_axis(header, axis=1)
        self._has_decimal_commas = delimiter != "," and _uses_decimal_commas(text, delimiter)
        self._words = [
            header[at]
            for at in texts
            if header[at] and not cells[at].str.fullmatch(_NUMBER_OR_FLAG).any()
        ]

    def left_out(self, target: str) -> list[str]:
        return [name for name in self._words if name != target]

    def pair(self, target: str) -> tuple[Tensor, Tensor]:
        if not (names := [name for name in self.targets if name not in (target, *self._words)]):
            raise TableError(f"No column but {target!r} holds plain numbers.")
        x = np.stack([self._numbers(name).astype(np.float32) for name in names], 1)
        column = self._cells[target].fillna("").astype(str)
        self._require(target, ~column.str.lower().isin(_GAPS))
        is_text = column.str.fullmatch(_NUMBER).mean() < 0.5
        return torch.from_numpy(x), _as_targets(
            column.to_numpy() if is_text else self._numbers(target)
        )

    def _numbers(self, name: str) -> np.ndarray:
        column = self._cells[name]
        if not pd.api.types.is_numeric_dtype(column):
            column = column.str.lower().replace(_WORDS)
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
            line = is_good.idxmin()
            cell = self._cells[name][~is_good].fillna("").iloc[0]
            fault = f"{str(cell)!r}, which is no plain number," if cell != "" else "no value"
            raise TableError(f"Line {line} has {fault} in the column {name!r}. Mend or remove it.")


def _uses_decimal_commas(text: str, delimiter: str) -> bool:
    def find(mark: str) -> re.Match[str] | None:
        edge = f"{re.escape(delimiter)}\r\n"
        cell = rf'(?<![^{edge}])[ "]*(-?\d*[{mark}]\d+)[ "]*(?![^{edge}])'
        return re.search(cell, text) if mark in text else None

    if (comma := find(",")) and (point := find(".")):
        line = text.count("\n", 0, point.start()) + 1
        raise TableError(
            f"Line {line} has {point[1]}, and the file also has {comma[1]}. Use one decimal mark, "
            "and none between thousands."
        )
    return comma is not None


def _head(text: str, delimiter: str) -> list[list[str]]:
    """The first lines' cells. Each line is read alone, since a title may hold a stray quote."""
    lines = islice(io.StringIO(text[: 2**22], newline=None), 50)
    readers = (csv.reader([line], delimiter=delimiter, skipinitialspace=True) for line in lines)
    return [[cell.strip() for cell in next(reader)] for reader in readers]


def _usual_width(head: list[list[str]]) -> tuple[int, int]:
    """How many lines have the commonest number of filled cells above one, and that number."""
    widths = Counter(sum(map(bool, cells)) for cells in head)
    return max(((lines, width) for width, lines in widths.items() if width > 1), default=(0, 0))


def _header(head: list[list[str]]) -> tuple[int, list[str]]:
    """Its line and its cells. A title above it has fewer, and an index's own header is empty."""
    width = max(_usual_width(head)[1], 2)
    for line, cells in enumerate(head, 1):
        names = list(filter(None, cells))
        if len(names) + (cells[:1] == [""]) >= width and len(names) > 1:
            # pandas counts the columns that have no names.
            numbers = [n for n in names if _NUMBER.fullmatch(n) and not n.isdecimal()]
            counted = [int(n[:20]) for n in names if n.isdecimal()]
            if counted != list(range(len(counted))):
                numbers += map(str, counted)
            if len(numbers) * 2 >= len(names):
                raise TableError(f"Line {line} has numbers where the header should be.")
            return line, list(cells)
    raise TableError(_TOO_LITTLE)
