"""An ONNX file as a graph with one row for each node, and weights in the rows that use them."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, TensorProto
from torch import Tensor, nn

from workbench.catalog.kind import Kind
from workbench.catalog.onnx.fused import OURS
from workbench.catalog.onnx.operator import METADATA, Operator
from workbench.catalog.registry import KINDS
from workbench.errors import TableError, blame, first_line
from workbench.files.onnx import functions, metadata, nodes
from workbench.files.onnx.buffers import buffer_names
from workbench.files.onnx.metadata import Unsupported, metadata_of, packed
from workbench.files.onnx.tensors import as_option, from_proto, inline, is_uniform, may_train
from workbench.library_errors import Symptom, has_symptom
from workbench.model.build import Builder, prepare
from workbench.model.devices import Placement
from workbench.model.encoding import store_encoding
from workbench.model.read import read
from workbench.model.trust import Trust
from workbench.rows import limits
from workbench.rows.edits import unused
from workbench.rows.extent import require_depth, require_rows
from workbench.rows.row import Row, join, walk
from workbench.rows.wires import GRAPH

# A Constant node is a weight if one of these reads it as any input but the first.
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU", "RNN", "PRelu")


def read_model(path: Path) -> nn.Module:
    """Read and build an ONNX file. A damaged one raises TableError."""
    if (size := path.stat().st_size) > limits.MAX_ONNX_BYTES:
        fix = "Save its weights as external data."
        raise limits.exceeded(f"The file has {size:,} bytes", limits.MAX_ONNX_BYTES, fix)
    try:
        proto = ModelProto.FromString(path.read_bytes())
    except DecodeError as error:
        if has_symptom(error, Symptom.NESTED_TOO_DEEP):
            what = f"Its subgraphs are nested more than {limits.MAX_SUBGRAPHS} deep"
            raise limits.exceeded(what, limits.MAX_SUBGRAPHS, "protobuf reads no more.") from None
        raise TableError(f"It is not an ONNX file, or is cut off: {first_line(error)}") from None
    return build_model(proto, path)


def build_model(proto: ModelProto, path: Path) -> nn.Module:
    """Build a model that is, or will be, in the file at `path`."""
    if not (proto.graph.output and proto.opset_import):
        raise TableError("It is not an ONNX file, or is cut off: it has no outputs or no opset.")
    encoding = metadata.take_encoding(proto)
    try:
        root = _Reader(proto, path).root()
    except TableError:
        raise
    except (TypeError, ValueError, RuntimeError) as error:  # Such as a name that is no text.
        raise TableError(f"It is damaged: {first_line(error)}") from error
    rows, decoder = prepare(root, Trust())
    model = Builder(decoder, Placement(), strict=True, copy=False).build(rows)
    store_encoding(model, encoding)
    metadata_of(model)["floats"] = metadata.floats_of(model)
    if any("node" in metadata_of(module) for module in model.modules()):
        for _, _, row in walk(read(model)):
            if row.module == GRAPH and "node" in metadata_of(row.live):
                metadata_of(row.live)["digest"] = metadata.digest(row)
    return model


@dataclass(frozen=True)
class _Scope:
    """What the nodes of a graph can see: the opsets, the values' types and the initializers."""

    opsets: functions.Opsets
    types: Callable[[], functions.Types]
    weights: Mapping[str, TensorProto]


class _Reader:
    """Turns the graphs of one ONNX model into rows."""

    def __init__(self, model: ModelProto, file: Path) -> None:
        self._model, self._file = model, file
        # By the id of the proto, which is kept so that its id stays its own.
        self._tensors: dict[int, tuple[TensorProto, Tensor]] = {}
        self._trainable: set[int] = set()
        # The names of the weights that train in no place.
        self._buffers: set[str] = set()
        self._first_holders: dict[int, str] = {}
        self._rows = count(1)

    def root(self) -> Row:
        functions.require_bounded(model := self._model)
        scope = _Scope(functions.opsets_of(model), cache(partial(functions.types_in, model)), {})
        fields = {f.name: value for f, value in model.ListFields() if f.name != "graph"}
        header = ModelProto(**fields, graph=_interface(model.graph))
        root = self._graph(model.graph, "", scope, {"model": packed(header)})
        return self._with_parameters(root, "")

    def _graph(self, graph: GraphProto, path: str, scope: _Scope, info: dict[str, Any]) -> Row:
        if graph.sparse_initializer:
            raise TableError("Sparse initialisers are valid ONNX, but not supported.", row=path)
        # Old files list their weights among the inputs too.
        own = {weight.name: weight for weight in graph.initializer}
        inputs = tuple(value.name for value in graph.input if value.name not in own)
        hidden = {*inputs, *(value for node in graph.node for value in node.output)}
        outer = {name: weight for name, weight in scope.weights.items() if name not in hidden}
        scope = replace(scope, weights=outer | own)
        outputs = [value.name for value in graph.output]
        listed = list(graph.node)
        for at, value in enumerate(outputs):
            if value in scope.weights:  # Only a row can hold it.
                outputs[at] = f"{value}_{at}"
                listed.append(onnx.helper.make_node("Identity", [value], [outputs[at]]))
        weight_inputs = {v for node in listed if node.op_type in _LAYERS for v in node.input[1:]}
        self._buffers |= buffer_names(graph, weight_inputs)
        scales = {v for n in listed if n.op_type == "DynamicQuantizeLinear" for v in n.output[1:]}
        rows: dict[str, Row] = {}
        name_counts: Counter[str] = Counter()
        for at, node in enumerate(listed):
            wanted = metadata.row_name(node.name) or f"{metadata.row_name(node.op_type)}_{at}"
            name_counts[wanted] += 1
            free = unused(wanted, rows, start=name_counts[wanted])
            with blame(join(path, free)):
                rows[free] = self._node(node, join(path, free), scope)
            if node.op_type == "Constant" and weight_inputs.intersection(node.output):
                self._trainable.update(map(id, rows[free].tensors.values()))
            if node.op_type == "Mul" and scales.intersection(node.input):  # A weight's scales.
                self._trainable.difference_update(map(id, rows[free].tensors.values()))
        options = {"inputs": inputs, "outputs": tuple(outputs), "@attributes": {METADATA: info}}
        return Row(GRAPH, _name(path), options, children=tuple(rows.values()))

    def _node(self, node: NodeProto, path: str, scope: _Scope) -> Row:
        # ONNX's own functions, and graphs that are handed to one, add to what could be foreseen.
        require_rows(next(self._rows))
        require_depth(path.count(".") + 1)
        name = _name(path)
        info: dict[str, Any] = {"name": node.name} if node.name not in (name, "") else {}
        try:
            if kind := self._kind(node, scope):
                return self._operator(kind, node, path, scope, info)
            body = functions.expand(node, self._model, scope.opsets, scope.types)
        except Unsupported as error:
            return self._unknown(node, name, scope, info, str(error))
        types = cache(partial(functions.types_in, body))
        inner = _Scope(functions.opsets_of(body), types, scope.weights)
        graph = GraphProto(node=body.graph.node, output=body.graph.output)
        graph.input.extend(value for value in body.graph.input if value.name not in scope.weights)
        return self._graph(graph, path, inner, info | {"node": packed(GraphProto(node=[node]))})

    def _kind(self, node: NodeProto, scope: _Scope) -> Kind | None:
        domain = functions.domain_of(node.domain)
        if any((f.domain, f.name) == (node.domain, node.op_type) for f in self._model.functions):
            return None
        kind = KINDS.get(f"onnx.{'microsoft.' * (domain == 'com.microsoft')}{node.op_type}")
        if kind is None or not issubclass(kind.cls, Operator):
            return None
        # Ours also stand in for a name that ONNX's own domain does not have.
        is_free = not domain and not functions.schema_of(node.op_type, "", scope.opsets.get("", 1))
        return kind if kind.cls.domain in (domain, OURS if is_free else domain) else None

    def _operator(self, kind: Kind, node: NodeProto, path: str, scope: _Scope, info: Any) -> Row:
        assert issubclass(kind.cls, Operator)
        domain = functions.domain_of(node.domain)
        options, legacy = nodes.options_of(node, opset := scope.opsets.get(domain, 1), self._file)
        is_held = isinstance(options.get("tensor"), Tensor)  # Not an attribute of that name.
        tensors = {"tensor": options.pop("tensor")} if is_held else {}
        schema, count = functions.schema_of(node.op_type, domain, opset), len(node.input)
        slots = nodes.slots_of(kind.cls, schema, count)
        if any(node.input[len(slots) :]):
            raise TableError(f"Wrong number of inputs: {count}, for at most {len(slots)}.")
        given, stored = {}, {}
        for slot, value in zip(slots, node.input, strict=False):
            if value not in scope.weights:
                given[slot.name] = value
                continue
            tensor, stored[slot.name] = self._tensor(scope.weights[value]), value
            if nodes.may_be_option(slot, tensor):
                options[slot.name] = as_option(tensor)
            else:
                tensors[slot.name] = tensor
                # An untrained gain or bias may have been stored under an equal buffer's name.
                is_buffer = value in self._buffers and not is_uniform(tensor)
                self._trainable.update([id(tensor)] * (slot.spec.trains and not is_buffer))
        try:
            options = kind.bind((), options, {})
        except TableError as error:
            raise Unsupported(f"an attribute is invalid or not supported ({error.cause})") from None
        wired = (s.name for s in kind.cls.slots_for(count) if s.name not in tensors | options)
        inputs = [given.get(slot_name, "") for slot_name in wired]
        children = (
            self._graph(a.g, join(path, a.name), scope, {"graph": packed(_interface(a.g))})
            for a in sorted(node.attribute, key=lambda a: a.name != "then_branch")
            if a.HasField("g")
        )
        info |= {key: value for key, value in (("tensors", stored), ("legacy", legacy)) if value}
        options |= {"inputs": nodes.trimmed(inputs), "outputs": nodes.trimmed(node.output)}
        options |= {"@attributes": {METADATA: info}} if info else {}
        return Row(kind.name, _name(path), options, buffers=tensors, children=tuple(children))

    def _unknown(self, node: NodeProto, name: str, scope: _Scope, info: Any, why: str) -> Row:
        """A row for a node that cannot run, which keeps the node so as to write it back.

        The outer values that its subgraphs read count as its inputs, so that edits keep them.
        """
        kept, inputs, tensors, stored = GraphProto(node=[node]), [], {}, {}
        below = [graph for top in metadata.subgraphs(node) for graph in metadata.graphs_in(top)]
        reads = [value for graph in below for each in graph.node for value in each.input]
        made = {v.name for graph in below for v in (*graph.input, *graph.initializer)}
        made.update(value for graph in below for each in graph.node for value in each.output)
        captured = dict.fromkeys(value for value in reads if value not in made)
        for at, value in enumerate([*node.input, *captured]):
            if value not in scope.weights:
                inputs.append(value)
                continue
            try:
                tensors[f"inputs_{at}"] = self._tensor(scope.weights[value])
                stored[f"inputs_{at}"] = value
            except Unsupported:
                inputs.append("")
                kept.initializer.append(inline(scope.weights[value], self._file))
        info |= {"node": packed(kept), "tensors": stored}
        op = ".".join(filter(None, [node.domain, node.op_type]))
        options = {"op": op, "reason": why, "inputs": inputs, "outputs": [*node.output]}
        attributes = {"@attributes": {METADATA: info}}
        return Row("onnx.Unknown", name, options | attributes, buffers=tensors)

    def _tensor(self, proto: TensorProto) -> Tensor:
        if id(proto) not in self._tensors:
            self._tensors[id(proto)] = proto, from_proto(proto, self._file)
        return self._tensors[id(proto)][1]

    def _with_parameters(self, row: Row, path: str) -> Row:
        """Sort tensors into parameters and buffers, and tie them, once all uses are known."""
        tensors, tied = dict(row.tensors), dict[str, str]()
        trained = [n for n, t in tensors.items() if id(t) in self._trainable and may_train(t)]
        tensors |= {n: t.clone() for n, t in tensors.items() if is_uniform(t)}
        parms = {name: tensors[name] for name in trained}
        buffers = {name: tensor for name, tensor in tensors.items() if name not in parms}
        for name, tensor in (parms | buffers).items():
            first = self._first_holders.setdefault(id(tensor), join(path, name))
            tied |= {name: first} if first != join(path, name) else {}
        children = tuple(self._with_parameters(c, join(path, c.name)) for c in row.children)
        options = {**row.options, "@tied": tied} if tied else row.options
        return replace(row, options=options, parms=parms, buffers=buffers, children=children)


def _name(path: str) -> str:
    return path.rpartition(".")[2]


def _interface(graph: GraphProto) -> GraphProto:
    """A graph's name, inputs and outputs, without its nodes and weights."""
    weights = {weight.name for weight in graph.initializer}
    inputs = [value for value in graph.input if value.name not in weights]
    return GraphProto(
        name=graph.name, doc_string=graph.doc_string, input=inputs, output=graph.output
    )
