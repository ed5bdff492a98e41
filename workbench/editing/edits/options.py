"""The edit that sets rows' options, with the widths that follow from them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from workbench.analysis.trace import collecting_later
from workbench.catalog.onnx.operator import Operator
from workbench.catalog.onnx.weights import width_names
from workbench.catalog.registry import KINDS
from workbench.conventions import LAYER_SIZES
from workbench.editing.diff import RowDiff
from workbench.editing.edits.counts import set_counts
from workbench.editing.edits.draft import Draft, Edit, path_argument
from workbench.editing.edits.mismatches import follow_mismatches
from workbench.editing.edits.plan import Call
from workbench.editing.edits.resizing import record_resize, set_width
from workbench.editing.report import joined
from workbench.editing.widths.change import change_width, change_widths
from workbench.editing.widths.dependencies import DependencyGraph
from workbench.editing.widths.options import as_sizes
from workbench.editing.widths.size_constraints import current_width, may_be_width
from workbench.editing.widths.solve import WidthConflict
from workbench.errors import TableError, blame, describe_row, suggest
from workbench.model.read import read
from workbench.model.writes import tentatively
from workbench.rows import edits
from workbench.rows.options import format_options, same
from workbench.rows.row import SHARED, Row, find, parent_path
from workbench.rows.splices import follow_names, names
from workbench.rows.wires import GRAPH, SIDES, wires_in

Options = Mapping[str, Any]


class _Request(NamedTuple):
    """The new options of a row, and the names of those that may be widths."""

    module: nn.Module
    changes: Options
    widths: list[str]
    summary: str


@dataclass(frozen=True)
class SetOptions(Edit):
    """Sets options of rows. With `follow`, a new width changes every size that is tied to it."""

    works_on_weights = True
    paths: Sequence[str]
    options: Options
    follow: bool = True

    def call(self) -> Call:
        follow = {} if self.follow else {"follow": False}
        return Call("set", (path_argument(self.paths),), {**follow, **self.options})

    def local_paths(self) -> Sequence[str]:
        return self.paths

    def stage(self, draft: Draft) -> None:
        # Rows that need nothing to follow are set together, since each diff walks the model.
        alone: dict[str, Options] = {}
        summaries, has_width = [], False
        following: dict[str, _Request] = {}
        paths = draft.expand(self.paths)
        if self.options.keys() & SIDES:  # New wiring could close a cycle through any rows.
            draft.require_whole_model()
        follows = self.follow and draft.example is not None
        left = set_counts(draft, paths, self.options) if follows else {}
        for path, row in zip(paths, draft.rows_at(paths), strict=True):
            options = left.get(path, self.options)
            if self.options and not options:
                continue
            with blame(path, "options"):
                changes = {_option_name(row, key): value for key, value in options.items()}
                summary = f"Set {format_options(changes)} on {describe_row(path)}."
                changes |= _converted(row, changes)
            widths = _widths(row, changes) if self.follow else []
            has_width = has_width or bool(widths)
            if widths and row.module != SHARED and draft.example is not None:
                assert row.live is not None
                following[path] = _Request(row.live, changes, widths, summary)
            else:
                alone[path] = changes
                summaries.append(summary)
        done = _set_together(draft, following) if len(following) > 1 else {}
        for path, request in following.items():
            _set_and_follow(draft, path, request, done.get(path))
        is_resized = alone and _set_alone(draft, alone, joined(summaries)).resized
        if is_resized and has_width and draft.example is None:
            draft.note("Without an example, no other sizes follow.")


def _option_name(row: Row, key: str) -> str:
    """Torch's name for an option, which the user may have given by a short one."""
    if key.startswith("@") or row.module == SHARED or key in wires_in(row.options):
        return key
    if kind := KINDS.get(row.module):
        try:
            return kind.option_name(key)
        except TableError:
            if not kind.to_columns:  # Options that hold tensors are not in the signature.
                raise
            return key
    if key not in row.options:
        for own in filter(lambda pair: row.options.keys() >= set(pair), LAYER_SIZES):
            if key in LAYER_SIZES[0] and "weight" in row.tensors:
                return own[LAYER_SIZES[0].index(key)]  # A Conv1D's `nf` is its `out_features`.
        name = row.module.rpartition(".")[2]
        hint = suggest(key, row.plain_options, "Its options are the attributes that it has.")
        raise TableError(f"{name} has no option {key!r}{hint}")
    return key


def _converted(row: Row, changes: Options) -> Options:
    """The values in the types that the kind takes, so that a NumPy integer counts as a size."""
    if (kind := KINDS.get(row.module)) is None:
        return {}
    plain = kind.options.keys() - kind.convert.keys() - wires_in(row.options).keys()
    return kind.checked({name: changes[name] for name in changes.keys() & plain}, row.options)


def _widths(row: Row, changes: Options) -> list[str]:
    found = (name for name, value in changes.items() if may_be_width(name, value))
    if isinstance(row.live, Operator):
        return [name for name in found if name in (*width_names(row.live.op_type), "hidden_size")]
    return [name for name in found if name[0] != "@" and name not in SIDES]


def _set_alone(draft: Draft, changes: Mapping[str, Options], summary: str) -> RowDiff:
    """Set options, which are given by path, and change no other row's sizes."""

    def changed(options: Options, row: Row) -> Row:
        new = replace(row, options={**row.options, **options})
        if "inputs" in options and row.module == GRAPH:
            return follow_names(new, names(row, "inputs"), names(new, "inputs"))
        return new

    before = draft.rows()
    rows = edits.change(before, {path: partial(changed, each) for path, each in changes.items()})
    for path, options in changes.items():
        if "outputs" in options and wires_in(find(before, path).options):
            old, new = (names(find(tree, path), "outputs") for tree in (before, rows))
            graph = follow_names(find(rows, parent_path(path)), old, new)
            rows = edits.put(rows, parent_path(path), graph)
    return draft.set_rows(before, rows, summary)


def _set_together(draft: Draft, requests: Mapping[str, _Request]) -> dict[str, str]:
    """Set a width of each row with one solve and one pass. Returns the options that were set.

    If that fails, nothing is set. Setting them one by one then finds a way, or the row to blame.
    """
    names = {}
    for path, (module, changes, widths, _) in requests.items():
        row = read(module)
        if wanted := [name for name in widths if not _has(row, name, changes[name])]:
            names[path] = wanted[0]
    if len(names) < 2:
        return {}
    changes = {path: requests[path].changes for path in names}
    trace = draft.trace()
    with suppress(WidthConflict), tentatively() as journal, collecting_later(trace.kind):
        edit = change_widths(trace, draft.example, changes, names)
        undo = journal.keep()
    if not (journal.is_kept and edit):
        return {}
    record_resize(draft, edit, undo, joined([requests[path].summary for path in names]), changes)
    return names


def _set_and_follow(draft: Draft, path: str, request: _Request, done: str | None) -> None:
    """`done` is a width that has been set already."""
    module, changes, widths, summary = request
    followed, summary = ([done], "") if done else ([], summary)
    row = read(module)
    for name in widths:
        if _has(row, name, changes[name]):
            continue
        change = partial(change_width, draft.trace(), draft.example, path, changes, name)
        if set_width(draft, {path: changes}, name, summary, change):
            followed.append(name)
            row, summary = read(module), ""
    if followed and row.module in KINDS:
        # Refuse what the constructor would refuse, such as a padding index past the end.
        with blame(path):
            KINDS[row.module].blank(row.plain_options)
    left = {name: value for name, value in changes.items() if not _has(row, name, value)}
    if isinstance(module, Operator) and left.keys() & widths:
        # If another row holds its weight, only the pass shows its widths.
        graph = DependencyGraph(draft.trace())
        left = {k: v for k, v in left.items() if current_width(graph, path, k) != v or v is None}
    if clash := [name for name in followed if name in left]:
        cause = f"{clash[0]} is tied to {followed[-1]}, so they cannot have those two sizes."
        raise TableError(cause, row=path, column="options")
    olds = {name: row.options.get(name) for name in left if name in widths}
    moves = {(old, left[n]) for n, old in olds.items() if type(old) is type(left[n]) is int}
    if (index := draft.state.index) and index.failure and moves & index.failure.sizes:
        draft.require_whole_model()
    weights = dict(draft.model.named_parameters()) if moves and draft.trace().failure else None
    if left:
        _set_alone(draft, {path: left}, summary)
    if weights and len(moves) == 1:
        follow_mismatches(draft, *moves.pop(), weights)


def _has(row: Row, option: str, value: Any) -> bool:
    kind = KINDS.get(row.module)
    now = row.options.get(option, kind.defaults.get(option, ...) if kind else ...)
    return same(now, value) or as_sizes(now) == as_sizes(value) != ()
