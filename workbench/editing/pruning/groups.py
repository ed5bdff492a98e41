"""Lists the widths of a model that can be narrowed while its inputs and outputs stay."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from workbench.editing.widths.axes import Axis, Role
from workbench.editing.widths.change import WidthSearch
from workbench.editing.widths.dependencies import DependencyGraph, Sizes
from workbench.editing.widths.solve import Solver, WidthConflict
from workbench.editing.widths.trial import WidthEdit
from workbench.editing.widths.units import UnitGroups
from workbench.model import interrupts
from workbench.model.writes import tentatively
from workbench.rows.row import is_within

Unit = Literal["heads", "channels", "features"]


@dataclass(frozen=True, eq=False)
class Group:
    """A width with all that is tied to it. It is narrowed in whole steps."""

    # The attention, or the first of the rows that write the units.
    path: str
    unit: Unit
    axis: Axis
    # By root, the units that each axis loses with one step.
    step: Mapping[Axis, int]
    # The axis whose size is kept to round numbers. Of a fused gate and value, it is one half.
    rounded: Axis
    # Whether it is a residual stream with norms across it, as a transformer's hidden size is.
    is_hidden_size: bool


def sizes_after(graph: DependencyGraph, steps: Mapping[Group, int]) -> dict[Axis, int]:
    """The new sizes, by root. The steps of groups that are concatenated add up."""
    sizes: dict[Axis, int] = {}
    for group, count in steps.items():
        for axis, lost in group.step.items() if count else ():
            sizes[axis] = sizes.get(axis, graph.sizes[axis]) - count * lost
    return sizes


def find_groups(graph: DependencyGraph, paths: Sequence[str]) -> list[Group]:
    """The groups that the rows in and below `paths` write, in the order of the table."""
    finder, found = _Finder(graph, paths), list[Group]()
    covered: set[Axis] = set()
    for path, unit, axis in finder.candidates():
        if axis not in covered and (group := finder.group(path, unit, axis)):
            found.append(group)
            covered.update(group.step)
        interrupts.raise_pending()
    order = {path: at for at, path in enumerate(graph.modules)}
    return sorted(found, key=lambda group: order[group.path])


class Trial(NamedTuple):
    """The groups that the model runs with, one step of them all, and what stops the others."""

    working: list[Group]
    # It has been taken back.
    edit: WidthEdit | None
    refused: dict[Group, str]


def working_groups(graph: DependencyGraph, example: Any, groups: Sequence[Group]) -> Trial:
    working: list[Group] = []
    trial, refused, pending = None, {}, [list(groups)]
    # Usually all of them work, so bisect.
    while pending and (tried := pending.pop()):
        sizes = sizes_after(graph, dict.fromkeys([*working, *tried], 1))
        try:
            with tentatively():
                edit = WidthSearch(graph, example, {}).resize(sizes)
            is_as_asked = edit.sizes == sizes and not edit.transfer.choice.scrambled
            cause = "" if is_as_asked else "its forward ties it to other sizes"
        except WidthConflict as conflict:
            cause = conflict.pin.cause
        if not cause:
            working, trial = [*working, *tried], edit
        elif half := len(tried) // 2:
            pending += [tried[half:], tried[:half]]
        else:
            refused[tried[0]] = cause
        interrupts.raise_pending()
    return Trial(working, trial, refused)


class _Finder:
    """Works out the smallest step by which an axis can be narrowed. All its axes are roots."""

    def __init__(self, graph: DependencyGraph, paths: Sequence[str]) -> None:
        self._graph, self._paths, self._solver = graph, paths, Solver(graph)
        self._roles: dict[Role, set[Axis]] = defaultdict(set)
        for axis, role in graph.roles:
            self._roles[role].add(graph.root(axis))
        # By axis, the rows that write it, each with the rank of its weight.
        self._writers: dict[Axis, dict[str, int]] = defaultdict(dict)
        written = {axis for axis, role in graph.roles if role is Role.WRITES}
        written = written.union(*map(graph.upstream, written))
        for tensor, axes in graph.tensors.values():
            if graph.is_weight(tensor) and tensor.ndim > 1:
                for holder in graph.holders.get(id(tensor), ()):
                    for axis in written.intersection(axes):
                        self._writers[graph.root(axis)][holder.path] = tensor.ndim
        outputs = [axis for trace in graph.traces for v in trace.results for axis in graph[v]]
        # The heads of a returned key-value cache are the model's own business.
        self._heads = graph.head_axes
        self._fixed = {*map(graph.root, outputs)} - self._heads
        self._fixed |= {*map(graph.root, graph.ordered), *self._roles[Role.INDEXED]}
        self._fixed |= graph.head_size_axes
        self._streams = set(map(graph.root, graph.residual_axes)) - self._heads
        cutting = set(graph.operators("Slice", "Split"))
        self._halves = [r.parts for r in graph.relations if r.even and r.path in cutting]
        self._mixed = {graph.root(axis) for axis, _ in graph.mixed_axes}

    def candidates(self) -> Iterator[tuple[str, Unit, Axis]]:
        for attention in self._graph.attentions:
            yield attention.path, "heads", attention.heads[-1]
        for axis, writers in self._writers.items():
            path, rank = next(iter(writers.items()))
            yield path, "channels" if rank > 2 else "features", axis

    def group(self, path: str, unit: Unit, axis: Axis) -> Group | None:
        old = self._graph.sizes
        fixed = self._fixed if unit == "heads" else self._fixed | self._heads
        if axis in fixed or not (sizes := self._smallest_step(axis, fixed)):
            return None
        writers = [path for each in sizes for path in self._writers.get(each, ())]
        is_chosen = [any(is_within(row, path) for path in self._paths) for row in writers]
        is_stream = unit != "heads" and not self._streams.isdisjoint(sizes)
        # Many rows add to a stream, and naming one of them does not put the stream up for pruning.
        if not (all if is_stream else any)(is_chosen) or self._roles[Role.READS].isdisjoint(sizes):
            return None
        ends = sizes.keys() & (self._roles[Role.READS] | self._roles[Role.WRITES])
        step = {each: old[each] - size for each, size in sizes.items()}
        is_hidden_size = is_stream and not self._mixed.isdisjoint(sizes)
        return Group(path, unit, axis, step, min(ends, key=old.__getitem__), is_hidden_size)

    def _smallest_step(self, axis: Axis, fixed: set[Axis]) -> Sizes | None:
        size, uneven = self._graph.sizes[axis], None
        for step in (n for n in range(1, size // 2 + 1) if size % n == 0):
            for prefer_even in (None, True):
                with suppress(WidthConflict):
                    required = {axis: size - step}
                    sizes = self._solver.solve(required, prefer_even=prefer_even, whole_heads=True)
                    if fixed.isdisjoint(sizes) and not self._scrambles(sizes):
                        if self._keeps_halves(sizes):
                            return sizes
                        uneven = uneven or sizes
        return uneven

    def _keeps_halves(self, sizes: Sizes) -> bool:
        """A graph may compute its halves so that they can differ by one unit, but by no more."""
        return all(len({*self._graph.shape(parts, sizes)}) == 1 for parts in self._halves)

    def _scrambles(self, sizes: Sizes) -> bool:
        return len(sizes) > 1 and bool(UnitGroups(self._graph, sizes).choose().scrambled)
