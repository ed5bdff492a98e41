"""What a trace shows of each row, as columns that can be spliced when a few rows change."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import nn

from workbench.analysis.spans import CallSpan
from workbench.analysis.trace import Trace
from workbench.editing.local.calls import RecordedCall
from workbench.execution.fake import TensorMeta
from workbench.execution.ops import Value
from workbench.model.attributes import parts_in
from workbench.rows.row import SHARED, Row, ancestors, is_within, parent_path

SHAPE_COLUMNS = ("input", "output", "parameters", "flops", "memory", "problem")
Column = NDArray[Any]


@dataclass(frozen=True)
class RowFacts:
    """An array for each fact, with an entry for each row. The first six are those of `shapes`."""

    input: Column
    output: Column
    parameters: Column
    flops: Column
    memory: Column
    problem: Column
    is_called: Column
    # For a row that is called once: a `TensorMeta` for each argument, or None where it is anything
    # but a tensor without values, and the same for its result.
    given: Column
    gives: Column
    # For such a row with other arguments too, and a plain result: its `RecordedCall`.
    call: Column
    # The depth of the smallest branch that holds the row and all rows that it is entangled with.
    scope: Column
    # Whether its options name another row by path, as those of shared and tied rows do.
    names_path: Column

    def take(self, span: slice) -> Self:
        return type(self)(*(column[span] for column in vars(self).values()))

    def spliced(self, span: slice, new: Self) -> Self:
        """A copy with the `new` rows in the place of those in `span`."""
        pairs = zip(vars(self).values(), vars(new).values(), strict=True)
        return type(self)(*(np.concatenate((a[: span.start], b, a[span.stop :])) for a, b in pairs))


def row_facts(trace: Trace, shapes: pd.DataFrame, rows: Sequence[Row]) -> RowFacts:
    """The facts of the traced model, whose `shapes` and `rows` are given in the table's order."""
    paths = [path for path, _ in trace.rows]
    calls: dict[str, CallSpan | None] = {}
    for span in trace.spans:
        calls[span.call.path] = None if span.call.path in calls else span
    spans = list(map(calls.get, paths))
    scopes = {path: depth_of(path) for path in paths}
    for group in (*_users(trace, rows), *_side_entrances(trace, calls), *_leaks(trace, calls)):
        common = _common_depth(group)
        scopes.update((path, min(scopes[path], common)) for path in group)
    return RowFacts(
        **{name: shapes[name].to_numpy() for name in SHAPE_COLUMNS},
        is_called=np.array([path in calls for path in paths]),
        given=np.fromiter((span and given_to(span) for span in spans), object),
        gives=np.fromiter((span and span.result and span.result[0].meta for span in spans), object),
        call=np.fromiter((span and _recorded(span) for span in spans), object),
        scope=np.array(list(scopes.values())),
        names_path=np.array([row.module == SHARED or "@tied" in row.options for row in rows]),
    )


def depth_of(path: str) -> int:
    return path.count(".") + bool(path)


def _common_depth(paths: set[str]) -> int:
    """The depth of the lowest row that is, or holds, each of these."""
    common = min(paths, key=len)
    for path in paths:
        while not is_within(path, common):
            common = parent_path(common)
    return depth_of(common)


def own_parts(module: nn.Module, row: Row) -> list[object]:
    """The objects that a write to the row may change."""
    stores = vars(module), module._parameters, module._buffers, module._modules
    return [module, *stores, *row.tensors.values()]


def referred_parts(row: Row) -> Iterator[object]:
    """The modules and tensors that the row's options and hooks refer to."""
    return iter(()) if row.module == SHARED else parts_in(dict(row.options))


def is_self_contained(root: Row) -> bool:
    """Whether a tree of rows refers to no module or tensor but its own."""
    rows = root.subtree()
    own = {id(part) for row in rows for part in (row.live, *row.tensors.values())}
    has_paths = any(row.module == SHARED or "@tied" in row.options for row in rows)
    return not has_paths and all(id(part) in own for row in rows for part in referred_parts(row))


def given_to(span: CallSpan) -> tuple[TensorMeta | None, ...]:
    if span.inputs is not None:
        return tuple(value.meta for value in span.inputs)
    fakes = {
        key: v.meta for key, v in span.arguments.items() if not v.is_known and v.source is None
    }
    # The last stands for whatever else it was given.
    return *map(
        fakes.get, range(max((k + 1 for k in fakes if isinstance(k, int)), default=0))
    ), None


def _recorded(span: CallSpan) -> RecordedCall | None:
    call = RecordedCall(span.outline) if span.outline and span.result else None
    return call if call and call.inputs else None


def _users(trace: Trace, rows: Sequence[Row]) -> Iterator[set[str]]:
    """For each module or tensor with several: the rows that are it, hold it or use it."""
    users: dict[int, set[str]] = defaultdict(set)
    for (path, module), row in zip(trace.rows, rows, strict=True):
        for part in (module, *row.tensors.values(), *referred_parts(row)):
            users[id(part)].add(path)
    for op in trace.ops:
        for value in op.operands:
            if id(value.source) in users:
                users[id(value.source)].add(op.path)
    return (group for group in users.values() if len(group) > 1)


def _side_entrances(trace: Trace, calls: dict[str, CallSpan | None]) -> Iterator[set[str]]:
    """Each row that is called past a parent with a pass of its own, together with its caller."""
    for span in trace.spans:
        path, caller = span.call.path, span.call.caller
        if caller and caller.path != parent_path(path):
            passed = (above for above in ancestors(path) if not is_within(caller.path, above))
            if any(above in calls for above in passed):
                yield {path, caller.path}


def _leaks(trace: Trace, calls: dict[str, CallSpan | None]) -> Iterator[set[str]]:
    """Each row that hands on a tensor besides its result, together with the row that uses it."""
    makers: dict[Value, str] = {}
    for op in trace.ops:
        for value in op.operands:
            path = makers.get(value, "")
            while not is_within(op.path, path):
                if (span := calls.get(path)) and span.result and span.result[0] is not value:
                    yield {path, op.path}
                path = parent_path(path)
        makers.update((value, op.path) for value in op.outputs or () if value.source is None)
