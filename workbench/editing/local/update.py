"""Reads and traces the windows that a step has changed, and splices them into a new index."""

import copy
import re
from collections.abc import Container, Iterable
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import pandas as pd
from torch import nn

from workbench.analysis.shapes import shapes
from workbench.analysis.trace import Trace, trace
from workbench.editing.local import failures
from workbench.editing.local.changes import LocalChanges, Piece
from workbench.editing.local.graphs import value_metas
from workbench.editing.local.row_facts import RowFacts, row_facts
from workbench.editing.local.submodel import Submodel
from workbench.editing.local.windows import Window, is_graph, is_only_run, is_plain
from workbench.editing.model_index import (
    ModelIndex,
    OutsideSubmodel,
    chunks_of,
    has_layer_numbers,
    ids_of,
    owners_of,
    wirings_of,
    writes_in_place,
)
from workbench.editing.uncalled_rows import mark_uncalled
from workbench.editing.widths.size_constraints import mismatch_advice
from workbench.execution.fake import TensorMeta
from workbench.model.forward_source import forward_uses
from workbench.model.nested import tensors_in
from workbench.model.read import read, with_present_attributes
from workbench.model.weights import own_tensors
from workbench.rows.gaps import Gap
from workbench.rows.row import SHARED, Row

_PATH_IN_TEXT = re.compile(r'(?<=row ")[^"]+(?=")|(?<=operation ")[^"]+(?=:\w+")')


class IndexUpdate:
    """The index `after` a step, and how it differs from the one `before`, which it uses up.

    `added` are the modules that count as a problem if no `forward` calls them.

    Attributes:
        spans: For each window, its positions before and after.
        roots: For each window, the rows of its submodel, without the gaps.
        rewritten: The positions of the other rows whose cells may have changed.
        has_new_options: Whether any of those has other options, and not only other totals.
        renumbered: The positions of the lists whose children may have other numbers.
        is_whole: Whether the pass has come to stop, or to go on, so that all later shapes differ.
    """

    def __init__(self, changes: LocalChanges, added: Container[nn.Module]) -> None:
        self.before, self.after = changes.index, copy.copy(changes.index)
        self._added, self._is_single = added, len(changes.pieces) == 1
        reached = {self.before.facts.is_called[piece.window.start] for piece in changes.pieces}
        self._is_on_one_side = len(reached) == 1
        self.spans: list[tuple[slice, slice]] = []
        self.roots: list[Row] = []
        self.is_whole = self.has_new_options = False
        # Rows refer to their modules weakly, so this keeps the stand-ins in `roots` alive.
        self._submodels: list[Submodel] = []
        # By a graph's position and a value's name: what the rows read so far have shown.
        self._values: dict[int, dict[str, TensorMeta]] = {}
        for window in (p.window for p in changes.pieces if is_graph(self.before, p.window.parent)):
            self._values.setdefault(window.parent, {}).update(value_metas(self.before, [window]))
        self._splice_modules(changes)
        self.rewritten = set(map(self._moved, changes.rewritten))
        self._rename_references()
        for piece, (_, span) in zip(changes.pieces, self.spans, strict=True):
            self._read(piece, Window(self._moved(piece.window.parent), span.start, span.stop))
        for at, names in changes.rewritten.items():
            self._reread(self._moved(at), names)
        self._take_owners(changes)
        self._take_fingerprints()

    def _moved(self, at: int) -> int:
        """The new position of a row outside the windows."""
        return at + next(
            (new.stop - old.stop for old, new in self.spans[::-1] if old.stop <= at), 0
        )

    def _splice_modules(self, changes: LocalChanges) -> None:
        index = self.after
        for name in ("shapes", "positions"):
            vars(index).pop(name, None)
        index.modules, index.names = list(index.modules), list(index.names)
        index.tensor_names = list(index.tensor_names)
        index.paths, index.rows, index.is_spliced = list(index.paths), list(index.rows), True
        index.facts = replace(index.facts, problem=index.facts.problem.copy())
        for piece in changes.pieces:
            start, size = self._moved(piece.window.start), piece.window.stop - piece.window.start
            span, modules = slice(start, start + size), [module for _, module in piece.rows]
            depth = self.before.depths[piece.window.start]
            depths = [depth + path.count(".") for path, _ in piece.rows]
            index.names[span] = index.paths[span] = [p.rpartition(".")[2] for p, _ in piece.rows]
            index.tensor_names[span] = [tuple(own_tensors(module)) for module in modules]
            index.modules[span], index.rows[span] = modules, index.rows[:1] * len(modules)
            index.depths = np.concatenate((index.depths[:start], depths, index.depths[span.stop :]))
            index.ids = np.concatenate((index.ids[:start], ids_of(modules), index.ids[span.stop :]))
            self.spans.append((piece.window.span, slice(start, start + len(modules))))
        self.renumbered = list(map(self._moved, changes.renumbered))
        for parent in self.renumbered:
            children, names = index.children(parent), index.modules[parent]._modules
            if children[-1] == parent + len(children):
                index.names[parent + 1 : parent + 1 + len(children)] = names
            else:
                for at, name in zip(children.tolist(), names, strict=True):
                    index.names[at] = name
        for _, span in self.spans[: 1 if self.renumbered else None]:
            _name_rows(index, span.start, len(index.names) if self.renumbered else span.stop)

    def _renamed(self, path: str) -> str:
        """The new path of a row. That of a row in a window is read with the window."""
        if (at := self.before.positions.get(path)) is None:
            return path
        is_inside = any(old.start <= at < old.stop for old, _ in self.spans)
        if is_inside and self.before.ids[at] not in self.after.ids:
            return path
        new = self.after.position_of(self.before.ids[at]) if is_inside else self._moved(at)
        return self.after.paths[new]

    def _rename_references(self) -> None:
        """Problems, ties and shared rows name other rows by their paths."""
        index, facts = self.after, self.before.facts
        if not self.renumbered:
            return
        if failure := index.failure:
            fix = failure.fix and failure.fix._replace(path=self._renamed(failure.fix.path))
            index.failure = failure._replace(path=self._renamed(failure.path), fix=fix)
        for at in np.flatnonzero(facts.names_path | pd.notna(facts.problem)).tolist():
            if any(old.start <= at < old.stop for old, _ in self.spans):
                continue
            self.rewritten.add(new := self._moved(at))
            index.rows[new] = self._with_new_paths(index.rows[new])
            self.has_new_options |= bool(facts.names_path[at])
            if text := facts.problem[at]:
                index.needs_full_pass |= "bench." in text  # Its advice has paths in code.
                # The facts are spliced later, so they still have their old positions.
                index.facts.problem[at] = _PATH_IN_TEXT.sub(lambda m: self._renamed(m[0]), text)

    def _with_new_paths(self, row: Row) -> Row:
        if row.module == SHARED:
            return replace(row, options={**row.options, "path": self._renamed(row.options["path"])})
        tied = {}
        for name, target in row.options.get("@tied", {}).items():
            path, dot, key = target.rpartition(".")
            tied[name] = f"{self._renamed(path)}{dot}{key}"
        return replace(row, options={**row.options, "@tied": tied}) if tied else row

    def _read(self, piece: Piece, window: Window) -> None:
        before, index = self.before, self.after
        self._submodels.append(submodel := Submodel(index, [window]))
        example = self._example(submodel, piece.window)
        found = trace(submodel.model, example)
        frame = shapes(found, mismatch_advice)
        mark_uncalled(frame, submodel.model, self._added)
        root = read(submodel.model)
        self.roots.append(_without_gaps(root))
        rows = root.subtree()
        start = [path for path, _ in found.rows].index(index.paths[window.start])
        span = slice(start, start + window.stop - window.start)
        if [module for _, module in found.rows[span]] != index.modules[window.span]:
            raise OutsideSubmodel
        facts = row_facts(found, frame, rows).take(span)
        # A pass casts its example to the dtype of the first weights, which may not be the model's.
        given = [value.meta for span in found.spans[:1] for value in span.inputs or ()]
        if found.kind != "fake" or given != list(map(TensorMeta.of, tensors_in(example))):
            raise OutsideSubmodel
        old_calls = filter(None, before.facts.call[piece.window.span])
        has_objects = any(call.has_objects for call in old_calls)
        for call in filter(None, facts.call):
            call.has_objects, call.is_repeated = has_objects, True
        index.rows[window.span] = rows[span]
        self._splice_facts(piece, window, facts)
        if submodel.graph:
            self._follow_values(submodel, piece.window, found)
        else:
            self.is_whole |= failures.follow(before, index, piece, window, found, self._is_single)
        self._note_doubts(piece, window, found)

    def _example(self, submodel: Submodel, old: Window) -> Any:
        """What the rows that were there got, or None if the pass does not reach them."""
        facts, tops = self.before.facts, old.tops(self.before)
        if not submodel.graph:
            return submodel.example_for(facts, tops[0]) if facts.is_called[tops[0]] else None
        if not facts.is_called[tops].any():
            return None
        example = submodel.graph_example(self._values[old.parent])
        if example is None or not facts.is_called[tops].all():
            raise OutsideSubmodel
        return example

    def _follow_values(self, submodel: Submodel, old: Window, found: Trace) -> None:
        """Each value that a graph's window hands on must be as it was, or be new to all rows."""
        assert submodel.graph
        failures.require_untouched(
            self.before, self.after, old, submodel.windows[0], self._is_on_one_side
        )
        known, now = self._values[old.parent], value_metas(self.after, submodel.windows)
        handed_on = (*submodel.graph.handed_on, *submodel.graph.module.outputs)
        wiring = self.before.wirings[id(submodel.graph.real)]
        for name in handed_on if found.spans else ():
            is_same = now.get(name) == known.get(name)
            if name not in now or not (is_same or all(name not in entry[2] for entry in wiring)):
                raise OutsideSubmodel
        known |= now

    def _splice_facts(self, piece: Piece, window: Window, facts: RowFacts) -> None:
        """Put in a window's facts, and correct the totals of the rows above it."""
        index, old = self.after, piece.window
        index.facts = index.facts.spliced(
            slice(window.start, window.start + old.stop - old.start), facts
        )
        self.rewritten.update(above := window.above(index))
        for at in above:  # Their old children would keep old tensors alive.
            index.rows[at] = index.rows[at].changed(children=(Row(""),))
        for name in ("parameters", "flops"):
            was, now = getattr(self.before.facts, name), getattr(index.facts, name)
            now[above] += now[window.tops(index)].sum() - was[old.tops(self.before)].sum()

    def _note_doubts(self, piece: Piece, window: Window, found: Trace) -> None:
        """Note what only a pass of the whole model can settle."""
        index, old, core = self.after, piece.window, piece.core
        index.writes_in_place |= writes_in_place(found)
        index.has_layer_numbers |= has_layer_numbers(index.modules[window.span])
        is_in_line = is_plain(self.before, old)
        is_exact = is_in_line or is_only_run(self.before, old, is_rearranged=piece.is_rearranged)
        around = (index.modules[at] for at in window.above(index))
        index.wirings = index.wirings | wirings_of((*around, *index.modules[window.span]))
        # In a line of rows, nothing comes before the first or after the last.
        has_earlier = old.start > 1 or not is_in_line
        has_later = old.stop < len(self.before.rows) or not is_in_line
        is_at_edge = (has_earlier and old.start == core.start) or (
            has_later and core.stop == old.stop
        )
        is_felt = is_at_edge and (index.writes_in_place or index.failure is not None)
        if is_graph(index, window.parent):  # Any row may read what this one writes.
            is_felt = index.writes_in_place
        if index.has_example:
            index.needs_full_pass |= not is_exact or is_felt
            index.is_provisional |= not is_exact and piece.is_rearranged

    def _reread(self, at: int, names: Iterable[str]) -> None:
        """Read a foreign row above the windows again, in which these attributes have changed."""
        index = self.after
        index.rows[at], self.has_new_options = with_present_attributes(index.rows[at]), True
        readers = [type(index.modules[above]) for above in (*index.ancestors(at), at)]
        if index.has_example:
            index.needs_full_pass = True
            index.is_provisional |= any(forward_uses(c, name) for name in names for c in readers)

    def _take_owners(self, changes: LocalChanges) -> None:
        """No part of a new row may belong to a row outside its window."""
        before, index = self.before, self.after
        old = [owners_of(before.modules[span], before.rows[span]) for span, _ in self.spans]
        new = [owners_of(index.modules[span], index.rows[span]) for _, span in self.spans]
        gone, come = ({k: v for each in side for k, v in each.items()} for side in (old, new))
        is_shared = len(come) < sum(map(len, new)) or any(
            k in index.owners for k in come.keys() - gone
        )
        if is_shared or not changes.unknown <= come.keys():
            raise OutsideSubmodel
        for key in gone:
            del index.owners[key]
        index.owners |= come

    def _take_fingerprints(self) -> None:
        """Only the chunks with a changed row are taken again."""
        chunks, index = self.before.chunks, self.after
        index.chunks, start = [], 0
        for chunk, end in zip(chunks, accumulate(chunk.size for chunk in chunks), strict=True):
            if any(old.start < end < old.stop for old, _ in self.spans):
                continue  # It joins the next one.
            stop = self._moved(end)
            has_window = any(span.start < stop and start < span.stop for _, span in self.spans)
            is_above = any(start <= at < stop for at in self.rewritten)
            if has_window or (is_above and not chunk.fingerprint.has_same_rows()):
                index.chunks += chunks_of(index.modules[start:stop])
            else:
                index.chunks.append(chunk)
            start = stop


def _without_gaps(row: Row) -> Row:
    shown = (_without_gaps(child) for child in row.children if child.cls is not Gap)
    return replace(row, children=tuple(shown)) if row.children else row


def _name_rows(index: ModelIndex, start: int, stop: int) -> None:
    """Work out the paths in a range of positions from the names."""
    if index.depths[start:stop].max() == 1:
        index.paths[start:stop] = index.names[start:stop]
        return
    above = index.ancestors(start)[1:]
    prefixes = dict(enumerate(["", *(f"{index.paths[at]}." for at in above)]))
    paths = []
    for name, depth in zip(index.names[start:stop], index.depths[start:stop].tolist(), strict=True):
        paths.append(path := prefixes[depth - 1] + name)
        prefixes[depth] = path + "."
    index.paths[start:stop] = paths
