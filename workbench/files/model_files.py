"""`save`, `load` and `to_python`. A file's suffix decides its format."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

from workbench.editing.standalone import build_sharing_tensors
from workbench.errors import TableError, blame_file, warn
from workbench.execution.text import Tokenizer
from workbench.files import definition, folders, onnx, saving, state
from workbench.files import weights as weight_files
from workbench.files.export import program
from workbench.files.into import apply
from workbench.files.load_weights import load_weights
from workbench.files.python.source import source
from workbench.memory import without_garbage_collection
from workbench.model import interrupts, progress
from workbench.model.build import Builder, prepare
from workbench.model.devices import Placement
from workbench.model.lock import model_lock
from workbench.model.read import as_definition, read
from workbench.model.spec import Spec
from workbench.model.trust import Trust, class_name
from workbench.out_of_memory import recovering_memory
from workbench.rows.frame import to_frame
from workbench.rows.row import Origin, Row
from workbench.seeds import keep_random_state

PathLike = saving.PathLike
# The formats with weights that are both written and read.
WITH_WEIGHTS = (state.SUFFIX, onnx.SUFFIX)


@progress.call("wb.save")
@recovering_memory()
def save(
    model_or_table: nn.Module | Spec,
    path: PathLike,
    *,
    example: Any = None,
    tokenizer: Tokenizer | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> None:
    """Write a model to a file or a folder, which is replaced all at once or not at all.

    What cannot be stored, such as a lambda, is refused. So is a result that fails its check.

    Args:
        model_or_table: A module, or anything that `build` takes.
        path: Its suffix chooses the format: a definition without weights (.csv, .tsv, .xlsx), the
            whole state (.safetensors), ONNX (.onnx) or a program of `torch.export` (.pt2). With a
            final slash or no suffix, it is a folder that loads without Workbench.
        example: One batch of input. The result is loaded again, and must give the model's outputs
            for it. A .pt2 file needs it, and so does ONNX unless the model came from an ONNX file.
        tokenizer: A tokenizer or processor to put in a folder, by default that of the folder which
            the model came from. With a tokenizer, the example may be text.
        input_names: For ONNX, a name for each tensor of the example, in its order.
        output_names: For ONNX, a name for each tensor that the model returns.

    Examples:
        >>> wb.save(nn.Linear(4, 3), "linear.safetensors")
        >>> wb.save(nn.Linear(4, 3), "linear/", example=torch.ones(2, 4))
    """
    names = onnx.Names(input_names, output_names)
    if (verdict := saving.write(model_or_table, path, example, tokenizer, names)).is_doubtful:
        warn(f"{os.fspath(path)}: {verdict}")


@progress.call("wb.load")
@recovering_memory()
def load(
    path: PathLike,
    *,
    trust: Collection[str] = (),
    into: nn.Module | None = None,
    part: str | None = None,
) -> pd.DataFrame:
    """Read a model file as a table, or apply it to a model that you have constructed.

    Args:
        path: A file that `save` wrote, a definition that you typed, any ONNX file, a Hugging
            Face folder, or a file of weights (.pt, .pth, .bin, .ckpt or a bare .safetensors).
        trust: The packages whose code the file may name. Without this no code runs, and with it
            you trust the file's author completely.
        into: A model to apply the file to, in place. Its optimisers follow any change of its rows.
            A file of weights must fit it, or nothing changes and the error lists the keys at fault.
        part: The key or prefix of the weights to take, such as "ema" or "encoder".

    Returns:
        The table, which builds without naming the trust again. It has its own copy of the weights,
            so the file may change afterwards. With `into`, it is that model's table.

    Examples:
        >>> wb.save(nn.Linear(4, 3), "linear.safetensors")
        >>> wb.build(wb.load("linear.safetensors"))
        Linear(in_features=4, out_features=3, bias=True)
    """
    if into is None:
        return load_table(path, trust, part=part)
    if not isinstance(into, nn.Module):
        hint = "A Workbench has the method load_weights."
        raise TableError(f"into= is a torch.nn.Module, not a {type(into).__name__}.", hint=hint)
    with model_lock():
        if inside := in_model_folder(path):
            load_weights(into, inside, Trust.of(trust), part)
        else:
            with _reading(path) as (file, suffix):
                _apply_file(file, suffix, into, Trust.of(trust), part)
        return to_frame(read(into))


def _apply_file(file: Path, suffix: str, model: nn.Module, trust: Trust, part: str | None) -> None:
    if suffix == onnx.SUFFIX:
        raise TableError("An ONNX file is a graph of its own, and goes into no other model.")
    if suffix in definition.SUFFIXES:
        if part is not None:
            raise TableError("It is a definition, which holds no weights to choose a part of.")
        apply(definition.read(file, suffix), model, trust)
    elif part is not None or weight_files.holds_only_weights(file) or _is_tree_of_weights(file):
        load_weights(model, file, trust, part)
    else:
        with state.reading(file) as reader:
            apply(reader.root, model, trust, reader)


def _is_tree_of_weights(file: Path) -> bool:
    """Whether it is a file of weights that was opened and saved again, and so has no classes."""
    with state.reading(file) as reader:
        return reader.root.module == class_name(nn.Module)


@without_garbage_collection()
def load_table(
    path: PathLike, trust: Collection[str], weights: state.Weights = "read", part: str | None = None
) -> pd.DataFrame:
    """`load`, with a choice of how a .safetensors file's weights are loaded."""
    found = load_model_or_table(path, trust, weights=weights, part=part)
    return to_frame(read(found)) if isinstance(found, nn.Module) else found


@without_garbage_collection()
def load_model_or_table(
    path: PathLike,
    trust: Collection[str],
    *,
    device: torch.device | None = None,
    weights: state.Weights = "read",
    part: str | None = None,
) -> nn.Module | pd.DataFrame:
    """Read a file with weights as a model, with no second copy, and a definition as a table."""
    trusted = Trust.of(trust)
    if part is not None:
        file = in_model_folder(path) or _by_suffix(path)[0]
        with blame_file(file):
            if not weight_files.holds_only_weights(file):
                raise TableError("Only a file of weights has parts that open by themselves.")
            return weight_files.read(file, trusted, weights, part)
    if inside := in_model_folder(path):
        return load_folder(
            inside, trusted, device=device, weights=weights, with_tokenizer=False
        ).model
    with _reading(path) as (file, suffix):
        if suffix == onnx.SUFFIX:
            model = onnx.read(file)
            if device is None:
                return model
            rows, decoder = prepare(read(model), trusted)
        elif weight_files.holds_only_weights(file):
            model = weight_files.read(file, trusted, weights)
            # Weights without a forward gain nothing from a device.
            return model if device is None or type(model) is nn.Module else model.to(device)
        elif suffix == state.SUFFIX:
            rows, stored = state.read(file, weights)
            rows, decoder = prepare(rows, trusted, stored)
        else:
            return _definition_table(definition.read(file, suffix), trusted)
        return Builder(decoder, Placement(device), strict=True, copy=False).build(rows)


def in_model_folder(path: PathLike) -> Path | None:
    """The path, if it is a folder or one of the files that make a folder a model."""
    is_path = isinstance(path, str | os.PathLike) and os.fspath(path)
    return file if is_path and folders.model_folder(file := Path(path).expanduser()) else None


def load_folder(path: Path, trust: Trust, **options: Any) -> folders.Opened:
    """`open_folder`, with its notes as warnings."""
    opened = folders.open_folder(path, trust, **options)
    for note in opened.notes:
        warn(f"{path}: {note}")
    return opened


def _definition_table(root: Row, trust: Trust) -> pd.DataFrame:
    rows, decoder = prepare(root, trust)
    # Building without values finds what is wrong now, while the file can still be named.
    with keep_random_state():
        Builder(decoder, Placement(torch.device("meta")), strict=True).build(_without_tensors(rows))
    return to_frame(as_definition(_with_origins(rows, trust)), state=False)


@contextmanager
def _reading(path: PathLike) -> Iterator[tuple[Path, str]]:
    file, suffix = _by_suffix(path)
    file.open("rb").close()  # A missing or unreadable file gets Python's own error.
    with blame_file(file):
        yield file, suffix


@progress.call("wb.to_python")
@model_lock()
def to_python(model_or_table: nn.Module | Spec, *, trust: Collection[str] = ()) -> str:
    """Write a model as PyTorch source, which does not import workbench.

    Args:
        model_or_table: A module, or anything that `build` takes.
        trust: The packages that may be imported for classes that are named in text.

    Returns:
        Source that defines `build()`. What that returns has fresh weights, and can load the model's
            `state_dict`.

    Examples:
        >>> print(wb.to_python(nn.Sequential(nn.Linear(4, 3), nn.ReLU())), end="")
        from torch import nn
        <BLANKLINE>
        <BLANKLINE>
        def build():
            return nn.Sequential(nn.Linear(4, 3), nn.ReLU())
    """
    with keep_random_state(), interrupts.deferred(), interrupts.allowed():
        if isinstance(model_or_table, nn.Module):
            return source(model_or_table)
        return source(build_sharing_tensors(model_or_table, Trust.of(trust)))


def _by_suffix(path: PathLike) -> tuple[Path, str]:
    if not isinstance(path, str | os.PathLike):
        raise TableError(f"A model file's path is a string or a Path, not {type(path).__name__}.")
    file = Path(path).expanduser()
    known = (*definition.SUFFIXES, state.SUFFIX, onnx.SUFFIX, *weight_files.SUFFIXES)
    if file.suffix.lower() not in known and not weight_files.holds_only_weights(file):
        with blame_file(file):
            if file.suffix.lower() == program.SUFFIX:
                raise TableError("It is a traced program. Load it with torch.export.load.")
            cause = f"A model file's name ends in one of {', '.join(known)}."
            raise TableError(cause if file.exists() else f"There is no such folder. {cause}")
    return file, file.suffix.lower()


def _without_tensors(row: Row) -> Row:
    """A definition that lacks a foreign row's tensors can still be read, and applied with into=."""
    options: dict[str, Any] = {
        k: [] if k == "@tensors" else v for k, v in row.options.items() if k != "@tied"
    }
    return replace(row, options=options, children=tuple(map(_without_tensors, row.children)))


def _with_origins(row: Row, trust: Trust, parent: Origin | None = None) -> Row:
    """Give each row an origin, which carries the trust and tells later edits from the file."""
    if row.args:  # Only a foreign class's own signature could name them.
        row = replace(row, options={"@args": row.args, **row.options}, args=())
    names = tuple(child.name for child in row.children)
    origin = row.origin or Origin(
        row.module, None, row.options, names, {}, trust=trust.packages, parent=parent
    )
    children = tuple(_with_origins(child, trust, origin) for child in row.children)
    return replace(row, origin=origin, children=children)
