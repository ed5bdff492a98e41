"""Saving and loading, by a file's suffix."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

from workbench.errors import TableError, blame_file
from workbench.files import definition, onnx, state
from workbench.files.atomic import replacing
from workbench.files.into import apply
from workbench.files.python.source import source
from workbench.model.build import Builder, prepare
from workbench.model.decode import Decoder
from workbench.model.devices import Placement
from workbench.model.distributed import require_whole
from workbench.model.lock import model_lock
from workbench.model.read import as_definition, read
from workbench.model.resolve import Resolver
from workbench.model.spec import Spec, from_spec
from workbench.model.temporary import build_sharing_tensors
from workbench.model.trust import Trust
from workbench.rows.frame import to_frame
from workbench.rows.row import Origin, Row

PathLike = str | os.PathLike[str]
WITH_WEIGHTS = (state.SUFFIX, onnx.SUFFIX)


@model_lock()
def save(model_or_table: nn.Module | Spec, path: PathLike, *, example: Any = None) -> None:
    """Write a definition (.csv, .tsv, .xlsx), the whole state (.safetensors), or ONNX (.onnx).

    The file is replaced all at once. What cannot be stored, such as a lambda, is refused.
    ONNX takes an `example` of the input, unless the model came from an ONNX file.
    """
    file, suffix = _by_suffix(path)
    if suffix in WITH_WEIGHTS and not isinstance(model_or_table, nn.Module):
        model_or_table = build_sharing_tensors(model_or_table)
    if isinstance(model_or_table, nn.Module):
        require_whole(model_or_table.modules())
        if suffix == onnx.SUFFIX:
            onnx.write(model_or_table, file, example)
            return
        root = read(model_or_table)
    else:
        rows = from_spec(model_or_table)
        root = Resolver(Decoder(rows, Trust())).resolve(rows)
    with replacing(file) as draft:
        if suffix == state.SUFFIX:
            state.write(root, draft)
        else:
            definition.write(root, draft, suffix)


def load(
    path: PathLike, *, trust: Collection[str] = (), into: nn.Module | None = None
) -> pd.DataFrame:
    """Read a file as a table, which builds without naming the trust again.

    No code runs unless `trust` lists packages, which means trusting the file's author completely.
    The table has its own copy of the weights, so the file may change or go afterwards.
    With `into`, the file is applied to that model in place, and its table is returned.
    """
    if into is None:
        return load_table(path, trust)
    with _reading(path) as (file, suffix):
        if suffix == onnx.SUFFIX:
            raise TableError("An ONNX file is a graph of its own, and goes into no other model.")
        if suffix == state.SUFFIX:
            with state.reading(file) as reader:
                apply(reader.root, into, Trust.of(trust), reader)
        else:
            apply(definition.read(file, suffix), into, Trust.of(trust))
    return to_frame(read(into))


def load_table(
    path: PathLike, trust: Collection[str], weights: state.Weights = "read"
) -> pd.DataFrame:
    """`load`, with a choice of how a .safetensors file's weights are loaded."""
    found = load_model_or_table(path, trust, weights=weights)
    return to_frame(read(found)) if isinstance(found, nn.Module) else found


def load_model_or_table(
    path: PathLike,
    trust: Collection[str],
    *,
    device: torch.device | None = None,
    weights: state.Weights = "read",
) -> nn.Module | pd.DataFrame:
    """A file with weights as a model around the one copy of them, and a definition as a table."""
    trusted = Trust.of(trust)
    with _reading(path) as (file, suffix):
        if suffix == onnx.SUFFIX:
            model = onnx.read(file)
            if device is None:
                return model
            rows, decoder = prepare(read(model), trusted)
        elif suffix == state.SUFFIX:
            rows, stored = state.read(file, weights)
            rows, decoder = prepare(rows, trusted, stored)
        else:
            return _definition_table(definition.read(file, suffix), trusted)
        return Builder(decoder, Placement(device), strict=True, copy=False).build(rows)


def _definition_table(root: Row, trust: Trust) -> pd.DataFrame:
    rows, decoder = prepare(root, trust)
    # Building without values finds what is wrong now, while the file can still be named.
    with torch.random.fork_rng(devices=[]):
        Builder(decoder, Placement(torch.device("meta")), strict=True).build(_trial(rows))
    return to_frame(as_definition(_from_file(rows, trust)), state=False)


@contextmanager
def _reading(path: PathLike) -> Iterator[tuple[Path, str]]:
    file, suffix = _by_suffix(path)
    file.open("rb").close()  # A missing or unreadable file gets Python's own error.
    with blame_file(file):
        yield file, suffix


def to_python(model_or_table: nn.Module | Spec, *, trust: Collection[str] = ()) -> str:
    """PyTorch source that defines `build()`, and does not import workbench.

    What `build()` returns has fresh weights, and loads the model's `state_dict`. `trust` lists the
    packages that may be imported for classes named in text.

    >>> print(to_python([(0, "sequential"), (1, "linear", "", "4, 3"), (1, "relu")]), end="")
    from torch import nn
    <BLANKLINE>
    <BLANKLINE>
    def build():
        return nn.Sequential(nn.Linear(4, 3), nn.ReLU())
    """
    with torch.random.fork_rng(devices=[]):
        if isinstance(model_or_table, nn.Module):
            return source(model_or_table)
        return source(build_sharing_tensors(model_or_table, Trust.of(trust)))


def _by_suffix(path: PathLike) -> tuple[Path, str]:
    file = Path(path).expanduser()
    if file.suffix.lower() not in (known := (*definition.SUFFIXES, *WITH_WEIGHTS)):
        with blame_file(file):
            raise TableError(f"A model file's name ends in one of {', '.join(known)}.")
    return file, file.suffix.lower()


def _trial(row: Row) -> Row:
    """A definition that lacks a foreign row's tensors can still be read, and applied with into=."""
    options: dict[str, Any] = {
        k: [] if k == "@tensors" else v for k, v in row.options.items() if k != "@tied"
    }
    return replace(row, options=options, children=tuple(map(_trial, row.children)))


def _from_file(row: Row, trust: Trust, parent: Origin | None = None) -> Row:
    """Gives each row an origin, which carries the trust and shows later edits for what they are."""
    if row.args:  # Only a foreign class's own signature could name them.
        row = replace(row, options={"@args": row.args, **row.options}, args=())
    names = tuple(child.name for child in row.children)
    origin = row.origin or Origin(
        row.module, None, row.options, names, {}, trust=trust.packages, parent=parent
    )
    return replace(
        row, origin=origin, children=tuple(_from_file(c, trust, origin) for c in row.children)
    )
