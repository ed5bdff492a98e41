"""Works out the new size of every axis, given those that must change and those that cannot."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from workbench.editing.widths.axes import ONE, Axis, AxisGraph, Pin, Relation

# The search gives up after this many steps for each relation. Real models need one or two.
_ATTEMPTS_PER_RELATION = 50
CONTRADICTION = Pin("", "the sizes that are tied to it contradict each other")


class WidthConflict(Exception):
    """No sizes satisfy all the constraints. `pin` is the first obstacle that was found."""

    def __init__(self, pin: Pin) -> None:
        self.pin = pin


@dataclass
class _Attempt:
    """One branch of the search: the sizes so far, and the relations that remain to be checked."""

    sizes: dict[Axis, int]
    # The number of the relation that resized each axis. No other may resize it again.
    setters: dict[Axis, int]
    unchecked: set[int]


class Solver:
    """A backtracking search that repairs each broken relation, in the order of the pass.

    All sizes move in the same direction, so that no edit both adds and drops units.
    """

    def __init__(self, graph: AxisGraph) -> None:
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
        self._first_pin: Pin | None = None
        self._grows = True
        self._evenly: bool | None = None

    def solve(
        self, required: Mapping[Axis, int], *, prefer_even: bool | None = None
    ) -> dict[Axis, int]:
        """The new size of every axis that changes, by root, given the `required` sizes.

        `prefer_even` says whether to try first that equal parts stay equal. By default, each
        relation decides that for itself.
        """
        old, self._evenly = self._graph.sizes, prefer_even
        changes = {axis: size for axis, size in required.items() if size != old[axis]}
        self._first_pin, self._grows = None, all(size > old[axis] for axis, size in changes.items())
        if not self._grows and any(size > old[axis] for axis, size in changes.items()):
            raise WidthConflict(CONTRADICTION)
        for axis in changes.keys() & self.pins.keys():
            raise WidthConflict(self.pins[axis])
        unchecked = {number for axis in changes for number in self._touching[axis]}
        attempts = [_Attempt(changes, dict.fromkeys(required, -1), unchecked)]
        for _ in range(_ATTEMPTS_PER_RELATION * (len(self._relations) + 1)):
            if not attempts:
                break
            attempt = attempts[-1]
            if not attempt.unchecked:
                return attempt.sizes
            number = min(attempt.unchecked)
            attempt.unchecked.remove(number)
            if not self._holds(self._relations[number], attempt.sizes):
                attempts[-1:] = reversed(list(self._repaired(number, attempt)))
        raise WidthConflict(self._first_pin or CONTRADICTION)

    def _holds(self, relation: Relation, new: Mapping[Axis, int]) -> bool:
        """Whether it is true with these sizes. Only one factor of a product may change."""
        if relation.is_product and len(new.keys() & relation.parts) > 1:
            return False
        return self._total(relation, new) == self._size(relation.whole, new)

    def _size(self, axis: Axis, new: Mapping[Axis, int]) -> int:
        return new.get(axis, self._graph.sizes[axis])

    def _total(self, relation: Relation, new: Mapping[Axis, int]) -> int:
        sizes = [self._size(part, new) for part in relation.parts]
        return math.prod(sizes) if relation.is_product else sum(sizes)

    def _repaired(self, number: int, attempt: _Attempt) -> Iterator[_Attempt]:
        """The attempts that follow from each allowed repair of a relation, the likeliest first."""
        relation, is_repaired = self._relations[number], False
        for repair in self._repairs(relation, attempt.sizes):
            repair = {a: n for a, n in repair.items() if n != self._size(a, attempt.sizes)}
            if not all(self._may_resize(a, n, number, attempt) for a, n in repair.items()):
                continue
            if not self._holds(relation, sizes := attempt.sizes | repair):
                continue
            if pins := [self.pins[axis] for axis in repair if axis in self.pins]:
                self._first_pin = self._first_pin or pins[0]
            else:
                is_repaired = True
                touched = attempt.unchecked.union(*(self._touching[axis] for axis in repair))
                yield _Attempt(sizes, attempt.setters | dict.fromkeys(repair, number), touched)
        if not is_repaired and self._first_pin is None:
            self._first_pin = Pin(relation.path, self._describe(relation, attempt.sizes))

    def _may_resize(self, axis: Axis, size: int, number: int, attempt: _Attempt) -> bool:
        old = self._graph.sizes[axis]
        is_free = axis != ONE and attempt.setters.get(axis, number) == number
        return is_free and size > 0 and size != old and (size > old) == self._grows

    def _repairs(self, relation: Relation, new: Mapping[Axis, int]) -> Iterator[dict[Axis, int]]:
        """The changes of size that might make the relation true again, the likeliest first."""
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
        if relation.adjustable or relation.is_product:
            yield {relation.whole: total}
        for part in dict.fromkeys(map(self._graph.root, relation.adjustable)):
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
