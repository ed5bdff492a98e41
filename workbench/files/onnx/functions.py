"""Expands an operator that has no kind into its function body, with the onnx package's tools."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import onnx
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TypeProto, defs, helper, inliner

from workbench.files.onnx.metadata import Unsupported, graphs_in, row_name, subgraphs
from workbench.rows.extent import require_extent

# By domain, where ONNX's own is "".
Opsets = Mapping[str, int]
Types = Mapping[str, TypeProto]


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(proto: ModelProto | FunctionProto) -> dict[str, int]:
    return {domain_of(opset.domain): opset.version for opset in proto.opset_import}


@lru_cache(maxsize=1024)
def schema_of(op_type: str, domain: str, opset: int) -> defs.OpSchema | None:
    with suppress(defs.SchemaError):
        return defs.get_schema(op_type, opset, domain)
    return None


def types_in(model: ModelProto) -> Types:
    """The types of all values whose type can be inferred, by name."""
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        model = onnx.shape_inference.infer_shapes(model)
    found: dict[str, TypeProto] = {}
    for graph in graphs_in(model.graph):
        values = (*graph.input, *graph.value_info, *graph.output)
        found |= {value.name: value.type for value in values if value.type.ByteSize()}
        for weight in graph.initializer:
            found[weight.name] = helper.make_tensor_type_proto(weight.data_type, weight.dims)
    return found


def require_bounded(model: ModelProto) -> None:
    """Refuse a model that would pass the limits once its functions were expanded.

    This must come before type inference too, since each function may call the next one twice.
    """
    # The same objects each time, so that a function is measured once.
    bodies = {(f.domain, f.name, f.overload): _named(f) for f in reversed(model.functions)}

    def rows(parent: GraphProto | NodeProto) -> list[tuple[str, Any]]:
        if isinstance(parent, GraphProto):
            return _named(parent)
        below = [(str(graph.name), graph) for graph in subgraphs(parent)]
        return below + bodies.get((parent.domain, parent.op_type, parent.overload), [])

    require_extent(model.graph, rows)


def _named(graph: GraphProto | FunctionProto) -> list[tuple[str, NodeProto]]:
    return [(row_name(node.name or node.op_type), node) for node in graph.node]


def expand(
    node: NodeProto, model: ModelProto, opsets: Opsets, types: Callable[[], Types]
) -> ModelProto:
    """A model whose graph does what the node does, with the same names for inputs and outputs."""
    call, function = NodeProto(), FunctionProto()
    call.CopyFrom(node)
    key = node.domain, node.op_type, node.overload
    if own := next((f for f in model.functions if (f.domain, f.name, f.overload) == key), None):
        function.CopyFrom(own)
    else:
        function.ParseFromString(_standard_body(call, opsets, types))
    # The inliner leaves ONNX's own domain alone.
    call.domain = function.domain = "expanding"
    call.op_type = function.name
    given = {attribute.name for attribute in call.attribute}
    call.attribute.extend(a for a in function.attribute_proto if a.name not in given)
    versions = {**opsets, **opsets_of(function), call.domain: 1}
    names = dict.fromkeys(filter(None, node.input))
    inputs = [helper.make_value_info(name, types().get(name, TypeProto())) for name in names]
    outputs = map(helper.make_empty_tensor_value_info, filter(None, node.output))
    graph = helper.make_graph([call], node.op_type, inputs, list(outputs))
    imports = [helper.make_opsetid(*opset) for opset in versions.items()]
    try:
        body = helper.make_model(graph, functions=[function], opset_imports=imports)
        body = inliner.inline_local_functions(body)
    except (RuntimeError, onnx.checker.ValidationError) as error:
        raise Unsupported(f"its function cannot be expanded ({error})") from None
    body.functions.extend(model.functions)
    return body


def _standard_body(call: NodeProto, opsets: Opsets, types: Callable[[], Types]) -> bytes:
    """The body of a function that ONNX defines. The call gets its default attributes."""
    schema: Any = schema_of(call.op_type, domain := domain_of(call.domain), opsets.get(domain, 1))
    if schema is None:
        raise Unsupported(f"it is an unknown operator{f' of the domain {domain}' * bool(domain)}")
    fixed = schema.function_opset_versions
    if not (versions := fixed or schema.context_dependent_function_opset_versions):
        raise Unsupported("it is valid ONNX, but not supported")
    version = max((v for v in versions if v <= opsets[domain]), default=min(versions))
    given = {attribute.name for attribute in call.attribute}
    defaults = (a.default_value for name, a in schema.attributes.items() if name not in given)
    call.attribute.extend(default for default in defaults if default.type)
    if fixed:
        return bytes(schema.get_function_with_opset_version(version))
    known = [types().get(name, TypeProto()).SerializeToString() for name in call.input]
    make_body = schema.get_context_dependent_function_with_opset_version
    if body := make_body(version, call.SerializeToString(), known):
        return bytes(body)
    raise Unsupported(
        "its function depends on the types of its inputs, which the file does not tell"
    )
