"""The widths of ONNX's operators, and the sizes that a graph of them writes out.

An operator computes with torch, so the rules tie its axes like any layer's. But what a module
keeps in its attributes or its source, a graph has in constants, which reach a Reshape through other
rows. Those rows are evaluated here for the new sizes, and corrected where they give others.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workbench.catalog.graph import Graph
from workbench.catalog.onnx.operator import Operator
from workbench.catalog.onnx.types import scaled
from workbench.catalog.onnx.weights import LAYERS, RECURRENT
from workbench.catalog.option import to_python_value
from workbench.editing.settings import Setting
from workbench.editing.widths.axes import Axes, Splits
from workbench.editing.widths.cuts import cut_of
from workbench.editing.widths.dependencies import DependencyGraph, Sizes
from workbench.editing.widths.heads import Attention
from workbench.errors import TableError
from workbench.execution.ops import Op, Value
from workbench.rows.row import ancestors, join

# By operator, the input that has the sizes of its output.
_OUTPUT_SIZES = {
    "Reshape": "shape",
    "Expand": "shape",
    "ConstantOfShape": "input",
    "Resize": "sizes",
}
_SIZED = {*_OUTPUT_SIZES, "Split", "Slice"}
_SIZE_OPTIONS = (
    *("group", "hidden_size", "value", "factors", "num_heads", "qkv_hidden_sizes"),
    *("shape", "input", "sizes", "split", "starts", "ends"),
)
# These give the numbers of their first input, in the same order.
_PASSING = {"Identity", "Cast", "Unsqueeze", "Squeeze", "Reshape"}


def operator_axes(graph: DependencyGraph, path: str) -> dict[str, Axes]:
    """For each width of the operator at `path`, such as `out_features`, its axis."""
    row = graph.modules[path]
    assert isinstance(row, Operator)
    if (layer := LAYERS.get(row.op_type)) is None or path not in graph.spans:
        return {}
    if layer.form.startswith("conv"):
        own = (name for name in graph.size_options if name.path == path)
        return {name.option: name.axes for name in own if name.option != "groups"}
    inputs = _input_axes(graph, path)
    if layer.form == "recurrent":
        at = 1 if row.op_type == "DynamicQuantizeLSTM" else 2
        return {"hidden_size": inputs["R"][at : at + 1]} if inputs.get("R") else {}
    axes = inputs.get(layer.weight, ())
    dims, shape = layer.dims(row.attributes), graph.shape(axes, {})
    return {n: (axes[dims[n]],) for n in layer.widths(row.attributes, {layer.weight: shape})}


def _input_axes(graph: DependencyGraph, path: str) -> dict[str, Axes]:
    row, span = graph.modules[path], graph.spans[path]
    assert isinstance(row, Operator)
    given = {at: value for at, value in span.arguments.items() if isinstance(at, int)}
    given |= dict(enumerate(span.inputs or ()))
    inputs = [given.get(at) for at in range(max(given, default=-1) + 1)]
    return {
        name: graph[value] if isinstance(value, Value) else graph.axes_of(value)
        for name, value in (row.by_slot(inputs) | graph.held[path]).items()
    }


def attentions_through(graph: DependencyGraph, path: str) -> list[Attention]:
    """The attentions whose heads are in the output of the operator at `path`."""
    outputs = (value for op in graph.ops_of(path)[-1:] for value in op.outputs or ())
    axes = Splits(graph).within(graph.root(axis) for value in outputs for axis in graph[value])
    return [each for each in graph.attentions if not axes.isdisjoint(each.heads)]


def changed_widths(graph: DependencyGraph, sizes: Sizes) -> Iterator[Setting]:
    """The operators' new widths, for a report. They follow the weights, and need not be set."""
    for name in graph.size_options:
        row, size = graph.modules[name.path], sizes.get(graph.root(name.axes[0]))
        is_layer = isinstance(row, Operator) and row.op_type in LAYERS
        if size and is_layer and name.option.endswith("_channels"):
            yield Setting(name.path, {}, name.option, size)
    for path in graph.operators(*(op for op in LAYERS if "conv" not in LAYERS[op].form)):
        for option, (axis,) in operator_axes(graph, path).items():
            if size := sizes.get(graph.root(axis)):
                yield Setting(path, {}, option, size)


def sizes_in(name: str, value: Any) -> dict[str, Any]:
    """For a report, the options and buffers with sizes that one of `operator_settings` holds."""
    if isinstance(value, dict):
        return {key: value[key] for key in _SIZE_OPTIONS if key in value}
    return {} if name == "made" else {name: to_python_value(value)}


def vocabulary_weights(modules: Iterable[nn.Module]) -> list[Tensor]:
    """The operators' largest table, and the matrices that may score its rows."""
    held = [
        (row.op_type == "Gather", tensor)
        for row in modules
        if isinstance(row, Operator)
        for tensor in (row._parameters | row._buffers).values()
        if tensor is not None and tensor.ndim == 2 and tensor.dtype is not torch.int64
    ]
    table = max((tensor for is_table, tensor in held if is_table), key=len, default=())
    # Two token types are no sign that two classes are the same things.
    if not isinstance(table, Tensor) or len(table) < 3:
        return []
    return [table, *(t for is_table, t in held if not is_table and len(table) in t.shape)]


def operator_settings(graph: DependencyGraph, sizes: Sizes) -> list[Setting]:
    """The new attributes and constants with which the operators give the new sizes."""
    edits = _Edits(graph)
    for name in graph.size_options:
        if name.option == "groups" and (groups := sizes.get(graph.root(name.axes[0]))):
            row = graph.modules[name.path]
            if isinstance(row, Operator) and row.attributes.get("group", 1) > 1:
                edits.attributes[name.path]["group"] = groups
    for path in graph.operators(*RECURRENT):
        for option, (axis,) in operator_axes(graph, path).items():
            if size := sizes.get(graph.root(axis)):
                edits.attributes[path][option] = size
    for path in graph.operators("Attention", "QAttention"):
        edits.attributes[path].update(_head_options(graph, sizes, path))
    if paths := graph.operators(*_SIZED):
        shapes = _ShapeRows(graph, sizes, edits)
        for path in paths:
            # The trial then shows whether sizes that depend on the data have followed.
            with suppress(LookupError, TableError):
                shapes.correct(path)
    return list(edits.settings())


def _head_options(graph: DependencyGraph, sizes: Sizes, path: str) -> Iterator[tuple[str, Any]]:
    """The options that change on a row which is a whole attention."""
    row: Any = graph.modules[path]
    parts = [op for op in graph.ops_of(path) if op.name == "unflatten" and op.outputs]
    shapes = [graph.shape(graph[value], sizes) for op in parts for value in op.outputs or ()]
    new: dict[str, Any] = {"num_heads": shapes[0][2]} if shapes else {}
    new |= {"qkv_hidden_sizes": tuple(heads * size for *_, heads, size in shapes)} if shapes else {}
    return ((k, v) for k, v in new.items() if row.attributes.get(k) not in (None, v))


class _Place(NamedTuple):
    """One number of the option or the buffer `name` of the row at `path`."""

    path: str
    name: str
    at: int


class _Edits:
    """New values for operators' options and buffers, by path and name."""

    def __init__(self, graph: DependencyGraph) -> None:
        self._rows: Mapping[str, Any] = graph.modules
        self.attributes: dict[str, dict[str, Any]] = defaultdict(dict)
        self._inputs: dict[str, dict[str, Any]] = defaultdict(dict)

    def put(self, place: _Place, number: int) -> None:
        path, name, at = place
        row = self._rows[path]
        changes = self.attributes[path] if name in row.attributes else self._inputs[path]
        old = changes.get(name, (row.attributes | row.given | row._buffers)[name])
        if isinstance(old, Tensor):
            changes[name] = old.clone()
            changes[name].view(-1)[at] = number
        else:
            changes[name] = (*old[:at], number, *old[at + 1 :]) if type(old) is tuple else number

    def settings(self) -> Iterator[Setting]:
        for path, changes in filter(itemgetter(1), self.attributes.items()):
            row = self._rows[path]
            made = vars(type(row)(**row.attributes | changes))
            for name in made.keys() & {"attributes", "made"}:
                yield Setting(path, vars(row), name, made[name])
        for path, changes in self._inputs.items():
            row = self._rows[path]
            for name in changes.keys() & row._buffers.keys():
                yield Setting(path, row._buffers, name, changes.pop(name))
            if changes:
                yield Setting(path, vars(row), "given", row.given | changes)


class _Wire(NamedTuple):
    """A value that the row at `path` reads."""

    path: str
    name: str


class _ShapeRows:
    """Evaluates the rows that compute sizes, as they would run after the edit."""

    def __init__(self, graph: DependencyGraph, sizes: Sizes, edits: _Edits) -> None:
        self._graph, self._sizes, self._edits = graph, sizes, edits
        self._rows: Mapping[str, Any] = graph.modules
        self._reads: dict[str, tuple[str, ...]] = {}
        # By the path of a graph and the name of a value: the row that writes it, and as which.
        self._writers: dict[tuple[str, str], tuple[str, int]] = {}
        self._readers: Counter[str] = Counter()
        self._results: dict[str, Sequence[Any]] = {}
        for scope, module in graph.modules.items():
            if isinstance(module, Graph):
                self._readers.update(module.outputs)
                for name, reads, writes, _ in module.wiring:
                    self._reads[path := join(scope, name)] = reads
                    self._writers |= {(scope, v): (path, at) for at, v in enumerate(writes)}
                    self._readers.update(reads)

    def correct(self, path: str) -> None:
        """Change what gives this row its sizes, so that they are those which were solved for."""
        graph, row, ops = self._graph, self._rows[path], self._graph.ops_of(path)
        if row.op_type == "Slice":
            return self._correct_slice(path, ops)
        if row.op_type == "Resize":  # One to the sizes that its input has only reads those.
            ops = [op for op in ops if graph.activations.intersection(op.outputs or ())]
        if ops or row.op_type != "Resize":
            outputs = [graph[value] for value in ops[-1].outputs or ()]
        else:
            outputs = [_input_axes(graph, path)["X"]]
        shapes = [graph.shape(axes, self._sizes) for axes in outputs]
        if row.op_type == "Split":
            name, wanted = "split", [shape[row.attributes.get("axis", 0)] for shape in shapes]
        else:
            name, wanted = _OUTPUT_SIZES[row.op_type], list(shapes[0])
        # A Reshape may also divide a width that changes into sizes of which one must not.
        is_reached = row.op_type == "Reshape" or shapes != [
            graph.shape(each, {}) for each in outputs
        ]
        if not (is_reached and (asked := self._numbers(path, name))):
            return None
        axes = row.attributes.get("axes") or range(-len(asked), 0)
        factors = self._factors(path, len(asked))
        for at, (size, axis) in enumerate(zip(asked, axes, strict=True)):
            if size > (row.op_type == "Expand"):  # The others leave the size to the input.
                factors[at] = self._change(path, name, at, size, factors[at], wanted[axis])
        return self._put_factors(path, factors)

    def _factors(self, path: str, count: int) -> list[float]:
        return list(self._rows[path].attributes.get("factors") or [1.0] * count)

    def _put_factors(self, path: str, factors: Sequence[float]) -> None:
        if factors != self._factors(path, len(factors)):
            self._edits.attributes[path]["factors"] = None if {*factors} == {1} else (*factors,)

    def _change(self, path: str, name: str, at: int, size: int, factor: float, new: int) -> float:
        """Make one number of a row's input `new`, and return the factor that it then needs."""
        if round(size * factor) == new:
            return factor
        if factor == 1 and (place := self._place(path, name, at)):
            self._edits.put(place, new)
            return factor
        return new / size if size else factor

    def _correct_slice(self, path: str, ops: Sequence[Op]) -> None:
        graph, sizes, data = self._graph, self._sizes, _input_axes(self._graph, path)["data"]
        if sizes.keys().isdisjoint(map(graph.root, data)):
            return
        starts, ends = self._numbers(path, "starts"), self._numbers(path, "ends")
        steps = self._numbers(path, "steps") or [1] * len(starts)
        slices = {op.arg("dim"): op for op in ops if op.name == "slice" and op.outputs}
        factors = self._factors(path, 2 * len(starts))
        for at, axis in enumerate(self._numbers(path, "axes") or range(len(starts))):
            op, (total,) = slices.get(axis % len(data)), graph.shape([data[axis]], sizes)
            if steps[at] < 0:
                continue
            if steps[at] > 1:  # One that took units up to the end still does.
                if ends[at] < graph.sizes[data[axis]] - steps[at] + 1:
                    continue
                wanted = slice(starts[at], None).indices(total)[:2]
            elif op and (cut := cut_of(graph, sizes, op)):
                start = sum(graph.shape(cut.before, sizes))
                wanted = start, start + graph.shape([cut.part], sizes)[0]
            elif op is None or (op.outputs and op.outputs[0].shape == op.operands[0].shape):
                wanted = 0, total
            else:
                continue
            asked = starts[at], ends[at]
            found = slice(*scaled(asked, tuple(factors[2 * at :][:2]))).indices(total)
            for end, name in enumerate(("starts", "ends")):
                if found[end] != wanted[end]:
                    old = factors[2 * at + end]
                    factors[2 * at + end] = self._change(
                        path, name, at, asked[end], old, wanted[end]
                    )
        self._put_factors(path, factors)

    def _inputs(self, path: str) -> dict[str, Any]:
        """By slot, what a row holds or the wire that it reads."""
        wires = [_Wire(path, name) if name else None for name in self._reads[path]]
        inputs: dict[str, Any] = self._rows[path].by_slot(wires)
        return inputs

    def _writer(self, wire: _Wire) -> tuple[str, int]:
        """Raises LookupError for a value that comes from the model's input, or from a loop."""
        for scope in sorted(ancestors(wire.path), key=len, reverse=True):
            if (scope, wire.name) in self._writers:
                return self._writers[scope, wire.name]
        raise LookupError(wire)

    def _numbers(self, path: str, name: str) -> list[int]:
        """One of a row's inputs after the edit. It is empty if the row has none of that name."""
        value = self._value(self._inputs(path).get(name, ()))
        return [] if value is None else torch.as_tensor(value, device="cpu").flatten().tolist()

    def _value(self, source: Any) -> Any:
        if not isinstance(source, _Wire):
            return source
        path, number = self._writer(source)
        if path not in self._results:
            row = self._rows[path]
            if not isinstance(row, Operator) or row._modules or row._parameters:
                raise LookupError(path)
            if row.op_type in ("Shape", "Size") and self._reads[path]:
                shape = self._graph.shape(_input_axes(self._graph, path)["data"], self._sizes)
                inputs = [torch.empty(shape, device="meta")]
            else:
                inputs = [self._value(_Wire(path, v) if v else None) for v in self._reads[path]]
            result = row.forward(*inputs)
            self._results[path] = result if type(result) is tuple else (result,)
        return self._results[path][number]

    def _place(self, path: str, name: str, at: int) -> _Place | None:
        """The constant that a number of a row's input is, unless other rows read that too."""
        if not isinstance(source := self._inputs(path)[name], _Wire):
            return None if name in self._rows[path]._parameters else _Place(path, name, at)
        if self._readers[source.name] > 1:
            return None
        row = self._rows[writer := self._writer(source)[0]]
        if row.op_type == "Constant" and "value" in row.attributes:
            return _Place(writer, "value", at)
        if row.op_type in ("Constant", *_PASSING):
            return self._place(writer, row.slots()[0].name, at)
        for slot in self._inputs(writer) if row.op_type == "Concat" else ():
            if at < (count := len(self._numbers(writer, slot))):
                return self._place(writer, slot, at)
            at -= count
        return None
