"""The edits that add, remove, replace, move and rename rows."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from workbench.catalog.registry import KINDS, kind_named, kind_of
from workbench.editing.edits.draft import Draft, Edit, path_argument
from workbench.editing.edits.places import (
    Place,
    Places,
    bypassed,
    paths_of,
    places_in,
    spliced,
    wired_as,
)
from workbench.editing.edits.plan import Call
from workbench.editing.local.row_facts import is_self_contained
from workbench.editing.operations.stage import (
    called_children_among,
    edit_targets,
    is_added,
    is_operation,
    operations_among,
)
from workbench.editing.report import few, joined
from workbench.errors import TableError, blame, describe_row
from workbench.model.forward.edits import AFTER, BEFORE, REPLACE
from workbench.model.forward_source import require_order_matters
from workbench.model.spec import Spec, placed_rows
from workbench.model.trust import class_name
from workbench.rows import edits, splices
from workbench.rows.frame import nest, read_options
from workbench.rows.notes import notes_of
from workbench.rows.row import SHARED, Row, ancestors, find, join, parent_path, positions_of, walk
from workbench.rows.wires import GRAPH, SIDES, unwired

# What a new row can be made from.
Source = str | Callable[..., Any] | nn.Module | Spec | Row


@dataclass(frozen=True)
class Replace(Edit):
    """Puts another module in the place of each row."""

    paths: Sequence[str]
    module: Source
    options: Any = None

    def call(self) -> Call:
        return Call("replace", (path_argument(self.paths), self.module, self.options), source_at=1)

    def local_paths(self) -> Sequence[str]:
        return self.paths

    def stage(self, draft: Draft) -> None:
        paths = draft.expand(self.paths)
        new_row = partial(_new_row, draft, self.module, self.options)
        if not (paths := _edit_operations(draft, paths, REPLACE, new_row)):
            return
        rows, summaries = draft.rows(), []

        def successor(path: str, old: Row) -> Row:
            with blame(path):
                new = replace(new_row(), name=old.name, notes=notes_of(old))
            kind = kind_named(new.module)
            if kind and kind.container and not new.children and not new.origin:
                new = replace(new, children=old.children)
            name = kind.name if kind else new.module
            summaries.append(f"Replaced {describe_row(path)} with {name}.")
            return _in_mode_of(old, wired_as(rows, path, new))

        changed = edits.change(rows, {path: partial(successor, path) for path in paths})
        draft.set_rows(rows, changed, joined(summaries))


@dataclass(frozen=True)
class Insert(Edit):
    """Adds a row, by default at the end of the root."""

    module: Source
    options: Any = None
    name: str | None = None
    place: Places = field(default_factory=dict)

    def call(self) -> Call:
        named = {} if self.name is None else {"name": self.name}
        return Call("insert", (self.module, self.options), {**named, **self.place}, source_at=0)

    def local_paths(self) -> Sequence[str]:
        return paths_of(self.place)

    def stage(self, draft: Draft) -> None:
        places = places_in(draft, self.place)
        new_row = partial(_new_row, draft, self.module, self.options)
        if self.place.keys() in ({BEFORE}, {AFTER}):
            (side,) = self.place
            paths = [place[side] for place in places]
            if not (paths := _edit_operations(draft, paths, side, new_row, self.name)):
                return
            places = [{side: path} for path in paths]
        rows, additions = draft.rows(), []
        for place in places:
            where = edits.place(rows, **place)
            with blame(join(where.parent, self.name or str(where.position))):
                additions.append((where, new_row()))
        _insert(draft, rows, additions, self.name, is_before="before" in self.place)


@dataclass(frozen=True)
class Duplicate(Edit):
    """Inserts a copy of a row right after it."""

    path: str

    def call(self) -> Call:
        return Call("duplicate", (self.path,))

    def local_paths(self) -> Sequence[str]:
        return [self.path]

    def stage(self, draft: Draft) -> None:
        paths = draft.expand([self.path])
        # A row that an edited forward calls needs a call for its copy too.
        for path in [path for path in paths if is_added(draft.model, path)]:
            copy = partial(edits.as_copy, find(draft.rows(), path))
            if not _edit_operations(draft, [path], AFTER, copy):
                paths = [other for other in paths if other != path]
        if paths:
            rows = draft.rows()
            copies = [(edits.place(rows, after=p), edits.as_copy(find(rows, p))) for p in paths]
            _insert(draft, rows, copies)


@dataclass(frozen=True)
class Wrap(Edit):
    """Puts a row inside a new container, which takes its place and its name."""

    path: str
    container: str | None = None

    def call(self) -> Call:
        return Call("wrap", (self.path, self.container))

    def local_paths(self) -> Sequence[str]:
        return [self.path]

    def stage(self, draft: Draft) -> None:
        rows, summaries = draft.rows(), []

        def wrapped(path: str, row: Row) -> Row:
            inputs = 0 if row.live is None else len(inspect.signature(row.live.forward).parameters)
            default = "seqnest" if inputs > 1 and row.module not in KINDS else "sequential"
            container, child = self.container or default, replace(row, name="")
            summaries.append(f"Wrapped {describe_row(path)} in a {container}.")
            wrapper = Row(container, row.name, parms={}, buffers={}, children=(child,))
            return _in_mode_of(row, wired_as(rows, path, wrapper))

        changed = edits.change(rows, {p: partial(wrapped, p) for p in draft.expand([self.path])})
        draft.set_rows(rows, changed, joined(summaries))


@dataclass(frozen=True)
class Remove(Edit):
    """Takes rows out, with everything below them."""

    paths: Sequence[str]

    def call(self) -> Call:
        return Call("remove", (path_argument(self.paths),))

    def local_paths(self) -> Sequence[str]:
        return self.paths

    def stage(self, draft: Draft) -> None:
        paths = _edit_operations(draft, draft.expand(self.paths), REPLACE)
        rows, rewired = draft.rows(), dict[str, str]()
        names = {path: find(rows, path).name for path in paths}
        if "" in names:
            raise TableError(edits.IRREMOVABLE, row="")
        tops = [p for p, _, _ in walk(rows) if p in names and names.keys().isdisjoint(ancestors(p))]
        by_parent = defaultdict(set)
        for path in tops:
            by_parent[parent_path(path)].add(names[path])

        def without(children: set[str], parent: Row) -> Row:
            if parent.module == GRAPH:
                parent, bridges = splices.bridge(parent, children)
                rewired.update(bridges)
            return edits.rearranged(parent, children)

        changed = edits.change(rows, {p: partial(without, gone) for p, gone in by_parent.items()})
        draft.set_rows(rows, changed, joined([f"Removed {describe_row(path)}." for path in tops]))
        if notes := [f"{new} stands for {old}" for old, new in rewired.items()]:
            draft.note(f"Rewired: {few(notes)}.")


@dataclass(frozen=True)
class Move(Edit):
    """Moves a row, with everything below it."""

    path: str
    place: Place

    def call(self) -> Call:
        return Call("move", (self.path,), self.place)

    def local_paths(self) -> Sequence[str]:
        return [self.path, *paths_of(self.place)]

    def stage(self, draft: Draft) -> None:
        if not self.place:
            raise TableError("Say where to move it, with before=, after= or into=.", row=self.path)
        paths, (place, *others) = draft.expand([self.path]), places_in(draft, self.place)
        if others:
            raise TableError(f"Rows can move to only one place, and there are {len(others) + 1}.")
        if len(paths) == 1:
            return self._move(draft, paths[0], place)
        # Each move may renumber the other rows, so they are followed by their keys.
        keys = draft.state.keys.of(draft.rows())
        for path in reversed(paths) if "after" in place else paths:
            now = {key: at for at, key in draft.state.keys.of(draft.rows()).items()}
            there = {side: now.get(keys.get(at, ""), at) for side, at in place.items()}
            self._move(draft, now[keys[path]], there)
        return None

    @staticmethod
    def _move(draft: Draft, path: str, place: Place) -> None:
        before = rows = draft.rows()
        where = edits.place(rows, **place)
        if path and where.parent != parent_path(path):
            rows = bypassed(rows, path)
        moved = edits.move(rows, path, where)
        if where.parent == parent_path(path):
            if is_added(draft.model, path):
                cause = "An edited forward calls it in one place, so moving it changes nothing."
                raise TableError(cause, row=path)
            require_order_matters(find(rows, where.parent), path)
        elif find(rows, where.parent).module == GRAPH:
            # The graph's path may shift, so it is wired before the row leaves its old place.
            row = replace(find(rows, path), options=unwired(find(rows, path).options))
            moved = edits.remove(spliced(edits.insert(rows, row, where), where, place), path)
        draft.set_rows(before, moved, f"Moved {describe_row(path)}.")


@dataclass(frozen=True)
class Rename(Edit):
    """Gives a row another name in its parent. An empty name means its position."""

    path: str
    name: str

    def call(self) -> Call:
        return Call("rename", (self.path, self.name))

    def local_paths(self) -> Sequence[str]:
        return [self.path]

    def stage(self, draft: Draft) -> None:
        rows, paths, name = draft.rows(), draft.expand([self.path]), self.name.strip()
        renamed = rows
        for path in reversed(paths):  # Children first, while their paths still hold.
            renamed = edits.rename(renamed, path, name)
            if path and name and isinstance(find(rows, parent_path(path)).live, nn.ModuleList):
                cause = "A modulelist names its children by position. Use a moduledict for names."
                raise TableError(cause, row=path, column="name")
        summaries = [f"Renamed {describe_row(path)} to {name!r}." for path in paths]
        draft.set_rows(rows, renamed, joined(summaries))


def _edit_operations(
    draft: Draft,
    paths: Sequence[str],
    action: str,
    new_row: Callable[[], Row] | None = None,
    name: str | None = None,
) -> list[str]:
    """Make the part of an edit that changes a `forward`, and return the paths that are left."""
    rest = [path for path in paths if not is_operation(draft.model, path)]
    siblings = [] if action == REPLACE else called_children_among(draft, rest, name)
    edit_targets(draft, operations_among(draft, paths) + siblings, action, new_row, name)
    return [path for path in rest if all(path != target.path for target in siblings)]


def _insert(
    draft: Draft,
    rows: Row,
    additions: Sequence[tuple[edits.Place, Row]],
    name: str | None = None,
    *,
    is_before: bool = False,
) -> None:
    """Add rows at places of the present table. Among siblings, a name is numbered from `name_2`."""
    by_parent, summaries = defaultdict(list), []
    for where, row in sorted(additions, key=lambda addition: addition[0].position):
        by_parent[where.parent].append((where.position, row))

    def filled(path: str, parent: Row) -> Row:
        for count, (position, row) in enumerate(by_parent[path]):
            free = edits.free_name(row.name if name is None else name, parent.children)
            row, position = (
                replace(row, name=free if name is None or count else name),
                position + count,
            )
            parent = edits.with_child(parent, row, edits.Place(path, position))
            if parent.module == GRAPH:
                parent = splices.splice(parent, position, is_before=is_before)
            new = describe_row(join(path, row.name or str(positions_of(parent.children)[position])))
            summaries.append(f"Inserted {row.module} as {new}.")
        return parent

    changed = edits.change(rows, {path: partial(filled, path) for path in by_parent})
    draft.set_rows(rows, changed, joined(summaries))


def _new_row(draft: Draft, source: Source, options: Any) -> Row:
    if isinstance(source, type) and issubclass(source, nn.Module):
        kind = kind_of(source)
        # A class that the user's own code hands over needs no trust.
        draft.state.trust.classes[class_name(source)] = source
        source = kind.name if kind else class_name(source)
    if callable(source) and not isinstance(source, nn.Module):
        source = _kind_for(source)
    if isinstance(source, str):
        # The paths of operations spell it `log_softmax`, where the kind is `logsoftmax`.
        if not kind_named(source) and (kind := kind_named(source.strip().replace("_", ""))):
            source = kind.name
        with blame(column="options"):
            args, named = read_options(options)
        if named.keys() & SIDES:
            draft.require_whole_model()
        return Row(source.strip(), options=named, args=args, parms={}, buffers={})
    if options is not None:
        raise TableError("A module or a table brings its own options.")
    if not isinstance(source, Row):
        source, *others = nest(placed_rows(source))
        if others:
            raise TableError("The table has several top rows. Put them under a sequential.")
    if not is_self_contained(source):
        draft.require_whole_model()
    return edits.as_copy(source)


def _kind_for(function: Any) -> str:
    """The name of the kind that computes one of torch's functions, such as `F.gelu`."""
    name = getattr(function, "__name__", type(function).__name__)
    is_torchs = any(getattr(home, name, None) is function for home in (nn.functional, torch))
    if not (is_torchs and (kind := kind_named(name.replace("_", "")))):
        raise TableError(
            f"{name} is not a module. Give a kind, a class or a module, or "
            'call a function from a row of the kind "callback".'
        )
    return kind.name


def _in_mode_of(old: Row, new: Row) -> Row:
    """A new row is in train or eval mode as the old one was."""
    if "@training" not in old.options or new.module == SHARED:
        return new
    return replace(new, options={"@training": old.options["@training"], **new.options})
