"""ONNX files. Only the modules below this one import the onnx package, which is an extra."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench.errors import TableError

SUFFIX = ".onnx"


def require(package: str = "onnx") -> None:
    if find_spec(package) is None:
        cure = f'Install it with: pip install {package}, or pip install "torch-workbench[onnx]"'
        raise TableError(f"This takes the {package} package. {cure}")


def read(path: Path) -> nn.Module:
    require()
    from workbench.files.onnx.reading import read_model

    return read_model(path)


def write(model: nn.Module, path: Path, example: Any) -> None:
    require()
    from workbench.files.onnx.writing import write_model

    write_model(model, path, example)


def declared_inputs(
    model: nn.Module, *, guess: bool = True
) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """Shapes and dtypes that suit what an imported graph's file said of its inputs, if all did.

    Without `guess`, only the batch's size may be open.
    """
    from workbench.files.onnx.facts import declared

    return declared(model, guess=guess)
