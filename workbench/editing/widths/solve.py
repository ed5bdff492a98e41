"""Works out the new size of every axis, given those that must change and those that must not."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from workbench.editing.widths.axes import ONE, Axis, Graph, Pin, Relation

# Repairs to try for each relation before giving up. Real models need one or two.
_EFFORT = 50
CONTRADICTION = Pin("", "the sizes that are tied to it contradict each other")


class WidthConflict(Exception):
    """No sizes satisfy all ties. `pin` is the first obstacle that was met."""

    def __init__(self, pin: Pin) -> None:
        self.pin = pin


@dataclass
class _Attempt:
    sizes: dict[Axis, int]
    # The relation that gave each axis its new size. It alone may think again.
    setters: dict[Axis, int]
    unchecked: set[int]


class Solver:
    """Repairs the relations in the order in which they ran, and backs out of bad choices.

    All sizes move the same way as the first demand, so that no edit both adds and drops units.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        root = graph.root
        self._relations = [
            replace(r, whole=root(r.whole), parts=tuple(map(root, r.parts)))
            for r in graph.relations
        ]
        self._touching: dict[Axis, set[int]] = defaultdict(set)
        for number, relation in enumerate(self._relations):
            for axis in (relation.whole, *relation.parts):
                self._touching[axis].add(number)
        self.pins = {root(axis): pin for axis, pin in reversed(graph.pins)}
        self._obstacle: Pin | None = None
        self._grows = True
        self._evenly: bool | None = None

    def solve(self, demands: Mapping[Axis, int], *, evenly: bool | None = None) -> dict[Axis, int]:
        """The new sizes of the classes that change, by their roots.

        `evenly` says whether equal parts would rather stay equal. By default each relation knows.
        """
        old, self._evenly = self._graph.sizes, evenly
        changes = {axis: size for axis, size in demands.items() if size != old[axis]}
        self._obstacle, self._grows = None, all(size > old[axis] for axis, size in changes.items())
        if not self._grows and any(size > old[axis] for axis, size in changes.items()):
            raise WidthConflict(CONTRADICTION)
        for axis in changes.keys() & self.pins.keys():
            raise WidthConflict(self.pins[axis])
        unchecked = {number for axis in changes for number in self._touching[axis]}
        attempts = [_Attempt(changes, dict.fromkeys(demands, -1), unchecked)]
        for _ in range(_EFFORT * (len(self._relations) + 1)):
            if not attempts:
                break
            attempt = attempts[-1]
            if not attempt.unchecked:
                return attempt.sizes
            number = min(attempt.unchecked)
            attempt.unchecked.remove(number)
            if not self._holds(self._relations[number], attempt.sizes):
                attempts[-1:] = reversed(list(self._repaired(number, attempt)))
        raise WidthConflict(self._obstacle or CONTRADICTION)

    def _holds(self, relation: Relation, new: Mapping[Axis, int]) -> bool:
        if relation.is_product and len(new.keys() & relation.parts) > 1:
            return False
        return self._total(relation, new) == self._size(relation.whole, new)

    def _size(self, axis: Axis, new: Mapping[Axis, int]) -> int:
        return new.get(axis, self._graph.sizes[axis])

    def _total(self, relation: Relation, new: Mapping[Axis, int]) -> int:
        sizes = [self._size(part, new) for part in relation.parts]
        return math.prod(sizes) if relation.is_product else sum(sizes)

    def _repaired(self, number: int, attempt: _Attempt) -> Iterator[_Attempt]:
        relation, is_repaired = self._relations[number], False
        for repair in self._repairs(relation, attempt.sizes):
            repair = {a: n for a, n in repair.items() if n != self._size(a, attempt.sizes)}
            if not all(self._is_open(a, n, number, attempt) for a, n in repair.items()):
                continue
            if not self._holds(relation, sizes := attempt.sizes | repair):
                continue
            if pins := [self.pins[axis] for axis in repair if axis in self.pins]:
                self._obstacle = self._obstacle or pins[0]
            else:
                is_repaired = True
                touched = attempt.unchecked.union(*(self._touching[axis] for axis in repair))
                yield _Attempt(sizes, attempt.setters | dict.fromkeys(repair, number), touched)
        if not is_repaired and self._obstacle is None:
            self._obstacle = Pin(relation.path, self._describe(relation, attempt.sizes))

    def _is_open(self, axis: Axis, size: int, number: int, attempt: _Attempt) -> bool:
        old = self._graph.sizes[axis]
        is_free = axis != ONE and attempt.setters.get(axis, number) == number
        return is_free and size > 0 and size != old and (size > old) == self._grows

    def _repairs(self, relation: Relation, new: Mapping[Axis, int]) -> Iterator[dict[Axis, int]]:
        whole, total = self._size(relation.whole, new), self._total(relation, new)
        even = []
        if not relation.is_product and len({self._graph.sizes[p] for p in relation.parts}) == 1:
            count = len(relation.parts)
            moved = [new[part] for part in relation.parts if part in new]
            each = whole // count if relation.whole in new and not moved else max(moved, default=0)
            even = [{**dict.fromkeys(relation.parts, each), relation.whole: each * count}]
        if relation.even if self._evenly is None else self._evenly:
            yield from even
            even = []
        if relation.takers or relation.is_product:
            yield {relation.whole: total}
        for part in dict.fromkeys(map(self._graph.root, relation.takers)):
            size = self._size(part, new)
            if not relation.is_product:
                yield {part: size + (whole - total) // relation.parts.count(part)}
            elif total:
                yield {part: size * whole // total}
        yield from even

    def _describe(self, relation: Relation, new: Mapping[Axis, int]) -> str:
        whole, sizes = self._size(relation.whole, new), self._graph.sizes
        sign = "×" if relation.is_product else " + "
        layout = sign.join(str(sizes[part]) for part in relation.parts if sizes[part])
        return f"it splits {sizes[relation.whole]} as {layout}, and {whole} does not split that way"
