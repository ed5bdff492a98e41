"""A graph of operators is written node for node, and any other model through torch's exporter."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper
from torch import Tensor, nn

from workbench.catalog.graph import Graph, steps_of
from workbench.catalog.onnx.control import Unknown, WithGraphs
from workbench.catalog.onnx.fused import OURS
from workbench.catalog.onnx.operator import Operator
from workbench.catalog.onnx.types import SCALED_INPUTS
from workbench.catalog.registry import kind_of
from workbench.errors import ErrorCode, TableError, blame
from workbench.execution.observers import CallValues, Collector
from workbench.execution.run import run
from workbench.files.export.check import Saved, Verdict, check, in_eval_mode
from workbench.files.onnx import Names, exported, functions, metadata, nodes, pieces, signature
from workbench.files.onnx.buffers import mark_as_buffer
from workbench.files.onnx.metadata import metadata_of, unpacked
from workbench.files.onnx.tensors import is_uniform, may_train, store, to_proto
from workbench.model.devices import call_arguments
from workbench.model.encoding import stored_encoding
from workbench.model.read import read, unwrap
from workbench.model.weights import own_tensors
from workbench.rows.edits import unused
from workbench.rows.row import join

# For a graph that was typed by hand.
_OPSET, _IR_VERSION = 21, 10


def write_model(model: nn.Module, path: Path, example: Any, names: Names) -> Verdict:
    model = unwrap(model)
    if isinstance(model, Graph) and any(isinstance(row, Operator) for row in model.modules()):
        proto, inputs = _Writer(model, example).model(), model.inputs
    elif example is None:
        raise _needs_example()
    else:
        proto, inputs = exported.export(model, example), ()
    exported.rename(proto, names)
    runner = partial(exported.runner, proto, path, inputs)
    verdict = check(model, example, Saved(runner, is_exported=not inputs))
    metadata.put_encoding(proto, stored_encoding(model))
    store(proto, path)
    return verdict


def _needs_example() -> TableError:
    cause = "Writing this as ONNX needs an example of its input."
    return TableError(cause, code=ErrorCode.NEEDS_EXAMPLE)


def _first_calls(model: nn.Module, example: Any) -> dict[nn.Module, CallValues]:
    """Run the model in eval mode, and return each module's first arguments and output."""
    with in_eval_mode(model, example) as sandbox:
        run(sandbox, example, tensors="shared", observers=[seen := Collector()])
    return {each.call.module: each for each in reversed(seen.calls)}


class _Writer:
    """Writes a graph of operators node for node, with what its file declared."""

    def __init__(self, root: Graph, example: Any) -> None:
        self._root, self._example = root, example
        self._header = unpacked(ModelProto, metadata_of(root).get("model", ""))
        self._opsets = {"": _OPSET} | functions.opsets_of(self._header)
        graphs = [module for module in root.modules() if isinstance(module, Graph)]
        self._taken = {value for graph in graphs for value in graph.inputs}
        self._taken |= {v for graph in graphs for _, _, writes, _ in graph.wiring for v in writes}
        # Each under its name, by the tensor's id or, for an option, by its name and value.
        self._weights: dict[Any, tuple[str, Tensor | onnx.TensorProto]] = {}
        # The names of those that would be read back as parameters, but are none.
        self._buffers: set[str] = set()
        self._pieces: dict[str, ModelProto] = {}

    @cached_property
    def _calls(self) -> dict[nn.Module, CallValues]:
        example = self._example
        if example is None:
            if not (declared := metadata.declared(self._root)):
                raise _needs_example()
            example = tuple(torch.ones(shape, dtype=dtype) for shape, dtype in declared)
        return _first_calls(self._root, example)

    def model(self) -> ModelProto:
        model, root = self._header, self._root
        was, now = metadata_of(root).get("floats"), metadata.floats_of(root)
        if was and not {*now} <= {*was}:
            raise TableError(
                f"Its weights are {', '.join(now)}, but the graph's inputs, casts and constants "
                f"are still for {', '.join(was)}. Bring the model back to that first."
            )
        model.graph.CopyFrom(self._graph(root, "", model.graph))
        # Before version 4, weights had to be listed among the inputs too.
        model.ir_version = max(model.ir_version or _IR_VERSION, 4)
        del model.opset_import[:]
        model.opset_import.extend(helper.make_opsetid(*opset) for opset in self._opsets.items())
        if not all(value.type.ByteSize() for value in model.graph.input):
            signature.declare(model.graph.input, self._inputs())
        has_new_inputs = self._example is not None and signature.fit_inputs(model, self._inputs())
        for name, weight in self._weights.values():
            proto = to_proto(weight, name) if isinstance(weight, Tensor) else weight
            if name in self._buffers:
                mark_as_buffer(proto)
            model.graph.initializer.append(proto)
        if self._pieces:
            model = pieces.insert_pieces(model, self._pieces)
        self._update_types(model, has_new_inputs)
        return model

    def _update_types(self, model: ModelProto, has_new_inputs: bool) -> None:
        """Update the declared types of the inputs and outputs, and check the graph."""
        can_run = not any(isinstance(row, Unknown) for row in self._root.modules())
        # ONNX infers nothing past an operator of another domain, so only a pass shows an edit.
        needs_pass = "com.microsoft" in self._opsets and metadata.declared(self._root)
        if (self._example is not None or needs_pass) and can_run:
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
        output = self._calls[self._root].output
        return list(output) if len(self._root.outputs) > 1 else [output]

    def _inputs(self) -> Sequence[Any]:
        if self._example is None:
            raise _needs_example()
        args, kwargs = call_arguments(self._example, self._root)
        return [*args, *map(kwargs.get, self._root.inputs[len(args) :])]

    def _graph(self, graph: Graph, path: str, known: GraphProto) -> GraphProto:
        made, outputs = list(self._nodes(graph, path)), list(graph.outputs)
        written = {value for node in made for value in node.output}
        for at, value in enumerate(outputs):
            # Each output of a subgraph must come from a node of its own.
            if path and (value not in written or value in outputs[:at]):
                outputs[at] = self._free(value)
                made.append(helper.make_node("Identity", [value], [outputs[at]]))
        types = {value.name: value for value in (*known.input, *known.output)}
        name, about = known.name or path or "model", known.doc_string or None
        proto = GraphProto(node=made, name=name, doc_string=about)
        for values, names in ((proto.input, graph.inputs), (proto.output, outputs)):
            values.extend(types.get(each, ValueInfoProto(name=each)) for each in names)
        if path:  # An edit may have changed them, and a runtime would fold them into constants.
            signature.clear_sizes(proto)
        return proto

    def _nodes(self, graph: Graph, path: str) -> Iterator[NodeProto]:
        for name, reads, writes, _, _ in steps_of(graph):
            module, where = graph[name], join(path, name)
            original = metadata_of(module).get("name", "")
            label = original if metadata.row_name(original) == name else where
            with blame(where):
                if isinstance(module, Graph):
                    yield from self._inner(module, where)
                elif isinstance(module, Unknown):
                    yield self._unknown(module, where, reads, writes)
                elif isinstance(module, Operator) and module.domain != OURS:
                    node = self._operator(module, where, label, reads, writes)
                    yield from self._with_factors(node, module.attributes.get("factors"))
                else:
                    yield self._exported(module, where, reads, writes)

    def _inner(self, graph: Graph, path: str) -> Sequence[NodeProto]:
        """The nodes of an inner graph. An expanded function that was not edited is one call."""
        info, pieces_before = metadata_of(graph), len(self._pieces)
        made = list(self._nodes(graph, path))
        if "node" in info and info.get("digest") == metadata.digest(read(graph)):
            (call,) = unpacked(GraphProto, info["node"]).node
            if {"", *graph.inputs, *(name for name, _ in self._weights.values())} >= {*call.input}:
                self._pieces = dict(list(self._pieces.items())[:pieces_before])
                return [call]
        own = {value for node in made for value in node.output} - {"", *graph.outputs}
        pieces.rename(made, {value: f"{path}/{value}" for value in own})
        return made

    def _operator(
        self, module: Operator, path: str, label: str, reads: Sequence[str], writes: Sequence[str]
    ) -> NodeProto:
        """An operator's node. If it needs another opset than the file's, it becomes a piece."""
        own = self._opsets.setdefault(module.domain, 1)
        later = range(own + 1, onnx.defs.onnx_opset_version() + 1) if not module.domain else ()
        for opset in (own, *later, module.attributes.get("opset", own)):
            if node := self._node(module, path, reads, writes, opset):
                break
        else:
            raise TableError(f"No version of {module.op_type} takes these options and inputs.")
        if opset == own:
            node.name = label
            return node
        inputs, outputs = ([*dict.fromkeys(filter(None, v))] for v in (node.input, node.output))
        values = dict([*zip(reads, self._inputs_of(module), strict=False), *self._weights.values()])
        piece = GraphProto(node=[node], name=path, input=[{"name": name} for name in inputs])
        piece.output.extend(ValueInfoProto(name=name) for name in outputs)
        signature.declare(piece.input, [values[name] for name in inputs])
        imports = [helper.make_opsetid("", opset)]
        self._pieces[path] = helper.make_model(piece, opset_imports=imports)
        signature.infer_outputs(self._pieces[path])
        return pieces.placeholder(path, inputs, outputs)

    def _with_factors(self, node: NodeProto, factors: Sequence[float] | None) -> list[NodeProto]:
        """A node, after those that multiply its sizes by its `factors`."""
        if not factors:
            return [node]
        ratios = [Fraction(factor).limit_denominator().as_integer_ratio() for factor in factors]
        places, made = SCALED_INPUTS[node.op_type], []
        for number, at in enumerate(places):
            own = zip(*ratios[number :: len(places)], strict=True)
            for op_type, numbers in zip(("Mul", "Div"), own, strict=True):
                name = self._free(f"{node.name}/{op_type}")
                weight = self._weight(name, f"{name}.B", torch.tensor(numbers, device="cpu"))
                made.append(helper.make_node(op_type, [node.input[at], weight], [name], name))
                node.input[at] = name
        return [*made, node]

    def _node(
        self, module: Operator, path: str, reads: Sequence[str], writes: Sequence[str], opset: int
    ) -> NodeProto | None:
        """An operator's node in this opset, or None if the opset cannot express it."""
        schema = functions.schema_of(module.op_type, module.domain, opset)
        if not module.domain and (schema is None or schema.deprecated):
            return None
        held, info = module.given | own_tensors(module), metadata_of(module)
        layout = module.layout(held, len(reads))
        given = {at: value for at, value in enumerate(reads) if value}
        wired = {slot.name: given[at] for slot, at in layout if at in given}
        slots = nodes.slots_of(type(module), schema, len(layout))
        names = {slot.name for slot in slots}
        settings = {name: value for name, value in held.items() if name not in names}
        options = _non_default_attributes(module) | settings | info.get("legacy", {})
        attributes = nodes.attributes_for(module.op_type, options, schema)
        if attributes is None or not wired.keys() <= names:
            return None
        for slot in (slot for slot in slots if slot.name in held):
            value = held[slot.name]
            name = info.get("tensors", {}).get(slot.name, join(path, slot.name))
            if isinstance(value, Tensor):
                is_shared = is_uniform(value) and (value.shape, value.flatten()[0].item())
                key = (name, is_shared) if is_shared else id(value)
                wired[slot.name] = self._weight(key, name, value)
                if slot.spec.trains and slot.name in module._buffers and may_train(value):
                    self._buffers.add(wired[slot.name])
            else:
                tensor = torch.tensor(value, dtype=slot.spec.dtype, device="cpu")
                wired[slot.name] = self._weight((name, value), name, tensor)
        inputs = nodes.trimmed(wired.get(slot.name, "") for slot in slots)
        node = helper.make_node(module.op_type, inputs, writes, domain=module.domain or None)
        node.attribute.extend(attributes)
        graphs = module.graphs() if isinstance(module, WithGraphs) else {}
        for role, (name, graph) in graphs.items():
            known = unpacked(GraphProto, metadata_of(graph).get("graph", ""))
            subgraph = self._graph(graph, join(path, name), known)
            node.attribute.append(helper.make_attribute(role, subgraph))
        return node

    def _unknown(
        self, module: Unknown, path: str, reads: Sequence[str], writes: Sequence[str]
    ) -> NodeProto:
        if "node" not in (info := metadata_of(module)):
            raise TableError("It did not come from a node of a file, so there is nothing to write.")
        kept, held = unpacked(GraphProto, info["node"]), own_tensors(module)
        node: NodeProto = kept.node[0]
        self._weights.update((weight.name, (weight.name, weight)) for weight in kept.initializer)
        origins = {key: info["tensors"].get(key, join(path, key)) for key in held}
        stored = {key: self._weight(id(t), origins[key], t) for key, t in held.items()}
        layout = module.layout(held, len(reads))
        names = [stored[slot.name] if at is None else reads[at] for slot, at in layout]
        node.input[:] = [new or old for new, old in zip(names, node.input, strict=False)]
        node.output[:] = writes
        return node

    def _exported(
        self, module: nn.Module, path: str, reads: Sequence[str], writes: Sequence[str]
    ) -> NodeProto:
        opset, inputs = max(self._opsets[""], pieces.OLDEST_OPSET), self._inputs_of(module)
        self._pieces[path] = pieces.export(module, inputs, {}, opset=opset, is_row=True)
        return pieces.placeholder(path, list(filter(None, reads)), writes)

    def _inputs_of(self, module: nn.Module) -> Any:
        if module not in self._calls:
            cause = "Writing this row needs an example that reaches it."
            raise TableError(cause, code=ErrorCode.NEEDS_EXAMPLE)
        return self._calls[module].input[0]

    def _weight(self, key: Any, name: str, tensor: Tensor) -> str:
        if key not in self._weights:
            self._weights[key] = self._free(name), tensor
        return self._weights[key][0]

    def _free(self, name: str) -> str:
        free = unused(name, self._taken)
        self._taken.add(free)
        return free


def _non_default_attributes(module: Operator) -> dict[str, Any]:
    """The attributes that differ from their defaults. The others need no opset that has them."""
    kind = kind_of(type(module))
    defaults = {k: repr(v) for k, v in (kind.defaults if kind else {}).items()}
    attributes = {k: v for k, v in module.attributes.items() if k != "factors"}
    return {k: v for k, v in attributes.items() if repr(v) != defaults.get(k)}
