"""An index of a model's rows and shapes, and the submodels that make edits of a large one quick.

Reading and tracing 10,000 rows takes seconds. So an edit is first tried on the few rows around it.
If those return what they did before, and nothing else refers to them, the rest cannot have changed.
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
from workbench.editing.trace_cache import Fingerprint, TraceCache
from workbench.editing.widths.size_constraints import mismatch_advice
from workbench.execution.fake import TensorMeta
from workbench.model.attributes import parts_in
from workbench.model.read import read
from workbench.model.writes import ChildSwap, Write
from workbench.rows.row import SHARED, Row, ancestors, is_position, join, parent_path, walk

# A model with no more rows than this is as quick to read whole.
LARGE = 300
# How many rows a submodel takes in on each side of the edit, and in the branch that holds it.
_REACH = 16
_BRANCH = 64
# How many rows share one fingerprint.
_CHUNK = 64

# By path: the input and output of a row that is called once, with one tensor, and returns one.
Signatures = dict[str, tuple[TensorMeta, TensorMeta]]


class OutsideSubmodel(Exception):
    """The edit has effects beyond the submodel that it was tried on."""


class Submodel:
    """Some neighbouring rows as a model. Empty sequentials stand in for their ancestors.

    Attributes:
        span: The rows' positions in the whole table.
        paths: Their paths, which are the same in the submodel as in the whole model.
        depth: The depth of the topmost of them.
    """

    def __init__(
        self,
        span: slice,
        paths: list[str],
        above: Sequence[Row],
        members: dict[str, nn.Module],
        given: TensorMeta | None,
    ) -> None:
        self.span, self.paths, self.depth = span, paths, len(above)
        self._parent, self._members = _live(above[0]), dict(members)
        stand_ins = []
        for row in above:
            stand_ins.append(stand_in := nn.Sequential())
            stand_in.training = _live(row).training
            stand_in._modules.update(members)
            members = {row.name: stand_in}
        self._stand_in, self.model = stand_ins[0], stand_ins[-1]
        self.example = given and torch.empty_strided(*given[:2], dtype=given.dtype).zero_()
        self.traces = TraceCache(self.example)

    def writes_to_parent(self) -> list[Write]:
        """The writes that give the real parent the rows that an edit has replaced or renamed."""
        old, new, slots = self._members, self._stand_in._modules, self._parent._modules
        if len(new) != len(old) or type(self._stand_in) is not nn.Sequential:
            raise OutsideSubmodel
        if list(new.items()) == list(old.items()):
            return []
        is_sequential = type(self._parent) is nn.Sequential
        for name in new.keys() - old.keys():
            if not is_sequential or is_position(name) or hasattr(self._parent, name):
                raise OutsideSubmodel
        if list(new) == list(old):
            return [ChildSwap(self._parent, slots | new)]
        renamed = dict(zip(old, new.items(), strict=True))
        return [ChildSwap(self._parent, dict(renamed.get(n, (n, m)) for n, m in slots.items()))]


@dataclass(frozen=True)
class IndexUpdate:
    """A submodel as an edit has left it. The index and the grid need to change in nothing else."""

    span: slice
    # Rows refer to their modules weakly, so this also keeps the stand-ins alive.
    model: nn.Module
    # The submodel's rows and shapes, with the stand-ins for the ancestors first.
    root: Row
    shapes: pd.DataFrame
    # The rest leave the stand-ins out.
    paths: list[str]
    rows: list[Row]
    signatures: Signatures
    users: dict[int, set[str]]
    fingerprints: dict[int, Fingerprint]


class ModelIndex:
    """A model's rows and shapes as a screen last drew them, in the order of the table.

    Attributes:
        positions: By path, a row's position in `paths`, `rows` and `shapes`.
        has_submodels: Whether edits are first tried on a submodel.
        needs_full_pass: Whether such an edit lies below a foreign `forward`. That may read the
            edited row's attributes, which only a pass of the whole model can show.
    """

    def __init__(self, root: Row, found: pd.DataFrame, trace: Trace) -> None:
        self.shapes = found
        self.paths, self._depths, self.rows = map(list, zip(*walk(root), strict=True))
        self.positions = {path: at for at, path in enumerate(self.paths)}
        self._fingerprints = _fingerprints(self.rows, range(len(self.rows)))
        self.needs_full_pass = False
        self.has_submodels = len(self.rows) > LARGE and trace.kind == "fake"
        self.has_submodels &= not found["problem"].notna().any()
        if self.has_submodels:
            self._has_example = bool(trace.spans)
            self._signatures = _signatures(trace)
            self._users = _users(trace, self.paths, self.rows)
            self._tensors = list(map(_tensor_paths, self.paths, self.rows))

    def has_same_rows(self, span: slice | None = None) -> bool:
        chunks = self._fingerprints if span is None else _chunks(self._with_ancestors(span))
        return all(self._fingerprints[start].has_same_rows() for start in chunks)

    def has_same_values(self) -> bool:
        return all(fingerprint.has_same_values() for fingerprint in self._fingerprints.values())

    def invalidate(self, model: nn.Module) -> None:
        """For a model that cannot be read any more: only tell when it changes again."""
        self._fingerprints = {0: Fingerprint(list(model.modules()))}
        self.has_submodels = self.needs_full_pass = False

    def tensor_paths(self) -> list[str]:
        return list(chain.from_iterable(self._tensors))

    def submodel_around(self, paths: Sequence[str], *, is_current: bool) -> Submodel | None:
        """A submodel with these rows. Unless `is_current`, the whole index is checked first."""
        places = [self.positions.get(path, 0) for path in paths]
        if not (self.has_submodels and places and all(places)):
            return None
        if not (is_current or self.has_same_rows()):
            return None
        tops = [self.positions[path] for path in (paths[0], *ancestors(paths[0])) if path]
        for top in reversed(tops):
            if self._end(top, _BRANCH) and self._has_signature(top):
                span = self._with_neighbours(top)
                is_inside = all(span.start <= at < span.stop for at in places)
                if is_inside and self._is_separable(span) and self.has_same_rows(span):
                    return self.submodel(span)
        return None

    def submodel(self, span: slice) -> Submodel:
        first = self.paths[span.start]
        above = [self.rows[self.positions[path]] for path in ancestors(first)]
        # The children are found by position, since an undo may have renamed them.
        start = self._depths[self.positions[parent_path(first)] : span.start].count(len(above))
        count = self._depths[span].count(len(above))
        children = [(name, m) for name, m in _live(above[0])._modules.items() if m is not None]
        given = self._signatures[first][0] if self._has_example else None
        return Submodel(span, self.paths[span], above, dict(children[start : start + count]), given)

    def update_for(self, submodel: Submodel) -> IndexUpdate:
        """Read an edited submodel. Raises OutsideSubmodel if its outline or output has changed."""
        span, depth = submodel.span, submodel.depth
        trace, root = submodel.traces.fresh(submodel.model), read(submodel.model)
        paths, depths, rows = (list(part[depth:]) for part in zip(*walk(root), strict=True))
        if depths != self._depths[span] or trace.failure or trace.kind != "fake":
            raise OutsideSubmodel
        signatures = _signatures(trace)
        if self._has_example:
            last = submodel.paths[len(depths) - 1 - depths[::-1].index(depth)]
            if signatures.get("", (None, None))[1] != self._signatures[last][1]:
                raise OutsideSubmodel
        all_rows = [*self.rows[: span.start], *rows, *self.rows[span.stop :]]
        return IndexUpdate(
            span=span,
            model=submodel.model,
            root=root,
            shapes=shapes(trace, mismatch_advice),
            paths=paths,
            rows=rows,
            signatures={path: signatures[path] for path in paths if path in signatures},
            users=_users(trace, paths, rows),
            fingerprints=_fingerprints(all_rows, self._with_ancestors(span)),
        )

    def apply(self, update: IndexUpdate) -> None:
        span, paths = update.span, update.paths
        above = [self.positions[path] for path in ancestors(paths[0])]
        self._splice_shapes(span, update.shapes, above)
        for path in self.paths[span]:
            del self.positions[path]
            self._signatures.pop(path, None)
        self.paths[span], self.rows[span] = paths, update.rows
        self.positions.update(zip(paths, range(span.start, span.stop), strict=True))
        self._signatures |= update.signatures
        self._users |= update.users
        self._fingerprints |= update.fingerprints
        self._tensors[span] = map(_tensor_paths, paths, update.rows)
        self.needs_full_pass |= any(self.rows[at].module not in KINDS for at in above)

    def _splice_shapes(self, span: slice, found: pd.DataFrame, above: list[int]) -> None:
        """Put in a submodel's shapes, and correct the totals of the rows `above` it."""
        old, depth = self.shapes, len(above)
        tops = [at for at in range(span.start, span.stop) if self._depths[at] == depth]
        self.shapes = pd.concat([old.iloc[: span.start], found.iloc[depth:], old.iloc[span.stop :]])
        for name in ("parameters", "flops"):
            totals = self.shapes[name].to_numpy(copy=True)
            totals[above] += found[name].iloc[0] - old[name].to_numpy()[tops].sum()
            self.shapes[name] = totals

    def _with_ancestors(self, span: slice) -> list[int]:
        above = (self.positions[path] for path in ancestors(self.paths[span.start]))
        return [*above, *range(span.start, span.stop)]

    def _end(self, at: int, most: int) -> int | None:
        """Where a row's branch ends, if it has at most `most` rows."""
        following = [*self._depths[at + 1 : at + most + 1], *[0] * (at + most >= len(self.rows))]
        ends = (end for end, depth in enumerate(following, at + 1) if depth <= self._depths[at])
        return next(ends, None)

    def _has_signature(self, at: int) -> bool:
        return not self._has_example or self.paths[at] in self._signatures

    def _with_neighbours(self, top: int) -> slice:
        """A row's branch and, in a sequential, the neighbours that a width may be tied to."""
        depth, start, stop = self._depths[top], top, self._end(top, _BRANCH) or 0
        parent = self.positions[parent_path(self.paths[top])]
        if type(self.rows[parent].live) is nn.Sequential:
            for at in range(top - 1, max(top - _REACH, parent), -1):
                if self._depths[at] == depth and self._has_signature(at):
                    start = at
            limit = stop + _REACH
            while self._depths[stop : stop + 1] == [depth] and self._has_signature(stop):
                if (end := self._end(stop, limit - stop)) is None:
                    break
                stop = end
        return slice(start, stop)

    def _is_separable(self, span: slice) -> bool:
        """Whether no other row holds, uses or is derived from any part of these rows."""
        inside = set(self.paths[span])
        for path in ancestors(self.paths[span.start]):
            kind = KINDS.get(self.rows[self.positions[path]].module)
            if kind and (kind.implied or kind.derive or kind.wire or not kind.container):
                return False
        parts = (part for row in self.rows[span] for part in _own_parts(row))
        return all(self._users.get(id(part), inside) <= inside for part in parts)


def _chunks(positions: Sequence[int]) -> set[int]:
    return {at - at % _CHUNK for at in positions}


def _fingerprints(rows: Sequence[Row], positions: Sequence[int]) -> dict[int, Fingerprint]:
    """By its first position, the fingerprint of each chunk that has one of the positions."""
    return {at: Fingerprint([*map(_live, rows[at : at + _CHUNK])]) for at in _chunks(positions)}


def _live(row: Row) -> nn.Module:
    assert row.live is not None
    return row.live


def _own_parts(row: Row) -> list[object]:
    """What an edit of the row may write to. A width also goes into a config, which rows share."""
    configs = (v for v in row.options.values() if hasattr(v, "__dict__") and not callable(v))
    return [row.live, *row.tensors.values(), *configs]


def _tensor_paths(path: str, row: Row) -> list[str]:
    return [join(path, name) for name in row.tensors]


def _signatures(trace: Trace) -> Signatures:
    signatures: Signatures = {}
    seen = set()
    for span in trace.spans:
        if span.call.path in seen:
            signatures.pop(span.call.path, None)
        elif span.inputs and len(span.inputs) == 1 and span.result:
            signatures[span.call.path] = span.inputs[0].meta, span.result[0].meta
        seen.add(span.call.path)
    return signatures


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
