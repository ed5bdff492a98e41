"""The graph of a model's axes, together with the modules that hold its tensors."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from workbench.analysis.spans import CallSpan
from workbench.analysis.trace import Trace
from workbench.catalog.onnx.control import WithGraphs
from workbench.catalog.onnx.operator import Operator
from workbench.catalog.onnx.weights import Quantised, quantised_weights
from workbench.catalog.registry import kind_of
from workbench.conventions import TENSOR_CACHE
from workbench.editing.widths.axes import Axes, Axis, AxisGraph, Pin
from workbench.editing.widths.classes import ClassCount, find_class_counts
from workbench.editing.widths.heads import Attention, find_attentions
from workbench.editing.widths.rules.registry import add_operation
from workbench.execution.ops import Op
from workbench.model.forward_source import forward_uses

# The new size of each axis that changes, by its root.
Sizes = Mapping[Axis, int]


class TensorLocation(NamedTuple):
    """One place where a module keeps a tensor, as `store[name]`."""

    path: str
    module: nn.Module
    store: dict[str, Any]
    name: str


class DependencyGraph(AxisGraph):
    """The axes of one or two traced passes of a model: in its current mode, and in the other one.

    `modules` has the model's modules by path, and `holders` the places of each tensor by its id.
    """

    def __init__(self, trace: Trace, *, is_partial: bool = False) -> None:
        """A partial graph starts without operations. The caller adds those that it needs."""
        super().__init__()
        self.is_partial = is_partial
        self.traces: list[Trace] = []
        self.modules = dict(trace.rows)
        self.holders = _holders(trace)
        self._operators = {p: row for p, row in trace.rows if isinstance(row, Operator)}
        # The tensors of each ONNX operator before the edit, and by id those that are quantised.
        self.held = {path: row._parameters | row._buffers for path, row in self._operators.items()}
        self.quantised: dict[int, Quantised] = {
            id(weight.codes): weight
            for row in self._operators.values()
            for weight in quantised_weights(row.op_type, row.attributes, row._buffers)
        }
        self._unused = dict(self.holders)
        self._changed: tuple[Sizes, list[tuple[Tensor, Axes]]] = {}, []
        self.add(trace)

    def add(self, trace: Trace) -> None:
        """Add another pass of the same model."""
        self.traces.append(trace)
        self.is_real = trace.kind != "fake"
        self.activations.update(trace.inputs)
        used = {id(value.source) for op in trace.ops if op.outputs for value in op.operands}
        self._unused = {key: places for key, places in self._unused.items() if key not in used}
        if not self.is_partial:
            for op in trace.ops:
                add_operation(self, op)
            self.pin_external_tensors(trace)

    def pin_external_tensors(self, trace: Trace) -> None:
        """Pin the axes of the model's inputs, and of tensors that no module holds."""
        for value in trace.inputs:
            self.pins += [(a, Pin("", "that size comes from the example")) for a in self[value]]
        given = {id(value.source) for value in trace.inputs}
        for key, (_, axes) in self.tensors.items():
            if key in self.holders and _is_unsaved(self.holders[key][0]):
                self.ordered += axes  # A checkpoint could not say which units were kept.
            elif key not in self.holders and key not in given and key not in self._cached:
                cause = "it uses a tensor of that size which no row holds"
                self.pins += [(axis, Pin(self.first_users[key], cause)) for axis in axes]

    @cached_property
    def _cached(self) -> set[int]:
        """The ids of tensors in the modules' caches, which an edit empties."""
        caches = (cache for module in self.modules.values() for cache in caches_of(module).values())
        return {id(tensor) for cache in caches for tensor in cache.values()}

    @cached_property
    def attentions(self) -> list[Attention]:
        """The attentions whose heads can be dropped or added. Read it once the graph is complete.

        A kind, such as torch's own attention, has as many units in its heads as in its input.
        """
        found: dict[object, Attention] = {}
        for each in find_attentions(self):
            if isinstance(module := self.modules[each.path], Operator):
                # A graph has a row for each of the two products. The first stands for both.
                first = found.setdefault(each.heads, each)
                sizes = tuple(dict.fromkeys(first.head_sizes + each.head_sizes))
                found[each.heads] = first._replace(head_sizes=sizes)
            elif not kind_of(type(module)):
                found[each] = each
        return list(found.values())

    @cached_property
    def spans(self) -> dict[str, CallSpan]:
        """The first call of each row in the first pass that has one."""
        spans = (span for trace in reversed(self.traces) for span in reversed(trace.spans))
        return {span.call.path: span for span in spans}

    def ops_of(self, path: str) -> list[Op]:
        """The operations of that call."""
        if not ((span := self.spans.get(path)) and span.ends):
            return []
        trace = self.traces[0] if id(span) in self._first_spans else self.traces[-1]
        return trace.ops[span.first_op : span.ends[0]]

    @cached_property
    def _first_spans(self) -> set[int]:
        return set(map(id, self.traces[0].spans))

    def operators(self, *op_types: str) -> list[str]:
        """The paths of the ONNX operators of these types."""
        return [path for path, row in self._operators.items() if row.op_type in op_types]

    def is_weight(self, tensor: Tensor) -> bool:
        """Whether it is a parameter, or would be one if it were not quantised."""
        return isinstance(tensor, nn.Parameter) or id(tensor) in self.quantised

    @cached_property
    def class_counts(self) -> list[ClassCount]:
        """The axes that count classes. Read it once the graph is complete."""
        return [] if self.is_partial else list(find_class_counts(self, self.modules))

    @property
    def head_axes(self) -> set[Axis]:
        return {axis for each in self.attentions for axis in each.heads + each.key_heads}

    @property
    def head_size_axes(self) -> set[Axis]:
        return {axis for each in self.attentions for axis in each.head_sizes}

    def unused(self) -> Iterator[Tensor]:
        """The tensors that no operation used, and that are not tied to any that one did."""
        for key, (holder, *_) in self._unused.items():
            if key not in self.tensors and not is_lazy(tensor := holder.store[holder.name]):
                yield tensor

    def has_other_mode(self) -> bool:
        """Whether switching between train and eval may run other code, such as a second head."""
        ifs = (row for row in self._operators.values() if isinstance(row, WithGraphs))
        if any(row.branches_on_weights() for row in ifs):
            return True
        classes = set(map(type, self.modules.values()))
        own_code = (cls for cls in classes if not cls.__module__.startswith("torch.nn."))
        return any(forward_uses(cls, "training") for cls in own_code) or any(
            isinstance(tensor, nn.Parameter) for tensor in self.unused()
        )

    def axes_of(self, tensor: Tensor | None) -> Axes:
        """The tensor's axes, or () if it is not in the graph."""
        return self.tensors[id(tensor)][1] if id(tensor) in self.tensors else ()

    def shape(self, axes: Iterable[Axis], sizes: Sizes) -> tuple[int, ...]:
        """The sizes of the axes after an edit."""
        return tuple(sizes.get(self.root(axis), self.sizes[axis]) for axis in axes)

    def changed_tensors(self, sizes: Sizes) -> list[tuple[Tensor, Axes]]:
        """The tensors that these sizes would resize, with their axes."""
        if self._changed[0] is not sizes:
            changed = {axis for axis in range(len(self.sizes)) if self.root(axis) in sizes}
            tensors = (pair for pair in self.tensors.values() if not changed.isdisjoint(pair[1]))
            found = [pair for pair in tensors if not is_lazy(pair[0])]
            # Sorted by row, so that random initial values do not depend on how the graph was built.
            found.sort(key=lambda t: [h.path + h.name for h in self.holders.get(id(t[0]), ())])
            self._changed = sizes, found
        return self._changed[1]

    def changed_rows(self, sizes: Sizes) -> list[str]:
        """The paths of the rows that hold a resized tensor."""
        tensors = self.changed_tensors(sizes)
        return sorted({holder.path for tensor, _ in tensors for holder in self.holders[id(tensor)]})

    def size_changes(self, sizes: Sizes) -> dict[int, list[int]]:
        """For each old size that changes somewhere, the sizes that it becomes."""
        found: dict[int, list[int]] = defaultdict(list)
        for axis, size in sizes.items():
            if size not in found[self.sizes[axis]]:
                found[self.sizes[axis]].append(size)
        return dict(found)


def caches_of(module: nn.Module) -> dict[str, dict[Any, Tensor]]:
    """The dicts, by name, in which a module keeps tensors that it can compute again."""
    dicts = ((name, value) for name, value in vars(module).items() if type(value) is dict)
    named = ((name, cache) for name, cache in dicts if TENSOR_CACHE.fullmatch(name))
    return {n: cache for n, cache in named if all(isinstance(t, Tensor) for t in cache.values())}


def _holders(trace: Trace) -> dict[int, list[TensorLocation]]:
    """The places where each tensor is kept, by the tensor's id."""
    holders: dict[int, list[TensorLocation]] = defaultdict(list)
    paths = {module: path for path, module in reversed(trace.rows)}
    # Most models keep no tensor as a plain attribute, which their types show quickly.
    types = set(map(type, chain.from_iterable(map(dict.values, map(vars, paths)))))
    has_plain_tensors = any(issubclass(cls, Tensor) for cls in types)
    for module, path in paths.items():
        stores: list[dict[str, Any]] = [module._parameters, module._buffers]
        for store in filter(None, [*stores, vars(module)] if has_plain_tensors else stores):
            for name, value in store.items():
                if value is not None and issubclass(type(value), Tensor):
                    holders[id(value)].append(TensorLocation(path, module, store, name))
    return holders


def _is_unsaved(holder: TensorLocation) -> bool:
    """Whether the tensor is left out of the `state_dict`."""
    module = holder.module
    return holder.store is vars(module) or holder.name in module._non_persistent_buffers_set
