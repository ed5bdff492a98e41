"""Finds the windows of an index that some writes have just changed, without reading the rest."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, repeat
from operator import is_, itemgetter

import numpy as np
from torch import nn

from workbench.catalog.graph import Wiring
from workbench.catalog.registry import kind_of
from workbench.editing.local.stand_ins import is_misnumbered, numbers
from workbench.editing.local.windows import (
    BRANCH,
    MAX_WINDOWS,
    REACH,
    Window,
    can_stand_in,
    is_chain,
    is_graph,
    is_list,
    is_separable,
    merged,
    top_of,
    with_neighbours,
)
from workbench.editing.model_index import ModelIndex, OutsideSubmodel
from workbench.execution.calls import module_paths
from workbench.model.read import unwrap
from workbench.model.writes import Swap, Write
from workbench.rows.row import join


@dataclass(frozen=True)
class Piece:
    """A window of the index, and the rows that the model has there now."""

    window: Window
    # Their paths below the window's parent, and their modules.
    rows: list[tuple[str, nn.Module]]
    # The part of the window that has changed. The rest are neighbours.
    core: slice
    # Whether children of the parent have come, gone or moved, and not just been replaced.
    is_rearranged: bool


class LocalChanges:
    """What a step has done to the model of `index`. Raises OutsideSubmodel if that is much.

    Attributes:
        rewritten: By position, the attributes that have changed in rows above any window.
        renumbered: The positions of the lists whose children may have other numbers.
        unknown: The ids of the objects written to that the index does not know.
    """

    def __init__(self, index: ModelIndex, writes: Sequence[Write]) -> None:
        self.index = index
        self.rewritten: dict[int, set[str]] = {}
        self.unknown: set[int] = set()
        # By parent: the ranges of its old children, each with the number of children there now.
        self._hunks: dict[int, list[tuple[range, int]]] = {}
        # Where rows have only come or only gone, which takes a neighbour to trace.
        self._seams: set[Window] = set()
        subjects = {id(write.subject): write for write in writes if write.subject is not None}
        if len(subjects) > BRANCH * MAX_WINDOWS:
            raise OutsideSubmodel
        cores = {core for key in subjects for core in self._cores(key, writes)}
        self.renumbered = [parent for parent, hunks in self._hunks.items() if hunks]
        windows = merged(self._widened(core, is_alone=len(cores) == 1) for core in cores)
        self.pieces = [self._piece(window, list(cores)) for window in windows]

    @property
    def old_modules(self) -> list[nn.Module]:
        return [m for piece in self.pieces for m in self.index.modules[piece.window.span]]

    @property
    def new_modules(self) -> list[nn.Module]:
        return [module for piece in self.pieces for _, module in piece.rows]

    def _cores(self, key: int, writes: Sequence[Write]) -> Iterator[Window]:
        """The rows that have changed with the object whose id is `key`."""
        index = self.index
        if key not in index.owners:
            self.unknown.add(key)
            return
        module = index.modules[at := index.position_of(index.owners[key])]
        if (top := top_of(index, at)) is not None:
            yield Window(index.ancestors(top)[-1], top, index.end(top))
        elif not all(can_stand_in(index, above) for above in (*index.ancestors(at), at)):
            raise OutsideSubmodel
        elif key == id(module._modules) or (
            is_graph(index, at) and _is_wiring(module, key, writes)
        ):
            yield from () if at in self._hunks else self._changed_children(at)
        elif key == id(vars(module)) and not kind_of(type(module)):
            swaps = (w for w in writes if isinstance(w, Swap) and w.target is vars(module))
            self.rewritten[at] = {name for swap in swaps for name in swap.values}
        else:
            raise OutsideSubmodel

    def _changed_children(self, parent: int) -> Iterator[Window]:
        index, module = self.index, self.index.modules[parent]
        children, names = index.children(parent), list(module._modules)
        positions = children.tolist()
        old_names = list(map(index.names.__getitem__, positions))
        if is_misnumbered(names) or not (
            is_list(module) or is_graph(index, parent) or names == old_names
        ):
            raise OutsideSubmodel
        old: list[object] = list(map(index.modules.__getitem__, positions))
        new: list[object] = list(module._modules.values())
        if is_graph(index, parent):
            was, now = index.wirings[id(module)], vars(module)["wiring"]
            if (len(was), len(now)) != (len(old), len(new)):
                raise OutsideSubmodel
            old, new = _marked(old, old_names, was), _marked(new, names, now)
        elif (old_names, names) != (numbers(len(old)), numbers(len(new))):
            old, new = _marked(old, old_names), _marked(new, names)
        hunks = self._hunks[parent] = list(islice(_hunks(old, new, 0), MAX_WINDOWS + 1))
        bounds = np.append(children, index.end(parent))
        for gone, count in hunks:
            is_small = max(len(gone), count) <= BRANCH and len(hunks) <= MAX_WINDOWS
            if not (is_small and all(is_separable(index, int(children[at])) for at in gone)):
                raise OutsideSubmodel
            yield (core := Window(parent, int(bounds[gone.start]), int(bounds[gone.stop])))
            self._seams.update(() if gone and count else [core])

    def _widened(self, core: Window, *, is_alone: bool) -> Window:
        index = self.index
        # A width runs through the rows between those that hold it. Otherwise, the fewer rows of a
        # graph, the likelier it is that all their inputs are known.
        is_between = is_graph(index, core.parent) and not (is_alone or self.renumbered)
        if is_between or is_chain(index, core.parent):
            return with_neighbours(index, core, past_failure=True)
        return (
            with_neighbours(index, core, past_failure=True, reach=1)
            if core in self._seams
            else core
        )

    def _piece(self, window: Window, cores: Sequence[Window]) -> Piece:
        index, hunks = self.index, self._hunks.get(window.parent, [])
        first, last = np.searchsorted(index.children(window.parent), window[1:]).tolist()
        start = first + sum(count - len(gone) for gone, count in hunks if gone.start < first)
        stop = last + sum(count - len(gone) for gone, count in hunks if gone.start <= last)
        slots = list(islice(index.modules[window.parent]._modules.items(), start, stop))
        children = [(name, unwrap(child)) for name, child in slots if child is not None]
        is_whole = not any(map(is_, index.modules[window.parent]._modules.values(), repeat(None)))
        if not (is_whole and children and first < last):
            raise OutsideSubmodel
        rows = [
            (join(name, path) if path else name, module)
            for name, child in children
            for path, module in module_paths(child)
        ]
        if len(rows) > BRANCH * MAX_WINDOWS:
            raise OutsideSubmodel
        own = [
            c for c in cores if c.parent == window.parent and window.start <= c.start <= window.stop
        ]
        core = slice(min(each.start for each in own), max(each.stop for each in own))
        sizes = {(len(gone), count) for gone, count in hunks if first <= gone.start <= last}
        return Piece(window, rows, core, is_rearranged=not sizes <= {(1, 1)})


def local_changes(index: ModelIndex | None, writes: Sequence[Write]) -> LocalChanges | None:
    """What the writes have just done, if the index was current and they stay in a few rows."""
    with suppress(OutsideSubmodel):
        return LocalChanges(index, writes) if index else None
    return None


def _is_wiring(graph: nn.Module, key: int, writes: Sequence[Write]) -> bool:
    """Whether the writes to an object change only a graph's wiring, or the class that follows."""
    swaps = (write for write in writes if isinstance(write, Swap) and write.target is vars(graph))
    is_own = key in (id(graph), id(vars(graph)))
    return is_own and all(swap.values.keys() == {"wiring"} for swap in swaps)


def _marked(children: list[object], names: list[str], wiring: Wiring = ()) -> list[object]:
    """Each child with its name and its wires, but without what only tells its position."""
    pairs = zip(names, numbers(len(names)), strict=True)
    own = [None if name == number else name for name, number in pairs]
    wires = (map(itemgetter(at), wiring) for at in (1, 2, 3) if wiring)
    return list(zip(children, own, *wires, strict=True))


def _hunks(old: list[object], new: list[object], start: int) -> Iterator[tuple[range, int]]:
    """The ranges of `old`, which begins at `start`, that differ, with their lengths in `new`."""
    same = _common_length(old, new)
    old, new, start = old[same:], new[same:], start + same
    same = _common_length(old[::-1], new[::-1])
    old, new = old[: len(old) - same], new[: len(new) - same]
    middle = len(old) // 2
    if len(old) > REACH and new.count(old[middle]) == 1:
        found = new.index(old[middle])
        yield from _hunks(old[:middle], new[:found], start)
        yield from _hunks(old[middle:], new[found:], start + middle)
    elif old or new:
        yield range(start, start + len(old)), len(new)


def _common_length(one: list[object], other: list[object]) -> int:
    """Equal slices are quick to tell, so this bisects."""
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one[low:middle] == other[low:middle] else (low, middle - 1)
    return low
