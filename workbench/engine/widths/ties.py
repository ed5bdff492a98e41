"""A model's graph of ties, with the rows that hold its tensors."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from workbench.engine.read import BASE_ATTRIBUTES
from workbench.engine.trace import Trace
from workbench.engine.widths import layers, layouts, losses, products, recurrent, slices  # noqa: F401
from workbench.engine.widths.graph import Axes, Axis, Graph, Pin
from workbench.engine.widths.rules import add_operation

Sizes = Mapping[Axis, int]


class Holder(NamedTuple):
    path: str
    module: nn.Module
    store: dict[str, Any]
    name: str


class Ties(Graph):
    """The ties that passes of one model show, in one mode or both."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.traces: list[Trace] = []
        self._changed: tuple[Sizes, list[tuple[Tensor, Axes]]] = {}, []
        self.modules = dict(trace.rows)
        self.holders: dict[int, list[Holder]] = defaultdict(list)
        for path, module in {id(m): (p, m) for p, m in reversed(trace.rows)}.values():
            attributes = vars(module)
            for store, names in (
                (module._parameters, module._parameters),
                (module._buffers, module._buffers),
                (attributes, sorted(attributes.keys() - BASE_ATTRIBUTES)),
            ):
                for name in names:
                    if issubclass(type(value := store[name]), Tensor):
                        self.holders[id(value)].append(Holder(path, module, store, name))
        self.add(trace)

    def add(self, trace: Trace) -> None:
        self.traces.append(trace)
        self.activations.update(trace.given)
        for op in trace.ops:
            add_operation(self, op)
        for value in trace.given:
            self.pins += [
                (axis, Pin("", "that size comes from the example")) for axis in self[value]
            ]
        for key, (_, axes) in self.tensors.items():
            if key in self.holders and _is_unsaved(self.holders[key][0]):
                self.ordered += axes  # No state_dict would say which of its values were kept.
            elif key not in self.holders:
                cause = "it uses a tensor of that size which no row holds"
                self.pins += [(axis, Pin(self.first_users[key], cause)) for axis in axes]

    def unused(self) -> Iterator[Tensor]:
        for key, (holder, *_) in self.holders.items():
            if key not in self.tensors and not is_lazy(tensor := holder.store[holder.name]):
                yield tensor

    def shape(self, axes: Axes, sizes: Sizes) -> tuple[int, ...]:
        """The sizes of the axes after an edit."""
        return tuple(sizes.get(self.root(axis), self.sizes[axis]) for axis in axes)

    def changed_tensors(self, sizes: Sizes) -> list[tuple[Tensor, Axes]]:
        if self._changed[0] is not sizes:
            changed = {axis for axis in range(len(self.sizes)) if self.root(axis) in sizes}
            tensors = (pair for pair in self.tensors.values() if not changed.isdisjoint(pair[1]))
            self._changed = sizes, [pair for pair in tensors if not is_lazy(pair[0])]
        return self._changed[1]

    def moves(self, sizes: Sizes) -> dict[int, list[int]]:
        """For each old size that changes somewhere, what it becomes."""
        found: dict[int, list[int]] = defaultdict(list)
        for axis, size in sizes.items():
            if size not in found[self.sizes[axis]]:
                found[self.sizes[axis]].append(size)
        return dict(found)


def _is_unsaved(holder: Holder) -> bool:
    module = holder.module
    return holder.store is vars(module) or holder.name in module._non_persistent_buffers_set
