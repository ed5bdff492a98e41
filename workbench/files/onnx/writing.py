"""A graph of operators is written node for node, and any other model through torch's exporter."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper
from torch import Tensor, nn

from workbench.catalog.graph import Graph, plan_of
from workbench.catalog.onnx.control import Unknown, WithGraphs
from workbench.catalog.onnx.fused import OURS
from workbench.catalog.onnx.operator import Operator
from workbench.errors import ErrorCode, TableError, blame
from workbench.execution.isolation import isolate
from workbench.execution.observers import ModuleCall, Observer
from workbench.execution.run import run
from workbench.files.onnx import facts, functions, nodes, pieces, signature
from workbench.files.onnx.facts import facts_of, unpacked
from workbench.files.onnx.tensors import store, to_proto
from workbench.model.devices import call_arguments
from workbench.model.read import read, unwrap
from workbench.model.weights import own_tensors
from workbench.rows.edits import unused
from workbench.rows.row import join

# For a graph that was typed by hand.
_OPSET, _IR_VERSION = 21, 10
_NO_EXAMPLE = "Writing this as ONNX takes an example of its input."


def write_model(model: nn.Module, path: Path, example: Any) -> None:
    model = unwrap(model)
    if isinstance(model, Graph) and any(isinstance(row, Operator) for row in model.modules()):
        proto = _Writer(model, example).model()
    elif example is None:
        raise TableError(_NO_EXAMPLE, code=ErrorCode.NEEDS_EXAMPLE)
    else:
        # If it does not run, this says where, as the exporter would not.
        output = _calls(model, example)[model][1]
        is_named = isinstance(output, Mapping) and all(map(torch.is_tensor, output.values()))
        names = list(map(str, output)) if is_named else None
        proto = pieces.export(model, *call_arguments(example, model), outputs=names)
    store(proto, path)


def _calls(model: nn.Module, example: Any) -> dict[nn.Module, tuple[Any, Any]]:
    with isolate(model, "buffers", example) as sandbox:
        model.eval()
        run(sandbox, example, tensors="shared", observers=[calls := _FirstCalls()])
    return calls.found


class _FirstCalls(Observer):
    """Keeps what each module first gets and gives."""

    def __init__(self) -> None:
        self.found: dict[nn.Module, tuple[Any, Any]] = {}
        self._given: dict[nn.Module, Any] = {}

    def enter(self, call: ModuleCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._given.setdefault(call.module, args)

    def leave(self, call: ModuleCall, output: Any) -> None:
        self.found.setdefault(call.module, (self._given[call.module], output))


class _Writer:
    def __init__(self, root: Graph, example: Any) -> None:
        self._root, self._example = root, example
        self._header = unpacked(ModelProto, facts_of(root).get("model", ""))
        self._opsets = {"": _OPSET} | functions.opsets_of(self._header)
        graphs = [module for module in root.modules() if isinstance(module, Graph)]
        self._taken = {value for graph in graphs for value in graph.inputs}
        self._taken.update(
            v for graph in graphs for _, _, writes, _ in graph.wiring for v in writes
        )
        # Each under its name, by the tensor's id or, for an option, by its name and value.
        self._weights: dict[Any, tuple[str, Tensor | onnx.TensorProto]] = {}
        self._pieces: dict[str, ModelProto] = {}

    @cached_property
    def _seen(self) -> dict[nn.Module, tuple[Any, Any]]:
        example = self._example
        if example is None:
            if not (declared := facts.declared(self._root)):
                raise TableError(_NO_EXAMPLE, code=ErrorCode.NEEDS_EXAMPLE)
            example = tuple(torch.ones(shape, dtype=dtype) for shape, dtype in declared)
        return _calls(self._root, example)

    def model(self) -> ModelProto:
        model, root = self._header, self._root
        was, now = facts_of(root).get("floats"), facts.floats_of(root)
        if was and not {*now} <= {*was}:
            raise TableError(
                f"Its weights are {', '.join(now)}, but the graph's inputs, casts and constants "
                f"are still for {', '.join(was)}. Bring the model back to that first."
            )
        model.graph.CopyFrom(self._graph(root, "", model.graph))
        model.ir_version = max(
            model.ir_version or _IR_VERSION, 4
        )  # Before, weights were inputs too.
        del model.opset_import[:]
        model.opset_import.extend(helper.make_opsetid(*opset) for opset in self._opsets.items())
        if not all(value.type.ByteSize() for value in model.graph.input):
            signature.declare(model.graph.input, self._inputs())
        has_new_inputs = self._example is not None and signature.fit_inputs(model, self._inputs())
        for name, weight in self._weights.values():
            model.graph.initializer.append(
                to_proto(weight, name) if isinstance(weight, Tensor) else weight
            )
        if self._pieces:
            model = pieces.fill_places(model, self._pieces)
        self._settle_types(model, has_new_inputs)
        return model

    def _settle_types(self, model: ModelProto, has_new_inputs: bool) -> None:
        can_run = not any(isinstance(row, Unknown) for row in self._root.modules())
        if self._example is not None and can_run:
            try:
                signature.fit_outputs(model, self._outputs())
            except TableError:
                # Otherwise the example may be a guess from the file's own types, as Lab's is.
                if has_new_inputs:
                    raise
        try:
            signature.infer_outputs(model)
        except signature.InvalidGraph:
            if self._example is None or not signature.fit_inputs(model, self._inputs(), exact=True):
                raise
            signature.infer_outputs(model)
        if not all(map(signature.is_declared, model.graph.output)) and can_run:
            signature.declare(model.graph.output, self._outputs())

    def _outputs(self) -> Sequence[Any]:
        output = self._seen[self._root][1]
        return list(output) if len(self._root.outputs) > 1 else [output]

    def _inputs(self) -> Sequence[Any]:
        if self._example is None:
            raise TableError(_NO_EXAMPLE, code=ErrorCode.NEEDS_EXAMPLE)
        args, kwargs = call_arguments(self._example, self._root)
        return [*args, *map(kwargs.get, self._root.inputs[len(args) :])]

    def _graph(self, graph: Graph, path: str, known: GraphProto) -> GraphProto:
        made, outputs = list(self._nodes(graph, path)), list(graph.outputs)
        written = {value for node in made for value in node.output}
        for at, value in enumerate(outputs):
            if path and (
                value not in written or value in outputs[:at]
            ):  # A subgraph must make its own.
                outputs[at] = self._free(value)
                made.append(helper.make_node("Identity", [value], [outputs[at]]))
        types = {value.name: value for value in (*known.input, *known.output)}
        ends = [
            [types.get(n, ValueInfoProto(name=n)) for n in names]
            for names in (graph.inputs, outputs)
        ]
        return GraphProto(
            node=made,
            name=known.name or path or "model",
            doc_string=known.doc_string or None,
            input=ends[0],
            output=ends[1],
        )

    def _nodes(self, graph: Graph, path: str) -> Iterator[NodeProto]:
        for name, reads, writes, _, _ in plan_of(graph.inputs, graph.outputs, graph.wiring).steps:
            module, where = graph[name], join(path, name)
            original = facts_of(module).get("name", "")
            label = original if facts.row_name(original) == name else where
            with blame(where):
                if isinstance(module, Graph):
                    yield from self._inner(module, where)
                elif isinstance(module, Unknown):
                    yield self._unknown(module, where, reads, writes)
                elif isinstance(module, Operator) and module.domain != OURS:
                    yield self._operator(module, where, label, reads, writes)
                else:
                    yield self._exported(module, where, reads, writes)

    def _inner(self, graph: Graph, path: str) -> Sequence[NodeProto]:
        """A function's call as it was, unless its rows were edited; and else just those."""
        about, pieces_before = facts_of(graph), len(self._pieces)
        made = list(self._nodes(graph, path))
        if "node" in about and about.get("digest") == facts.digest(read(graph)):
            (call,) = unpacked(GraphProto, about["node"]).node
            if {"", *graph.inputs, *(name for name, _ in self._weights.values())} >= {*call.input}:
                self._pieces = dict(list(self._pieces.items())[:pieces_before])
                return [call]
        own = {value for node in made for value in node.output} - {"", *graph.outputs}
        pieces.rename(made, {value: f"{path}/{value}" for value in own})
        return made

    def _operator(
        self, module: Operator, path: str, label: str, reads: Sequence[str], writes: Sequence[str]
    ) -> NodeProto:
        """A row that the file's opset cannot express is a piece, in the first opset that can."""
        own = self._opsets.setdefault(module.domain, 1)
        later = range(own + 1, onnx.defs.onnx_opset_version() + 1) if not module.domain else ()
        for opset in (own, *later, module.attributes.get("opset", own)):
            if node := self._node(module, path, reads, writes, opset):
                break
        else:
            raise TableError(
                f"No version of ONNX's {module.op_type} takes these options and inputs."
            )
        if opset == own:
            node.name = label
            return node
        inputs, outputs = ([*dict.fromkeys(filter(None, v))] for v in (node.input, node.output))
        values = dict(zip(reads, self._inputs_of(module), strict=False)) | dict(
            self._weights.values()
        )
        piece = GraphProto(node=[node], name=path, input=[{"name": name} for name in inputs])
        piece.output.extend(ValueInfoProto(name=name) for name in outputs)
        signature.declare(piece.input, [values[name] for name in inputs])
        self._pieces[path] = helper.make_model(
            piece, opset_imports=[helper.make_opsetid("", opset)]
        )
        signature.infer_outputs(self._pieces[path])
        return helper.make_node("Piece", inputs, outputs, name=path, domain=pieces.PLACE)

    def _node(
        self, module: Operator, path: str, reads: Sequence[str], writes: Sequence[str], opset: int
    ) -> NodeProto | None:
        schema = functions.schema_of(module.op_type, module.domain, {module.domain: opset})
        if not module.domain and (schema is None or schema.deprecated):
            return None
        held, about = module.given | own_tensors(module), facts_of(module)
        layout = module.layout(held, len(reads))
        wired = {
            s.name: reads[at] for s, at in layout if at is not None and any(reads[at : at + 1])
        }
        slots = nodes.slots_of(type(module), schema, len(layout))
        names = {slot.name for slot in slots}
        settings = {name: value for name, value in held.items() if name not in names}
        options = _unusual(module) | settings | about.get("legacy", {})
        attributes = nodes.attributes_for(module.op_type, options, schema)
        if attributes is None or not wired.keys() <= names:
            return None
        for slot in (slot for slot in slots if slot.name in held):
            value = held[slot.name]
            name = about.get("tensors", {}).get(slot.name, join(path, slot.name))
            if isinstance(value, Tensor):
                wired[slot.name] = self._weight(id(value), name, value)
            else:
                tensor = torch.tensor(value, dtype=slot.takes.dtype, device="cpu")
                wired[slot.name] = self._weight((name, value), name, tensor)
        inputs = nodes.trimmed(wired.get(slot.name, "") for slot in slots)
        node = NodeProto(
            op_type=module.op_type,
            input=inputs,
            output=writes,
            attribute=attributes,
            domain=module.domain or None,
        )
        for role, (name, graph) in _subgraphs(module).items():
            known = unpacked(GraphProto, facts_of(graph).get("graph", ""))
            node.attribute.append(
                helper.make_attribute(role, self._graph(graph, join(path, name), known))
            )
        return node

    def _unknown(
        self, module: Unknown, path: str, reads: Sequence[str], writes: Sequence[str]
    ) -> NodeProto:
        if "node" not in (about := facts_of(module)):
            raise TableError("It stands for no node of a file, so there is nothing to write.")
        kept, held = unpacked(GraphProto, about["node"]), own_tensors(module)
        node: NodeProto = kept.node[0]
        names = []
        self._weights.update((weight.name, (weight.name, weight)) for weight in kept.initializer)
        for slot, at in module.layout(held, len(reads)):
            stored = about["tensors"].get(slot.name, join(path, slot.name))
            names.append(
                self._weight(id(held[slot.name]), stored, held[slot.name])
                if at is None
                else reads[at]
            )
        node.input[:] = [new or old for new, old in zip(names, node.input, strict=False)]
        node.output[:] = writes
        return node

    def _exported(
        self, module: nn.Module, path: str, reads: Sequence[str], writes: Sequence[str]
    ) -> NodeProto:
        opset = max(self._opsets[""], pieces.OLDEST)
        self._pieces[path] = pieces.export(
            module, self._inputs_of(module), {}, opset=opset, is_row=True
        )
        return helper.make_node(
            "Piece", list(filter(None, reads)), writes, name=path, domain=pieces.PLACE
        )

    def _inputs_of(self, module: nn.Module) -> Any:
        if module not in self._seen:
            raise TableError(
                "Writing this row takes an example that reaches it.", code=ErrorCode.NEEDS_EXAMPLE
            )
        return self._seen[module][0]

    def _weight(self, key: Any, name: str, tensor: Tensor) -> str:
        if key not in self._weights:
            self._weights[key] = self._free(name), tensor
        return self._weights[key][0]

    def _free(self, name: str) -> str:
        free = unused(name, self._taken)
        self._taken.add(free)
        return free


def _unusual(module: Operator) -> dict[str, Any]:
    """An attribute at its default needs no opset that has it."""
    defaults = type(module).function.__kwdefaults__ or {}
    return {
        k: v
        for k, v in module.attributes.items()
        if k not in defaults or repr(v) != repr(defaults[k])
    }


def _subgraphs(module: Operator) -> dict[str, tuple[str, Graph]]:
    return module.graphs() if isinstance(module, WithGraphs) else {}
