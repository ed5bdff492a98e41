"""The types that a file declares for its inputs and outputs."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import onnx
from onnx import GraphProto, ModelProto, ValueInfoProto, helper
from torch import Tensor

from workbench.files.onnx.facts import graphs_in
from workbench.files.onnx.tensors import NUMBERS
from workbench.rows.errors import TableError

_FAULTS = onnx.shape_inference.InferenceError, onnx.checker.ValidationError
# Inference reads the values of tensors no larger than this, such as a Reshape's shape.
_SMALL = 1024


def declare(values: Sequence[ValueInfoProto], examples: Iterable[Any]) -> None:
    """Those without a type, or one that their example belies, get its own with all sizes open."""
    for value, example in zip(values, examples, strict=False):
        if value.type.ByteSize() and not _belies(example, value):
            continue
        if not isinstance(example, Tensor):
            raise TableError(f"ONNX needs a type for {value.name!r}, which is no tensor.")
        value.type.CopyFrom(
            helper.make_tensor_type_proto(NUMBERS[example.dtype], [None] * example.ndim)
        )


def _belies(example: Any, value: ValueInfoProto) -> bool:
    if not (isinstance(example, Tensor) and value.type.tensor_type.HasField("shape")):
        return False
    sizes = [axis.dim_value for axis in value.type.tensor_type.shape.dim]
    pairs = zip(sizes, example.shape, strict=False)
    return len(sizes) != example.ndim or any(0 < size != own for size, own in pairs)


def infer_outputs(model: ModelProto) -> bool:
    """Keeps what was declared unless an edit has made it wrong. Returns whether all have a type."""
    light = _without_weights(model)
    for is_afresh in (False, True):
        for graph in graphs_in(light.graph) if is_afresh else ():
            for value in graph.output:
                value.ClearField("type")
        with suppress(*_FAULTS):
            inferred = onnx.shape_inference.infer_shapes(light, strict_mode=True)
            for old, new in zip(graphs_in(model.graph), graphs_in(inferred.graph), strict=True):
                for value, found in zip(old.output, new.output, strict=True):
                    if is_afresh or not value.type.ByteSize():
                        value.CopyFrom(found)
            break
    return all(value.type.ByteSize() for value in model.graph.output)


def _without_weights(model: ModelProto) -> ModelProto:
    """Inference copies a model, and takes none of over 2 GB."""
    graph = GraphProto(node=model.graph.node, input=model.graph.input, output=model.graph.output)
    for weight in model.graph.initializer:
        if len(weight.raw_data) <= _SMALL:
            graph.initializer.append(weight)
        else:
            graph.input.append(
                helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
            )
    return ModelProto(
        graph=graph,
        ir_version=model.ir_version,
        opset_import=model.opset_import,
        functions=model.functions,
    )
