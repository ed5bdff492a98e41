"""Converts tensors between ONNX and torch, and reads and writes external data files."""

import math
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import TensorProto, external_data_helper, numpy_helper
from torch import Tensor

from workbench.catalog.onnx.types import DTYPES
from workbench.errors import TableError, first_line
from workbench.files.atomic import replacing
from workbench.files.onnx.metadata import Unsupported

ONNX_TYPES = {dtype: number for number, dtype in DTYPES.items()}
# A protobuf message ends at 2 GB.
_MAX_INLINE_BYTES = 1_900_000_000


def from_proto(proto: TensorProto, file: Path) -> Tensor:
    if proto.data_type not in DTYPES:
        known = proto.data_type in TensorProto.DataType.values()
        name = TensorProto.DataType.Name(proto.data_type) if known else proto.data_type
        raise Unsupported(f"its type {name} is not supported")
    try:
        array = numpy_helper.to_array(inline(proto, file))
    except TableError:
        raise
    except (ValueError, TypeError, OSError, onnx.checker.ValidationError) as error:
        raise TableError(f"Its tensor {proto.name!r} cannot be read: {first_line(error)}") from None
    if not array.size:
        return torch.empty(array.shape, dtype=DTYPES[proto.data_type], device="cpu")
    # As bytes, since torch does not know numpy's bfloat16 and float8.
    raw = torch.tensor(array.reshape(-1).view(np.uint8), device="cpu")
    return raw.view(DTYPES[proto.data_type]).view(array.shape)


def inline(proto: TensorProto, file: Path) -> TensorProto:
    """The tensor with its values, which may lie in a file in the model's folder or below that."""
    if not external_data_helper.uses_external_data(proto):
        return proto
    place = {entry.key: entry.value for entry in proto.external_data}
    data = (file.parent / place.get("location", "")).resolve()
    # In a cache of links, such as Hugging Face's, the model really lies in another folder.
    if not any(map(data.is_relative_to, (file.parent.resolve(), file.resolve().parent))):
        cause = f"names {place['location']!r}, which is outside the model's folder"
        raise TableError(f"Its tensor {proto.name!r} {cause}. Move the data beside the model.")
    if not data.is_file():
        cause = f"is in {place.get('location')!r}, which is not beside the model"
        raise TableError(f"Its tensor {proto.name!r} {cause}. Copy that file too.")
    start, size = int(place.get("offset", 0)), data.stat().st_size
    with data.open("rb") as source:
        source.seek(start)
        raw = source.read(min(int(place.get("length", size)), size))
    return TensorProto(name=proto.name, dims=proto.dims, data_type=proto.data_type, raw_data=raw)


def to_proto(tensor: Tensor, name: str) -> TensorProto:
    if tensor.is_meta:
        raise TableError(f"{name} has no values, so it cannot be stored.")
    raw = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    return TensorProto(
        name=name, dims=tensor.shape, data_type=ONNX_TYPES[tensor.dtype], raw_data=raw
    )


def may_train(tensor: Tensor) -> bool:
    """Whether a tensor can train. A scalar is a constant, and one with infinities is a mask."""
    is_wide = tensor.is_floating_point() and tensor.element_size() > 1
    has_values = tensor.ndim > 0 and tensor.numel() > 0 and not tensor.is_meta
    return is_wide and has_values and not tensor.amin() < -1e30


def is_uniform(tensor: Tensor) -> bool:
    """Whether it is one number repeated, as a bias or a norm is before training.

    Exporters store equal tensors once. The layers that share such a one were never tied, so each
    row gets its own, and they are stored once again if they are still equal.
    """
    if tensor.squeeze().ndim != 1 or not tensor.numel() or tensor.dtype is torch.int64:
        return False
    raw = tensor.detach().reshape(-1, 1).contiguous().view(torch.uint8)
    return not tensor.is_meta and bool((raw == raw[0]).all())


def as_option(tensor: Tensor) -> float | tuple[float, ...]:
    """A float32 in its shortest digits: 0.1, and not 0.10000000149."""
    if tensor.ndim:
        return tuple(map(as_option, tensor))  # type: ignore[arg-type]
    return shortest(tensor.item()) if tensor.dtype is torch.float32 else tensor.item()


def shortest(value: float) -> float:
    """The shortest decimal that gives the same float32."""
    return float(str(np.float32(value))) if math.isfinite(value) else value


def store(model: onnx.ModelProto, path: Path) -> None:
    """Write a model. Weights that one file cannot hold go to a file beside it, ending in .data."""
    weights = model.graph.initializer
    with replacing(path) as draft:
        if sum(len(weight.raw_data) for weight in weights) <= _MAX_INLINE_BYTES:
            draft.write_bytes(model.SerializeToString())
            return
        name = f"{path.name}.data"
        with replacing(path.with_name(name)) as data, data.open("wb") as sink:
            for weight in (weight for weight in weights if len(weight.raw_data) > 1024):
                start, size = sink.tell(), sink.write(weight.raw_data)
                external_data_helper.set_external_data(weight, name, start, size)
                weight.ClearField("raw_data")
            draft.write_bytes(model.SerializeToString())
