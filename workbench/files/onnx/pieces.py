"""Runs torch's exporter on a whole model, or on the rows of a graph that are not operators.

A row that is exported on its own is a "piece". A placeholder node stands for it until
`insert_pieces` puts its nodes into the graph.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import onnx
import torch
from onnx import GraphProto, ModelProto, NodeProto, helper, version_converter
from onnx.shape_inference import InferenceError
from torch import nn

from workbench.errors import TableError, first_line
from workbench.files.export.program import exporting, free_axes
from workbench.files.onnx import require
from workbench.files.onnx.buffers import buffer_names, mark_as_buffer
from workbench.files.onnx.functions import opsets_of
from workbench.files.onnx.metadata import CHANGED, graphs_in, subgraphs

# The domain of a placeholder node. The node's name is the key of its piece.
_PLACEHOLDER = "workbench.piece"
# The oldest opset that torch's exporter writes by itself.
OLDEST_OPSET = 18
_CONVERSION_ERRORS = version_converter.ConvertError, onnx.defs.SchemaError, InferenceError


def export(
    module: nn.Module,
    args: Any,
    kwargs: Any,
    *,
    outputs: list[str] | None = None,
    opset: int | None = None,
    is_row: bool = False,
) -> ModelProto:
    """Export a module in eval mode.

    Where its code allows, the batch axis is dynamic, and with `is_row` every axis is.
    """
    require("onnxscript")

    export = partial(torch.onnx.export, module, args, kwargs=kwargs, dynamo=True, verbose=False)
    export = partial(export, opset_version=opset, output_names=outputs)
    with exporting(module):
        try:
            with suppress(torch.onnx.OnnxExporterError, ValueError, TypeError):
                return _proto(
                    export(dynamic_shapes=free_axes(module, args, kwargs, all_axes=is_row))
                )
            return _proto(export())
        except torch.onnx.OnnxExporterError as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            raise TableError(f"torch's exporter fails: {first_line(cause)}") from error


def _proto(program: Any) -> ModelProto:
    """The exported model without the exporter's metadata, which has paths of the user's files."""
    model: ModelProto = program.model_proto
    for graph in graphs_in(model.graph):
        buffers = buffer_names(graph, {value for node in graph.node for value in node.input})
        for weight in (weight for weight in graph.initializer if weight.name in buffers):
            mark_as_buffer(weight)
        for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
            del part.metadata_props[:]
    return model


def placeholder(key: str, inputs: Sequence[str], outputs: Sequence[str]) -> NodeProto:
    return helper.make_node("Piece", inputs, outputs, name=key, domain=_PLACEHOLDER)


def insert_pieces(model: ModelProto, pieces: Mapping[str, ModelProto]) -> ModelProto:
    """Replace each placeholder node by its piece.

    The pieces are converted to the model's opset. If one cannot be, the model is converted to
    theirs.
    """
    opset = opsets_of(model)[""]
    try:
        pieces = {key: _converted(piece, opset) for key, piece in pieces.items()}
    except TableError:
        opset = max(opsets_of(piece)[""] for piece in pieces.values())
        model.opset_import.append(helper.make_opsetid(_PLACEHOLDER, 1))
        model = _converted(onnx.inliner.inline_local_functions(model), opset)
        oldest = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
        model.ir_version = max(model.ir_version, oldest)
        pieces = {key: _converted(piece, opset) for key, piece in pieces.items()}
    versions = {d: v for each in (*pieces.values(), model) for d, v in opsets_of(each).items()}
    versions.pop(_PLACEHOLDER, None)
    del model.opset_import[:], model.graph.value_info[:]
    model.opset_import.extend(helper.make_opsetid(*version) for version in versions.items())
    _fill(model.graph, model.graph, pieces)
    return model


def _converted(model: ModelProto, opset: int) -> ModelProto:
    if opsets_of(model).get("", opset) == opset:
        return model
    try:
        for node in (node for graph in graphs_in(model.graph) for node in graph.node):
            if opset < CHANGED.get(node.op_type, 0) <= opsets_of(model)[""]:
                raise RuntimeError(f"{node.op_type} means something else there.")
        converted: ModelProto = version_converter.convert_version(model, opset)
        for node in (node for graph in graphs_in(converted.graph) for node in graph.node):
            if not node.domain:
                schema = onnx.defs.get_schema(node.op_type, opset)
                if not {attribute.name for attribute in node.attribute} <= schema.attributes.keys():
                    raise RuntimeError(f"{node.op_type} has other attributes there.")
    except (RuntimeError, *_CONVERSION_ERRORS) as error:
        cause = f"Its rows need opset {opset}, and onnx cannot convert all of them to that"
        raise TableError(f"{cause}: {first_line(error)}") from None
    return converted


def _fill(graph: GraphProto, top: GraphProto, pieces: Mapping[str, ModelProto]) -> None:
    nodes: list[NodeProto] = []
    for node in graph.node:
        for below in subgraphs(node):
            _fill(below, top, pieces)
        if node.domain != _PLACEHOLDER:
            nodes.append(node)
            continue
        piece = onnx.compose.add_prefix(pieces[node.name], f"{node.name}/").graph
        sides = ((piece.input, node.input), (piece.output, node.output))
        ends = (pair for side in sides for pair in zip(*side, strict=False))
        rename(piece.node, {value.name: name for value, name in ends if name})
        nodes += piece.node
        top.initializer.extend(piece.initializer)
    copies = GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(copies.node)


def rename(nodes: Sequence[NodeProto], names: Mapping[str, str]) -> None:
    """Rename values in these nodes and in their subgraphs."""
    for node in nodes:
        for values in (node.input, node.output):
            values[:] = [names.get(value, value) for value in values]
        for graph in subgraphs(node):
            rename(graph.node, names)
            for value in (*graph.input, *graph.output):
                value.name = names.get(value.name, value.name)
