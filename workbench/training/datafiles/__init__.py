"""Data to train on, from a file: a table with a target column, arrays, or the digits."""

from pathlib import Path

from torch import Tensor

from workbench.errors import TableError
from workbench.training.datafiles.arrays import Arrays
from workbench.training.datafiles.base import DataFile, require_size
from workbench.training.datafiles.parquet import read_parquet
from workbench.training.datafiles.text import read_delimited

DIGITS = "digits"
_READERS = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".parquet": read_parquet,
    ".npz": Arrays,
}


def is_data_file(file: Path) -> bool:
    name = file.name.lower()
    return name.endswith(tuple(_READERS)) and not name.endswith((".model.csv", ".model.tsv"))


def read(file: Path | str) -> DataFile:
    """`DIGITS` stands for the UCI handwritten digits (E. Alpaydin and C. Kaynak, CC BY 4.0)."""
    if file == DIGITS:
        digits = Arrays(Path(__file__).with_name("digits.npz"))
        digits.targets, digits.is_pictures = ["y"], True
        return digits
    file = Path(file)
    if file.suffix.lower() not in _READERS:
        raise TableError(f"A data file's name ends in one of {', '.join(_READERS)}.")
    if not file.is_file():
        raise TableError(f"There is no file {file}.")
    require_size(file.stat().st_size)
    return _READERS[file.suffix.lower()](file)


def describe(targets: Tensor) -> str:
    classes = "real targets" if targets.is_floating_point() else f"{int(targets.max()) + 1} classes"
    return f"{len(targets):,} samples, {classes}"
