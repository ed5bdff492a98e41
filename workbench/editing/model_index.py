"""A model's rows and shapes in the order of the table, and whether the model still matches them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from torch import nn

from workbench import conventions
from workbench.analysis.trace import Trace
from workbench.catalog.graph import Graph, Wiring
from workbench.editing.checksums import Tails
from workbench.editing.local.row_facts import (
    SHAPE_COLUMNS,
    Column,
    RowFacts,
    own_parts,
    referred_parts,
    row_facts,
)
from workbench.editing.trace_cache import Fingerprint
from workbench.editing.widths.by_name import counting_weights
from workbench.editing.widths.size_constraints import InsertFix, MismatchFix, find_fix, size_fixes
from workbench.execution.mismatch import size_fix
from workbench.execution.snapshot import stored_tensors
from workbench.rows.row import Row, walk

# A model with no more rows than this is as quick to read whole.
LARGE = 300
# How many rows share one fingerprint.
_CHUNK = 64


class OutsideSubmodel(Exception):
    """The edit has effects beyond the submodel that it was tried on."""


class Failure(NamedTuple):
    """The row at which the example's pass fails, and what would cure that."""

    path: str
    fix: MismatchFix | InsertFix | None
    # The old and the new value of each change of one size that would get the pass further.
    sizes: frozenset[tuple[int, int]]
    # Whether the advice follows from that row and its input alone.
    is_plain: bool

    @classmethod
    def of(cls, trace: Trace) -> "Failure | None":
        if (failure := trace.failure) is None:
            return None
        is_of_operands = failure.op is not None and failure.op.name in ("add", "sub", "mul", "div")
        is_plain = size_fix(failure.call) is not None or not is_of_operands
        sizes = frozenset((fix.old, fix.new) for fix in size_fixes(trace))
        return cls(failure.call.path, find_fix(trace), sizes, is_plain)


class BeforeFailure(NamedTuple):
    """The index as it was before an edit made the pass fail, which the cure can take up again."""

    facts: RowFacts
    ids: Column
    paths: list[str]
    failure: Failure | None
    # How many of the last rows no edit has changed since.
    unchanged: int


@dataclass(eq=False)
class Chunk:
    """Some consecutive rows, with what tells that other code has changed them."""

    size: int
    fingerprint: Fingerprint
    # Their tensors as of the session's latest checksums, if those are known to be current.
    tails: Tails | None = None


def chunks_of(modules: Sequence[nn.Module]) -> list[Chunk]:
    parts = np.array_split(np.arange(len(modules)), max(round(len(modules) / _CHUNK), 1))
    return [Chunk(len(at), Fingerprint(modules[at[0] : at[-1] + 1])) for at in parts]


class ModelIndex:
    """The rows and shapes of a model. An edit that stays in a few rows gives a spliced copy.

    Attributes:
        rows: In a spliced index, their names may be out of date, and their children left out.
        owners: By the id of each object that an edit may write to, the id of its module.
        has_submodels: Whether edits are first tried on a submodel.
        needs_full_pass: Whether such an edit lies below a foreign `forward`. That may read the
            edited rows in any way, which only a pass of the whole model can show.
        is_provisional: Whether such a `forward` may well give its rows other inputs now.
    """

    def __init__(self, root: Row, shapes: pd.DataFrame, trace: Trace) -> None:
        paths, depths, rows = zip(*walk(root), strict=True)
        self.paths: list[str] = list(paths)
        self.rows: list[Row] = list(rows)
        self.modules = [module for _, module in trace.rows]
        self.shapes, self.failure = shapes, Failure.of(trace)
        self.chunks = chunks_of(self.modules)
        self.is_spliced = self.needs_full_pass = self.is_provisional = False
        self.has_submodels = len(self.rows) > LARGE and trace.kind == "fake" and not trace.note
        self.has_submodels &= "note" not in self.shapes.attrs
        if self.has_submodels:
            self.names = [row.name for row in self.rows]
            self.tensor_names = [tuple(row.tensors) for row in self.rows]
            self.depths, self.ids = np.array(depths), ids_of(self.modules)
            self.facts = row_facts(trace, shapes, self.rows)
            self.owners = owners_of(self.modules, self.rows)
            self.wirings = wirings_of(self.modules)
            self.has_example = bool(trace.spans)
            self.writes_in_place = writes_in_place(trace)
            self.has_layer_numbers = has_layer_numbers(self.modules)
            self.before_failure: BeforeFailure | None = None
            self._entangle_counts(trace)

    @cached_property
    def shapes(self) -> pd.DataFrame:
        index = pd.Index(self.paths, name="path")
        columns = {name: getattr(self.facts, name) for name in SHAPE_COLUMNS}
        series = {name: pd.Series(each, index, each.dtype) for name, each in columns.items()}
        return pd.DataFrame(series, index, copy=False)

    @cached_property
    def positions(self) -> dict[str, int]:
        """By path, a row's position in `paths`, `rows` and `shapes`."""
        return dict(zip(self.paths, range(len(self.paths)), strict=True))

    def position_of(self, module_id: int) -> int:
        return int(np.argmax(self.ids == module_id))

    def end(self, at: int) -> int:
        """The position that follows a row and all that is below it."""
        is_outside = self.depths[at + 1 :] <= self.depths[at]
        return at + 1 + (int(is_outside.argmax()) if is_outside.any() else len(is_outside))

    def children(self, at: int) -> Column:
        return at + np.flatnonzero(self.depths[at : self.end(at)] == self.depths[at] + 1)

    def ancestors(self, at: int) -> list[int]:
        """The positions of the rows above one, from the root down."""
        earlier = self.depths[:at][::-1]
        return [at - 1 - int(np.argmax(earlier == depth)) for depth in range(self.depths[at])]

    def has_same_rows(self) -> bool:
        return all(chunk.fingerprint.has_same_rows() for chunk in self.chunks)

    def has_same_values(self) -> bool:
        return all(chunk.fingerprint.has_same_values() for chunk in self.chunks)

    def note_tails(self) -> None:
        """The session's checksums are current, and stay so while `has_same_tails` is true."""
        start = 0
        for chunk in self.chunks:
            if chunk.tails is None:
                chunk.tails = Tails(stored_tensors(self.modules[start : start + chunk.size]))
            start += chunk.size

    def has_same_tails(self) -> bool:
        """Ask this only after `has_same_rows`."""
        for chunk in self.chunks:
            if chunk.tails and not chunk.tails.are_current():
                chunk.tails = None
        return all(chunk.tails for chunk in self.chunks)

    def invalidate(self, model: nn.Module) -> None:
        """For a model that cannot be read any more: only tell when it changes again."""
        self.chunks = [Chunk(0, Fingerprint(list(model.modules())))]
        self.has_submodels = self.needs_full_pass = False

    def tensor_paths(self) -> list[str]:
        pairs = zip(self.paths[1:], self.tensor_names[1:], strict=True)
        return [*self.tensor_names[0], *[f"{path}.{name}" for path, own in pairs for name in own]]

    def _entangle_counts(self, trace: Trace) -> None:
        """A vocabulary's embedding and its head change together, though no operation ties them."""
        for weights in counting_weights(trace.rows):
            for weight in weights if len(weights) > 1 else ():
                self.facts.scope[self.position_of(self.owners[id(weight)])] = 0


def ids_of(modules: Iterable[object]) -> Column:
    return np.fromiter(map(id, modules), np.int64)


def owners_of(modules: Sequence[nn.Module], rows: Sequence[Row]) -> dict[int, int]:
    """What no row holds counts for a row that refers to it."""
    pairs = list(zip(modules, rows, strict=True))
    referred = {id(part): id(module) for module, row in pairs for part in referred_parts(row)}
    return referred | {id(part): id(m) for m, row in pairs for part in own_parts(m, row)}


def wirings_of(modules: Iterable[nn.Module]) -> dict[int, Wiring]:
    """By the id of each graph."""
    return {id(module): module.wiring for module in modules if isinstance(module, Graph)}


def writes_in_place(trace: Trace) -> bool:
    """`torch.tensor` calls `detach_`, which writes no value."""
    return any(op.signature.is_mutable and op.name != "detach" for op in trace.ops)


def has_layer_numbers(modules: Iterable[nn.Module]) -> bool:
    """Whether any module knows its place in a list of layers, or has a part of the first alone."""
    return not all(
        vars(module).keys().isdisjoint(conventions.LAYER_NUMBERS)
        and module._modules.keys().isdisjoint(conventions.FIRST_LAYER_PARTS)
        for module in modules
    )
