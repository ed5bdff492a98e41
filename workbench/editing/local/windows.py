"""Chooses the rows that stand for a large model in an edit: a few siblings with their branches."""

from collections.abc import Iterable, Sequence
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np
from torch import nn

from workbench.catalog.graph import Graph
from workbench.catalog.onnx.operator import Operator
from workbench.catalog.registry import kind_of
from workbench.catalog.slots import Slotted
from workbench.editing.local.callers import Steps, chains, only_runs
from workbench.editing.model_index import ModelIndex, OutsideSubmodel
from workbench.rows.row import join, parent_path

# How many rows a window takes in on each side of an edit, and in the branch that holds it.
REACH = 8
BRANCH = 64
# An edit in more places than this is left to the whole model.
MAX_WINDOWS = 8
_END = "…"


class Window(NamedTuple):
    """Consecutive children of the row at `parent`, as a range of positions in the table."""

    parent: int
    start: int
    stop: int

    @property
    def span(self) -> slice:
        return slice(self.start, self.stop)

    def tops(self, index: ModelIndex) -> list[int]:
        """The positions of those children."""
        is_child = index.depths[self.span] == index.depths[self.parent] + 1
        return [self.start + at for at in np.flatnonzero(is_child).tolist()]

    def above(self, index: ModelIndex) -> list[int]:
        return [*index.ancestors(self.parent), self.parent]

    def holds_failure(self, index: ModelIndex) -> bool:
        return index.failure is not None and index.failure.path in index.paths[self.span]


def end_of(path: str) -> str:
    """Among an edit's local paths, this stands for the place after a row's last child."""
    return join(path, _END)


def windows_around(index: ModelIndex, paths: Sequence[str]) -> list[Window]:
    """The windows on which to plan an edit of these rows."""
    if not 0 < len(paths) <= BRANCH:
        raise OutsideSubmodel
    windows = []
    for path in paths:
        if (top := top_of(index, _position(index, path))) is None:
            raise OutsideSubmodel
        window = Window(index.ancestors(top)[-1], top, index.end(top))
        is_wider = is_chain(index, window.parent) or is_graph(index, window.parent)
        windows.append(with_neighbours(index, window, past_failure=False) if is_wider else window)
    return merged(windows)


def _position(index: ModelIndex, path: str) -> int:
    is_end = isinstance(path, str) and path.rpartition(".")[2] == _END
    try:
        at = index.paths.index(parent_path(path) if is_end else path)
    except ValueError:  # It is a pattern or an operation.
        raise OutsideSubmodel from None
    return int([at, *index.children(at)[-1:]][-1]) if is_end else at


def merged(windows: Iterable[Window]) -> list[Window]:
    """The windows in order, with those that meet joined."""
    found: list[Window] = []
    for window in sorted(windows, key=lambda window: window.start):
        if found and window.parent == found[-1].parent and window.start <= found[-1].stop:
            found[-1] = found[-1]._replace(stop=max(window.stop, found[-1].stop))
        elif found and window.start < found[-1].stop:
            raise OutsideSubmodel
        else:
            found.append(window)
    if len(found) > MAX_WINDOWS:
        raise OutsideSubmodel
    return found


def top_of(index: ModelIndex, at: int) -> int | None:
    """The largest small branch that holds a row and can run by itself."""
    for parent, top in pairwise([*index.ancestors(at), at]):
        if not can_stand_in(index, parent):
            return None
        if is_separable(index, top):
            return top
    return None


def can_stand_in(index: ModelIndex, at: int) -> bool:
    """Whether an edit below the row leaves its own options alone, and no other row refers to it."""
    module = index.modules[at]
    if index.facts.scope[at] < index.depths[at] or isinstance(module, Slotted):
        return False
    if is_graph(index, at):  # One within another reads that one's values.
        return not any(is_graph(index, above) for above in index.ancestors(at))
    kind = kind_of(type(module))
    return not (kind and (kind.implied or kind.derive or kind.wire or not kind.container))


def is_separable(index: ModelIndex, top: int) -> bool:
    """Whether a branch is small, and meets the rest of the model only by its input and result."""
    facts, span, module = index.facts, slice(top, index.end(top)), index.modules[top]
    if span.stop - top > BRANCH or facts.scope[span].min() < index.depths[top]:
        return False
    if any(each._forward_hooks for each in index.modules[span]):
        return False
    if is_graph(index, index.ancestors(top)[-1]):
        # Its wiring tells what it meets. Subgraphs may read other values too.
        return not (is_graph(index, top) or (isinstance(module, Operator) and module._modules))
    if not facts.is_called[span].any():
        return not index.has_example or index.failure is not None
    if facts.call[top] is not None:
        # Its tokens and positions would be zeros, which any embedding has.
        has_embedding = any(isinstance(each, nn.Embedding) for each in index.modules[span])
        parent = index.ancestors(top)[-1]
        # What a sequential hands on is one argument, which is then no tensor.
        return not (has_embedding or (facts.is_called[parent] and is_chain(index, parent)))
    has_input = (
        facts.given[top] is not None and len(facts.given[top]) == 1 and all(facts.given[top])
    )
    is_failing = Window(0, span.start, span.stop).holds_failure(index)
    return has_input and (facts.gives[top] is not None or is_failing)


def is_list(module: nn.Module) -> bool:
    """Whether its children can be added, removed and moved without any change of its own."""
    return type(module) in (nn.Sequential, nn.ModuleList)


def is_chain(index: ModelIndex, at: int) -> bool:
    """Whether each of a row's children gets the result of the one before, and else what all get."""
    module, called = index.modules[at], index.facts.is_called
    is_sequential = type(module) is nn.Sequential and "forward" not in vars(module)
    if is_sequential and (called[at] or not called[at : index.end(at)].any()):
        return True
    return is_list(module) and not called[at] and _is_looped_over(index, at)


def _is_looped_over(index: ModelIndex, at: int) -> bool:
    routes = _routes_to(index, at)
    is_looped = any(chains(modules[0], route) for modules, route in routes)
    return is_looped and all(starmap(only_runs, routes))


def _routes_to(index: ModelIndex, at: int) -> list[tuple[list[nn.Module], Steps]]:
    """The modules that lead to a row from each hand-written one above it, and their names."""
    rows = [*index.ancestors(at), at]
    modules, names = [index.modules[row] for row in rows], tuple(index.names[row] for row in rows)
    return [
        (modules[start:], names[start + 1 :])
        for start, above in enumerate(rows[:-1])
        if index.facts.is_called[above] and not (is_chain(index, above) or is_graph(index, above))
    ]


def is_graph(index: ModelIndex, at: int) -> bool:
    module = index.modules[at]
    return isinstance(module, Graph) and kind_of(type(module)) is not None


def is_plain(index: ModelIndex, window: Window) -> bool:
    """Whether the rows above a window do nothing but hand tensors from child to child."""
    above = window.above(index)
    are_plain = all(is_chain(index, at) or is_graph(index, at) for at in above)
    return are_plain and not _have_hooks(index, above)


def is_only_run(index: ModelIndex, window: Window, *, is_rearranged: bool) -> bool:
    """Whether the hand-written rows above a window know no more of it than its result."""
    tops, parent = window.tops(index), window.parent
    has_objects = any(call and call.has_objects for call in index.facts.call[tops])
    if has_objects or _have_hooks(index, window.above(index)):
        return False
    is_in_order = is_chain(index, parent) or is_graph(index, parent)
    if not is_in_order and (is_rearranged or len(tops) > 1):
        return False
    ends = [parent] if is_in_order or is_list(index.modules[parent]) else tops
    return all(only_runs(*route) for at in ends for route in _routes_to(index, at))


def _have_hooks(index: ModelIndex, rows: Iterable[int]) -> bool:
    modules = map(index.modules.__getitem__, rows)
    return any(module._forward_hooks or module._forward_pre_hooks for module in modules)


def is_plain_chain(index: ModelIndex, window: Window) -> bool:
    return is_plain(index, window) and not any(is_graph(index, at) for at in window.above(index))


def with_neighbours(
    index: ModelIndex, window: Window, *, past_failure: bool, reach: int | None = None
) -> Window:
    """With the siblings that a width may be tied to, or that a write in place may spoil."""
    (parent, start, stop), reach = window, reach or REACH
    children, end = index.children(parent), index.end(parent)

    def is_usable(top: int) -> bool:
        is_failing = Window(parent, top, index.end(top)).holds_failure(index)
        return is_separable(index, top) and (past_failure or not is_failing)

    earlier = children[: np.searchsorted(children, start)][-reach:].tolist()
    while earlier and window.start - start < reach and is_usable(earlier[-1]):
        start = earlier.pop()
    while stop < min(end, window.stop + reach) and is_usable(stop):
        stop = index.end(stop)
    return Window(parent, start, stop)
