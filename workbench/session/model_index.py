"""What the screen last saw of a model, and the excerpts of it that spare an edit the whole.

Reading and tracing 10,000 rows takes seconds. So an edit is first tried on the few rows around it.
If they return what they did, and nothing else refers to them, the rest cannot have changed.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import pandas as pd
import torch
from torch import nn

from workbench.analysis.shapes import shapes
from workbench.analysis.trace import Trace
from workbench.catalog.registry import KINDS
from workbench.editing.widths.size_constraints import mismatch_advice
from workbench.execution.fake import TensorMeta
from workbench.model.attributes import parts_in
from workbench.model.read import read
from workbench.model.writes import ChildSwap, Write
from workbench.rows.row import SHARED, Row, ancestors, is_position, join, parent_path, walk
from workbench.session.trace_cache import Stamp, TraceCache

# A smaller model is as quickly read whole.
LARGE = 300
# The rows that an excerpt takes in on each side of the edit, and in the branch that holds it.
_REACH = 16
_BRANCH = 64
_STAMPED_TOGETHER = 64


class TooWide(Exception):
    """The edit reaches beyond its excerpt."""


@dataclass(frozen=True)
class Extent:
    """Neighbouring siblings with all below them, as positions in the table."""

    start: int
    stop: int


class Submodel:
    """A model of just those rows, under stand-ins for their ancestors, so that paths stay."""

    def __init__(
        self,
        extent: Extent,
        above: Sequence[Row],
        members: dict[str, nn.Module],
        given: TensorMeta | None,
    ) -> None:
        self.extent, self.depth = extent, len(above)
        self._parent, self._members = _live(above[0]), dict(members)
        holders = []
        for row in above:
            holders.append(holder := nn.Sequential())
            holder.training = _live(row).training
            holder._modules.update(members)
            members = {row.name: holder}
        self._holder, self.model = holders[0], holders[-1]
        self.example = given and torch.empty_strided(*given[:2], dtype=given.dtype).zero_()
        self.looks = TraceCache(self.example)

    def handed_back(self) -> list[Write]:
        """What the real parent must do about rows that were replaced or renamed."""
        old, new, slots = self._members, self._holder._modules, self._parent._modules
        if len(new) != len(old) or type(self._holder) is not nn.Sequential:
            raise TooWide
        if list(new.items()) == list(old.items()):
            return []
        is_chain = type(self._parent) is nn.Sequential
        for name in new.keys() - old.keys():
            if not is_chain or is_position(name) or hasattr(self._parent, name):
                raise TooWide
        if list(new) == list(old):
            return [ChildSwap(self._parent, slots | new)]
        heirs = dict(zip(old, new.items(), strict=True))
        return [ChildSwap(self._parent, dict(heirs.get(n, (n, m)) for n, m in slots.items()))]


class ModelIndex:
    def __init__(self, root: Row, found: pd.DataFrame, trace: Trace) -> None:
        self.shapes = found
        self.paths, self._depths, self.rows = map(list, zip(*walk(root), strict=True))
        self.index = {path: at for at, path in enumerate(self.paths)}
        self._stamps: dict[int, Stamp] = {}
        self._stamp(range(len(self.rows)))
        # The last excerpt's extent, tree and shapes, until the screen has drawn them.
        self.news: tuple[Extent, Row, pd.DataFrame] | None = None
        # A forward of the user's own may read a row's attributes, which only a whole pass shows.
        self.is_unchecked = False
        self.is_divisible = len(self.rows) > LARGE and trace.kind == "fake"
        self.is_divisible &= not found["problem"].notna().any()
        if self.is_divisible:
            self._has_example = bool(trace.spans)
            self._flows = _flows(trace)
            self._users = _users(trace, self.paths, self.rows)
            self._tensors = list(map(_tensor_paths, self.paths, self.rows))

    def has_same_rows(self, within: Extent | None = None) -> bool:
        starts = self._stamps if within is None else _stamp_starts(self._with_ancestors(within))
        return all(self._stamps[start].has_same_rows() for start in starts)

    def has_same_values(self) -> bool:
        return all(stamp.has_same_values() for stamp in self._stamps.values())

    def give_up(self, model: nn.Module) -> None:
        """The model can no longer be read. From now on this only tells when it changes again."""
        self._stamps = {0: Stamp(list(model.modules()))}
        self.is_divisible = self.is_unchecked = False

    def tensor_paths(self) -> list[str]:
        return list(chain.from_iterable(self._tensors))

    def excerpt_around(self, paths: Sequence[str]) -> Submodel | None:
        places = [self.index.get(path, 0) if isinstance(path, str) else 0 for path in paths]
        if not (self.is_divisible and places and all(places)):
            return None
        tops = [self.index[path] for path in (paths[0], *ancestors(paths[0])) if path]
        for top in reversed(tops):
            if self._end(top, _BRANCH) and self._is_plain(top):
                extent = self._widened(top)
                is_inside = all(extent.start <= at < extent.stop for at in places)
                if is_inside and self._is_separable(extent) and self.has_same_rows(extent):
                    return self.excerpt(extent)
        return None

    def excerpt(self, extent: Extent) -> Submodel:
        first = self.paths[extent.start]
        above = [self.rows[self.index[path]] for path in ancestors(first)]
        slots = _live(above[0])._modules.items()
        # By position, since an undo may have renamed them.
        start = self._depths[self.index[parent_path(first)] : extent.start].count(len(above))
        count = self._depths[extent.start : extent.stop].count(len(above))
        present = [(name, module) for name, module in slots if module is not None]
        given = self._flows[first][0] if self._has_example else None
        return Submodel(extent, above, dict(present[start : start + count]), given)

    def absorb(self, excerpt: Submodel) -> None:
        """Take in the excerpt as an edit has left it."""
        extent, depth = excerpt.extent, excerpt.depth
        span = slice(extent.start, extent.stop)
        trace, root = excerpt.looks.fresh(excerpt.model), read(excerpt.model)
        paths, depths, rows = (list(part[depth:]) for part in zip(*walk(root), strict=True))
        if depths != self._depths[span] or trace.failure or trace.kind != "fake":
            raise TooWide
        flows = _flows(trace)
        if self._has_example:
            last = len(depths) - 1 - depths[::-1].index(depth)
            if flows.get("", (None, None))[1] != self._flows[self.paths[span][last]][1]:
                raise TooWide
        found, above = (
            shapes(trace, mismatch_advice),
            [self.index[path] for path in ancestors(paths[0])],
        )
        self._add_up(extent, found, depth, above)
        for path in self.paths[span]:
            del self.index[path]
            self._flows.pop(path, None)
        self.paths[span], self.rows[span] = paths, rows
        self.index.update(zip(paths, range(extent.start, extent.stop), strict=True))
        self._flows.update((path, flows[path]) for path in paths if path in flows)
        self._users.update(_users(trace, paths, rows))
        self._tensors[span] = map(_tensor_paths, paths, rows)
        self._stamp(self._with_ancestors(extent))
        self.is_unchecked |= any(self.rows[at].module not in KINDS for at in above)
        self.news = extent, root, found

    def _add_up(self, extent: Extent, found: pd.DataFrame, depth: int, above: list[int]) -> None:
        old, (start, stop) = self.shapes, (extent.start, extent.stop)
        tops = [at for at in range(start, stop) if self._depths[at] == depth]
        self.shapes = pd.concat([old.iloc[:start], found.iloc[depth:], old.iloc[stop:]])
        for name in ("parameters", "flops"):
            totals = self.shapes[name].to_numpy(copy=True)
            totals[above] += found[name].iloc[0] - old[name].to_numpy()[tops].sum()
            self.shapes[name] = totals

    def _stamp(self, places: Sequence[int]) -> None:
        for start in _stamp_starts(places):
            self._stamps[start] = Stamp([*map(_live, self.rows[start : start + _STAMPED_TOGETHER])])

    def _with_ancestors(self, extent: Extent) -> list[int]:
        above = (self.index[path] for path in ancestors(self.paths[extent.start]))
        return [*above, *range(extent.start, extent.stop)]

    def _end(self, at: int, most: int) -> int | None:
        """Where a row's branch ends, if it has no more than so many rows."""
        following = [*self._depths[at + 1 : at + most + 1], *[0] * (at + most >= len(self.rows))]
        ends = (end for end, depth in enumerate(following, at + 1) if depth <= self._depths[at])
        return next(ends, None)

    def _is_plain(self, at: int) -> bool:
        return not self._has_example or self.paths[at] in self._flows

    def _widened(self, top: int) -> Extent:
        """In a sequential, with the neighbours that a width may be tied to."""
        depth, start, stop = self._depths[top], top, self._end(top, _BRANCH) or 0
        parent = self.index[parent_path(self.paths[top])]
        if type(self.rows[parent].live) is nn.Sequential:
            for at in range(top - 1, max(top - _REACH, parent), -1):
                if self._depths[at] == depth and self._is_plain(at):
                    start = at
            limit = stop + _REACH
            while self._depths[stop : stop + 1] == [depth] and self._is_plain(stop):
                if (end := self._end(stop, limit - stop)) is None:
                    break
                stop = end
        return Extent(start, stop)

    def _is_separable(self, extent: Extent) -> bool:
        span = slice(extent.start, extent.stop)
        inside = set(self.paths[span])
        for path in ancestors(self.paths[extent.start]):
            kind = KINDS.get(self.rows[self.index[path]].module)
            if kind and (kind.implied or kind.derive or kind.wire or not kind.container):
                return False
        parts = (part for row in self.rows[span] for part in _own_parts(row))
        return all(self._users.get(id(part), inside) <= inside for part in parts)


def _stamp_starts(places: Sequence[int]) -> set[int]:
    return {at - at % _STAMPED_TOGETHER for at in places}


def _live(row: Row) -> nn.Module:
    assert row.live is not None
    return row.live


def _own_parts(row: Row) -> list[object]:
    """What an edit of it may write to. A width also goes into a config that many rows hold."""
    configs = (v for v in row.options.values() if hasattr(v, "__dict__") and not callable(v))
    return [row.live, *row.tensors.values(), *configs]


def _tensor_paths(path: str, row: Row) -> list[str]:
    return [join(path, name) for name in row.tensors]


def _flows(trace: Trace) -> dict[str, tuple[TensorMeta, TensorMeta]]:
    """The input and output of each row that is called once, with one tensor, and returns one."""
    flows: dict[str, tuple[TensorMeta, TensorMeta]] = {}
    seen = set()
    for span in trace.spans:
        if span.call.path in seen:
            flows.pop(span.call.path, None)
        elif span.inputs and len(span.inputs) == 1 and span.result:
            flows[span.call.path] = span.inputs[0].meta, span.result[0].meta
        seen.add(span.call.path)
    return flows


def _users(trace: Trace, paths: Sequence[str], rows: Sequence[Row]) -> dict[int, set[str]]:
    """By the id of a module, tensor or config: the rows that are it, hold it or use it."""
    users: dict[int, set[str]] = defaultdict(set)
    for path, row in zip(paths, rows, strict=True):
        referred = () if row.module == SHARED else parts_in(row.options)
        for part in (*_own_parts(row), *referred):
            users[id(part)].add(path)
    for op in trace.ops:
        for value in op.operands:
            if id(value.source) in users:
                users[id(value.source)].add(op.path)
    return dict(users)
