"""Chooses which units go, or where new ones come, so that all tied axes agree."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from workbench.editing.widths.axes import Axis, Graph, Relation

Indices = NDArray[np.intp]


@dataclass(frozen=True)
class Choice:
    # By class: the positions, at the larger of its two sizes, of the units that both sizes have.
    common: dict[Axis, Indices]
    # Rows where no choice keeps every unit on its old route.
    scrambled: list[str]


class Units:
    """All units of the changed classes, at their larger sizes, in groups that come and go together.

    Widening is narrowing backwards: the new units are the ones that the wide model would lose.
    """

    def __init__(self, graph: Graph, new: Mapping[Axis, int]) -> None:
        self._graph = graph
        self._sizes = {axis: max(size, graph.sizes[axis]) for axis, size in new.items()}
        self._excess = {axis: abs(size - graph.sizes[axis]) for axis, size in new.items()}
        *starts, self._count = np.cumsum([0, *self._sizes.values()])
        self._starts = dict(zip(self._sizes, starts, strict=True))
        self._relations = [r for r in graph.relations if graph.root(r.whole) in new]
        self.groups = self._connect()

    def of(self, axis: Axis) -> Indices:
        """The numbers of a class's units. Those of a class that does not change are all one."""
        axis = self._graph.root(axis)
        if axis not in self._starts:
            return np.full(self._graph.sizes[axis], self._count)
        return np.arange(self._starts[axis], self._starts[axis] + self._sizes[axis], dtype=np.intp)

    def _links(self, relation: Relation) -> Indices:
        """For each unit of the whole, the part's unit that it is."""
        parts = [self.of(part) for part in relation.parts]
        if not relation.is_product:
            return np.concatenate(parts)
        at = next(
            i for i, part in enumerate(relation.parts) if self._graph.root(part) in self._sizes
        )
        coordinates = np.unravel_index(
            np.arange(len(self.of(relation.whole))), list(map(len, parts))
        )
        return parts[at][coordinates[at]]

    def _connect(self) -> Indices:
        """Each unit's group, as the lowest number in it."""
        groups = np.arange(self._count + 1)
        if not self._relations:
            return groups
        one = np.concatenate([self.of(relation.whole) for relation in self._relations])
        other = np.concatenate([self._links(relation) for relation in self._relations])
        while (apart := groups[one] != groups[other]).any():
            pairs = groups[one[apart]], groups[other[apart]]
            np.minimum.at(groups, np.maximum(*pairs), np.minimum(*pairs))
            while ((higher := groups[groups]) != groups).any():
                groups = higher
        return groups

    def choose(self, worth: NDArray[np.float64] | None = None) -> Choice:
        """Leave out the groups of least `worth`. Of equals, the last go first."""
        values = [0.0] * len(self.groups) if worth is None else worth.tolist()
        shares: dict[int, dict[Axis, int]] = defaultdict(dict)
        for axis in self._sizes:
            for group, count in Counter(self.groups[self.of(axis)].tolist()).items():
                shares[group][axis] = count
        shares.pop(int(self.groups[-1]), None)
        left, is_out = dict(self._excess), np.zeros(len(self.groups), bool)
        # Groups that reach many classes go first, while there is still room for them.
        for group in sorted(shares, key=lambda group: (-len(shares[group]), values[group], -group)):
            if all(left[axis] >= count for axis, count in shares[group].items()):
                is_out[group] = True
                for axis, count in shares[group].items():
                    left[axis] -= count
                if not any(left.values()):
                    break
        is_common = ~is_out[self.groups]
        for axis in filter(left.get, left):
            units = self.of(axis)
            is_common[units[is_common[units]][-left[axis] :]] = False
        scrambled = [
            relation.path
            for relation in (self._relations if any(left.values()) else ())
            if (is_common[self.of(relation.whole)] != is_common[self._links(relation)]).any()
        ]
        return Choice({a: np.flatnonzero(is_common[self.of(a)]) for a in self._sizes}, scrambled)
