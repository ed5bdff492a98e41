"""Finds the axes that count a detector's classes, which its heads pack with anchors and boxes."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import nn

from workbench import conventions
from workbench.editing.widths.axes import Axis, AxisGraph, Role, Splits

# What an anchor may have beside its classes: nothing, a background, a box, or a box and a score.
_EXTRAS = (0, 1, 4, 5)


class ClassCount(NamedTuple):
    """A root axis whose size is the number of classes plus `extra`, in the row at `path`."""

    path: str
    # The row's attribute that holds the number of classes, if it has one.
    name: str | None
    axis: Axis
    extra: int


def find_class_counts(graph: AxisGraph, modules: Mapping[str, nn.Module]) -> Iterator[ClassCount]:
    """The outputs that match a stored number of classes, and those of heads with usual names."""
    outputs: _Outputs | None = None
    heads = dict.fromkeys(conventions.CLASS_HEADS, 0) | dict.fromkeys(
        conventions.NO_OBJECT_HEADS, 1
    )
    for path, module in modules.items():
        store, extra = vars(module), heads.get(path.rpartition(".")[2])
        names = [name for name in conventions.DETECTOR_CLASSES if type(store.get(name)) is int]
        if extra is None and (not names or conventions.BOX_HEAD.fullmatch(type(module).__name__)):
            continue
        outputs = outputs or _Outputs(graph)
        widths = outputs.of(module)
        if extra is not None:
            yield from (ClassCount(path, None, axis, extra) for axis in widths)
        for name in names:
            matches = outputs.matching(widths, store[name])
            yield from (ClassCount(path, name, a, graph.sizes[a] - store[name]) for a in matches)


class _Outputs:
    """The widths that layers write and that no layer reads, even in part."""

    def __init__(self, graph: AxisGraph) -> None:
        self._graph, self._splits = graph, Splits(graph)
        self._read, self._written = (
            {graph.root(axis) for axis, other in graph.roles if other is role}
            for role in (Role.READS, Role.WRITES)
        )

    def of(self, module: nn.Module) -> list[Axis]:
        known = (self._graph.tensors.get(id(weight)) for weight in module.parameters())
        roots = {self._graph.root(axis) for _, axes in filter(None, known) for axis in axes}
        written = sorted(roots & self._written)
        return [axis for axis in written if self._read.isdisjoint([axis, *self._factors(axis)])]

    def matching(self, widths: list[Axis], count: int) -> list[Axis]:
        """The widths, or the factors of widths, that best fit a number of classes."""
        for extra in _EXTRAS:
            found = []
            for width in widths:
                # Among equal factors, the anchors come first and the classes last.
                axes = self._factors(width) or ([] if extra else [width])
                found += [axis for axis in axes if self._graph.sizes[axis] == count + extra][-1:]
            if found:
                return list(dict.fromkeys(found))
        return []

    def _factors(self, axis: Axis) -> list[Axis]:
        return [part for parts in self._splits.products(axis)[:1] for part in parts]
