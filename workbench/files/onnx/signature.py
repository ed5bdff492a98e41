"""The types that a file declares for its inputs and outputs."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import onnx
from onnx import GraphProto, ModelProto, ValueInfoProto, helper
from torch import Tensor

from workbench.catalog.onnx.types import DTYPES, category_of
from workbench.errors import ErrorCode, TableError, first_line
from workbench.files.onnx.metadata import graphs_in
from workbench.files.onnx.tensors import ONNX_TYPES

_INFERENCE_ERRORS = onnx.shape_inference.InferenceError, onnx.checker.ValidationError
# Inference reads the values of tensors no larger than this, such as a Reshape's shape.
_SMALL = 1024


class InvalidGraph(TableError):
    """The graph breaks ONNX's rules for types or shapes, so no runtime would load it."""

    code = ErrorCode.INVALID_GRAPH


def declare(values: Sequence[ValueInfoProto], examples: Iterable[Any]) -> None:
    """Give each value that has no type or no rank those of its example, with all sizes open."""
    for value, example in zip(values, examples, strict=False):
        if is_declared(value):
            continue
        if not isinstance(example, Tensor):
            raise TableError(f"ONNX needs a type for {value.name!r}, which is not a tensor.")
        sizes = [None] * example.ndim
        value.type.CopyFrom(helper.make_tensor_type_proto(ONNX_TYPES[example.dtype], sizes))


def is_declared(value: ValueInfoProto) -> bool:
    if value.type.HasField("tensor_type"):
        return bool(value.type.tensor_type.HasField("shape"))
    return bool(value.type.ByteSize())


def fit_inputs(model: ModelProto, examples: Sequence[Any], *, exact: bool = False) -> bool:
    """Make the inputs' declared types agree with the examples, and return whether any changed.

    Another batch size makes that axis dynamic, and any other size is taken from the example. So is
    the dtype, if it is of another category or with `exact`: a float32 example also suits a float16
    file.
    """
    before = [value.SerializeToString() for value in model.graph.input]
    for value, example in _tensors(model.graph.input, examples):
        declared = value.type.tensor_type
        if exact or category_of(DTYPES.get(declared.elem_type)) != category_of(example.dtype):
            declared.elem_type = ONNX_TYPES[example.dtype]
        if len(declared.shape.dim) != example.ndim:
            del declared.shape.dim[:]
            declared.shape.dim.extend({"dim_value": size} for size in example.shape)
        for at, (axis, size) in enumerate(zip(declared.shape.dim, example.shape, strict=True)):
            if 0 < axis.dim_value != size and at:
                axis.dim_value = size
            elif 0 < axis.dim_value != size:
                axis.dim_param = f"{value.name}_batch"
    return before != [value.SerializeToString() for value in model.graph.input]


def clear_sizes(graph: GraphProto) -> None:
    """Leave the sizes of a graph's inputs and outputs to inference."""
    for value in (*graph.input, *graph.output):
        for axis in value.type.tensor_type.shape.dim:
            axis.Clear()


def fit_outputs(model: ModelProto, examples: Sequence[Any]) -> None:
    """Clear the outputs' sizes that the examples contradict, for inference to fill in."""
    for value, example in _tensors(model.graph.output, examples):
        axes = value.type.tensor_type.shape.dim
        if len(axes) != example.ndim:
            value.ClearField("type")
            continue
        for axis, size in zip(axes, example.shape, strict=True):
            if 0 < axis.dim_value != size:
                axis.Clear()


def _tensors(
    values: Sequence[ValueInfoProto], examples: Sequence[Any]
) -> Iterator[tuple[ValueInfoProto, Tensor]]:
    for value, example in zip(values, examples, strict=False):
        if isinstance(example, Tensor) and value.type.tensor_type.HasField("shape"):
            yield value, example


def infer_outputs(model: ModelProto) -> None:
    """Check the graph, and complete its outputs' types. Those that an edit made wrong are replaced.

    Raises:
        InvalidGraph: It is invalid whatever its outputs declare.
    """
    light, inferred = _without_weights(model), None
    with suppress(InvalidGraph):
        inferred = _inferred(light)
    if is_stale := inferred is None:
        for graph in graphs_in(light.graph):
            for value in graph.output:
                value.ClearField("type")
        inferred = _inferred(light)
    for old, new in zip(graphs_in(model.graph), graphs_in(inferred.graph), strict=True):
        for value, found in zip(old.output, new.output, strict=True):
            if found.type.ByteSize() and (is_stale or not is_declared(value)):
                value.type.CopyFrom(found.type)
            axes = value.type.tensor_type.shape.dim, found.type.tensor_type.shape.dim
            for axis, known in zip(*axes, strict=False):
                if not axis.ByteSize() and not known.dim_param.startswith("unk__"):
                    axis.CopyFrom(known)


def _inferred(model: ModelProto) -> ModelProto:
    try:
        return onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except _INFERENCE_ERRORS as error:
        raise InvalidGraph(
            f"The graph is not valid ONNX, so it was not written: {first_line(error)} "
            "Fix that row, for example with an onnx.Cast before it."
        ) from None


def _without_weights(model: ModelProto) -> ModelProto:
    """The model with its large weights as inputs, since inference takes at most 2 GB."""
    graph = GraphProto(node=model.graph.node, input=model.graph.input, output=model.graph.output)
    for weight in model.graph.initializer:
        if len(weight.raw_data) <= _SMALL:
            graph.initializer.append(weight)
        else:
            declared = helper.make_tensor_type_proto(weight.data_type, weight.dims)
            graph.input.add(name=weight.name, type=declared)
    light = ModelProto(graph=graph, ir_version=model.ir_version, opset_import=model.opset_import)
    light.functions.extend(model.functions)
    return light
