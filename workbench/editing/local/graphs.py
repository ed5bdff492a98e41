"""The stand-in for a graph, whose hidden rows give and take values by name."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress, count
from operator import itemgetter, not_
from typing import Any

from torch import nn

from workbench.catalog.graph import Graph, Names, Wiring
from workbench.catalog.onnx.operator import Operator
from workbench.catalog.onnx.program import OperatorGraph
from workbench.editing.local.stand_ins import StandIn
from workbench.editing.local.windows import Window
from workbench.editing.model_index import ModelIndex, OutsideSubmodel
from workbench.execution.fake import TensorMeta
from workbench.model.writes import ChildSwap, SetClass, Swap, Write
from workbench.rows.gaps import Gap, HiddenRows

# The positions in an entry of a graph's wiring.
_READS, _WRITES, _CAPTURES = 1, 2, 3


class GraphGap(Gap):
    """It reads the values that hidden rows read, and writes none."""

    def forward(self, *values: Any) -> tuple[()]:
        return ()


class GraphStandIn(StandIn):
    """A graph of the shown rows. Its inputs are the values that they get from the hidden ones.

    Attributes:
        handed_on: The values of shown rows that hidden rows read.
    """

    real: Graph
    module: Graph

    def __init__(self, real: Graph, shown: Mapping[str, nn.Module]) -> None:
        super().__init__(real, shown)
        self._wiring, graph = real.wiring, self.module
        if list(map(itemgetter(0), real.wiring)) != self._names:
            raise OutsideSubmodel  # Other code has added or removed a child.
        own = {name: real.wiring[self._names.index(name)] for name in shown}
        made = {value for _, _, writes, _ in own.values() for value in writes if value}
        read = (value for _, reads, _, _ in own.values() for value in reads)
        self._made, self._readers = made, self._hidden_readers(made, own)
        wanted = (
            value for at in self._readers for value in (*real.wiring[at][1], *real.wiring[at][3])
        )
        self.handed_on = tuple(dict.fromkeys(filter(made.__contains__, wanted)))
        graph.inputs = tuple(dict.fromkeys(value for value in read if value and value not in made))
        graph.outputs = tuple(filter(made.__contains__, real.outputs))
        gaps = [name for name, child in graph._modules.items() if isinstance(child, Gap)]
        own |= {name: (name, self.handed_on * (name == gaps[-1]), (), ()) for name in gaps}
        graph.wiring = self._last_wiring = tuple(own[name] for name in graph._modules)
        self._ends = graph.inputs, graph.outputs

    def _hidden_readers(self, values: set[str], shown: Mapping[str, object]) -> list[int]:
        readers = {*self._naming(values, _READS), *self._naming(values, _CAPTURES)}
        return [at for at in sorted(readers) if self._names[at] not in shown]

    def _naming(self, values: set[str], side: int) -> Iterator[int]:
        """The positions of the rows that have any of the values on that side of their wiring."""
        are_apart = map(values.isdisjoint, map(itemgetter(side), self._wiring))
        return compress(count(), map(not_, are_apart))

    def _container(self, real: nn.Module) -> nn.Module:
        return Graph()

    def _gap(self, hidden: HiddenRows) -> Gap:
        return GraphGap(hidden)

    def _is_list(self) -> bool:
        return True

    def own_stores(self) -> list[int]:
        return [*super().own_stores(), id(vars(self.module))]

    def real_stores(self) -> list[int]:
        return [*super().real_stores(), id(vars(self.real)), id(self.real)]

    def writes(self) -> list[Write]:
        real, graph, writes = self.real, self.module, super().writes()
        if (graph.inputs, graph.outputs) != self._ends:
            raise OutsideSubmodel
        if graph.wiring != self._last_wiring:
            self._last_wiring = graph.wiring
            swaps = (write for write in writes if isinstance(write, ChildSwap))
            names = next((swap.wanted for swap in swaps), real._modules)
            entries = self._entries()
            sides = (map(itemgetter(side), entries) for side in (_READS, _WRITES, _CAPTURES))
            wiring = tuple(zip(names, *sides, strict=True))
            writes.append(Swap(vars(real), vars(real) | {"wiring": wiring}))
        if writes and (cls := self._class()) is not type(real):
            writes.append(SetClass(real, cls))
        return writes

    def _entries(self) -> Wiring:
        """The wiring of all rows as they are now, apart from their names."""
        graph, wiring = self.module, list(self._wiring)
        gaps = [entry for entry in graph.wiring if isinstance(graph._modules[entry[0]], Gap)]
        pairs = zip(self.handed_on, gaps[-1][1] if gaps else (), strict=True)
        renamed = {old: new for old, new in pairs if old != new}
        for at in self._readers:
            name, reads, writes, outer = wiring[at]
            if not renamed.keys().isdisjoint(reads + outer):
                if outer or isinstance(self._slots[at], Graph):  # It names them within itself.
                    raise OutsideSubmodel
                wiring[at] = (
                    name,
                    tuple(renamed.get(value, value) for value in reads),
                    writes,
                    outer,
                )
        self._require_no_hidden_say()
        entries: list[tuple[str, Names, Names, Names]] = []
        for entry in graph.wiring:
            gap = graph._modules[entry[0]]
            entries += wiring[gap.hidden.span] if isinstance(gap, Gap) else [entry]
        return tuple(entries)

    def _require_no_hidden_say(self) -> None:
        """A hidden row may have a new value's name, or be a constant, which no splice uses."""
        graph = self.module
        new = {value for _, _, writes, _ in graph.wiring for value in writes if value} - self._made
        watched = new.union(graph.inputs)
        makers = (self._wiring[at] for at in self._naming(watched, _WRITES))
        has_say = any(not reads or not new.isdisjoint(writes) for _, reads, writes, _ in makers)
        if has_say or not new.isdisjoint(self.real.inputs):
            raise OutsideSubmodel

    def _class(self) -> type[Graph]:
        def is_flat(row: nn.Module | None) -> bool:
            return isinstance(row, Operator) and not row._modules

        are_hidden_flat = isinstance(self.real, OperatorGraph)
        for child in self.module._modules.values():
            if not isinstance(child, Gap):
                rows = [child]
            else:
                rows = [] if are_hidden_flat else child.hidden.modules
            if not all(map(is_flat, rows)):
                return Graph
        return OperatorGraph


def value_metas(index: ModelIndex, windows: Sequence[Window]) -> dict[str, TensorMeta]:
    """By name, the values that a graph's windows read or write, where they are known."""
    return {name: meta for window in windows for name, meta in _metas(index, window) if meta}


def _metas(index: ModelIndex, window: Window) -> Iterator[tuple[str, TensorMeta | None]]:
    for top in window.tops(index):
        options = index.rows[top].options
        yield from zip(options["inputs"], index.facts.given[top] or (), strict=False)
        if len(options["outputs"]) == 1:
            yield options["outputs"][0], index.facts.gives[top]
