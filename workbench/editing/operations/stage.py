"""Stages an edit of operations: a new class for each owner, and a new child for each target."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress, count, takewhile
from operator import is_not
from typing import Any, NamedTuple

from torch import nn

from workbench.analysis.trace import Trace, paths_in
from workbench.catalog.registry import kind_named, unknown_kind
from workbench.editing.edits.draft import Draft
from workbench.editing.operations.arguments import options_from
from workbench.editing.operations.targets import Target, Targets
from workbench.editing.operations.wiring import Wiring
from workbench.editing.report import Report, joined
from workbench.errors import TableError, blame, describe_row
from workbench.execution.operations import has_own_forward
from workbench.model.dynamic_classes import static_class
from workbench.model.forward.classes import SetEditedClass, class_with, edits_of
from workbench.model.forward.edits import (
    AFTER,
    BEFORE,
    REPLACE,
    ForwardEdit,
    called_children,
    is_child_name,
)
from workbench.model.forward.methods import edited_methods
from workbench.model.forward_source import names_its_children
from workbench.model.read import children_of, module_at, unwrap
from workbench.model.writes import perform
from workbench.rows import edits
from workbench.rows.options import format_options
from workbench.rows.patterns import split_operation
from workbench.rows.row import Row, is_position, is_within, join, parent_path

_IDENTITY = partial(Row, "identity", parms={}, buffers={})


class _Addition(NamedTuple):
    """A new child, with the edit that calls it."""

    target: Target
    row: Row
    edit: ForwardEdit

    @property
    def path(self) -> str:
        return join(self.target.owner, self.row.name)


def operations_among(draft: Draft, paths: Sequence[str]) -> list[Target]:
    """The targets of the paths that name operations."""
    model = unwrap(draft.model)
    if not (paths := [p for p in paths if is_operation(model, p)]):
        return []
    traced = partial(draft.traces.with_operations, model)
    flow = traced().dataflow
    if not (flow and flow.operations.keys() >= {*paths}):
        paths_in(model, paths, traced)  # It says why there is no such operation.
    return Targets(traced()).of_operations(paths)


def is_operation(model: nn.Module, path: str) -> bool:
    return isinstance(path, str) and bool(split_operation(path)) and module_at(model, path) is None


def is_added(model: nn.Module, path: str) -> bool:
    """Whether an edit of its parent's forward is what calls the row."""
    parent = module_at(unwrap(model), parent_path(path)) if path else None
    return parent is not None and path.rpartition(".")[2] in called_children(edits_of(parent))


def called_children_among(draft: Draft, paths: Sequence[str], name: str | None) -> list[Target]:
    """The targets of the rows beside which a new row, of this `name`, would not be called."""
    model, named = unwrap(draft.model), []
    for path in filter(None, paths) if draft.example is not None else ():
        parent = module_at(model, parent_path(path))
        if parent is not None and module_at(model, path) is not None and has_own_forward(parent):
            # A forward may await an optional child, as a block does its `downsample`.
            is_slot = name is not None and getattr(parent, name, ...) is None
            is_named = names_its_children(type(parent), children_of(parent))
            if (is_named or is_added(model, path)) and not is_slot:
                named.append(path)
    if not named or not (trace := draft.traces.with_operations(model)).dataflow:
        return []
    return list(filter(None, map(Targets(trace).of_child, named)))


def edit_targets(
    draft: Draft,
    targets: Sequence[Target],
    action: str,
    new_row: Callable[[], Row] | None = None,
    name: str | None = None,
) -> None:
    """Have a `new_row` called in each target's place, or before or after it.

    Without `new_row`, the targets are removed, and identities take their places.
    """
    if not targets:
        return
    before = draft.traces.with_operations(unwrap(draft.model))
    wiring, additions = Wiring(before, [each for each in targets if each.locations]), []
    taken: dict[nn.Module, set[str]] = defaultdict(set)
    notes: dict[str, None] = {}
    for target in targets:
        with blame(target.path):
            row = (new_row or _IDENTITY)()
            edit = wiring.edit(target, action, _class_of(draft, row) if new_row else None)
            if new_row and (options := _inherited(target, row, edit)):
                row = replace(row, options=options)
                notes[f"Taken over from the operation: {format_options(options)}."] = None
            child = _name(target, row, action, name, taken[target.module])
            additions.append(
                _Addition(target, replace(row, name=child), edit._replace(child=child))
            )
    by_owner: dict[str, list[_Addition]] = defaultdict(list)
    for addition in additions:
        by_owner[addition.target.owner].append(addition)
    draft.record(perform([_set_class(own) for own in by_owner.values()]), Report(""))
    rows, summaries = draft.rows(), [_summary(each, is_removal=not new_row) for each in additions]
    changes = {path: partial(_with_children, before, own) for path, own in by_owner.items()}
    draft.set_rows(rows, edits.change(rows, changes), joined(summaries))
    for note in (*notes, *_checked(draft.trace(), before, additions)):
        draft.note(note)


def _class_of(draft: Draft, row: Row) -> type[nn.Module]:
    kind = kind_named(row.module)
    if not (row.cls or kind or "." in row.module):
        raise unknown_kind(row.module)
    return row.cls or (kind.cls if kind else draft.state.trust.find_class(row.module))


def _inherited(target: Target, row: Row, edit: ForwardEdit) -> dict[str, Any]:
    """A replacement that was given no options takes the operation's, such as a softmax's `dim`."""
    kind = kind_named(row.module)
    is_bare = not (row.options or row.args or row.cls)
    if not (kind and is_bare and edit.action == REPLACE and edit.operands):
        return {}
    return options_from(target, edit.operands[0], kind)


def _name(target: Target, row: Row, action: str, given: str | None, added: set[str]) -> str:
    """A replacement is named after its operation, and an inserted row after its kind."""
    taken = {*dir(target.module), *vars(target.module), *target.module._modules}
    if given is not None and (not is_child_name(given) or given in taken):
        why = "is in use" if given in taken else "is not one that Python allows after `self.`"
        raise TableError(f"The name {given!r} {why}.", column="name")
    label = row.module.rpartition(".")[2].lower()
    own = "" if is_position(row.name) else row.name
    wanted = [target.path.rpartition(":")[2]] if action == REPLACE else [given or own, label]
    name = edits.unused(next(filter(is_child_name, [*wanted, "layer"])), taken | added)
    added.add(name)
    return name


def _set_class(additions: Sequence[_Addition]) -> SetEditedClass:
    """The edits of one place are listed in the order in which their children run."""
    module = additions[0].target.module
    listed = list(edits_of(module))
    for target, _, edit in additions:
        for other in [other for other in listed if other.child == target.sibling != ""]:
            with blame(target.path):
                listed.insert(listed.index(other) + (edit.action == AFTER), _beside(other, edit))
        for place in target.places:
            later = (e.place == place and e.action != BEFORE for e in listed)
            at = next(compress(count(), later), len(listed))
            listed.insert(at, edit._replace(place=place))
    with blame(additions[0].target.path):
        return SetEditedClass(module, class_with(module, tuple(listed)))


def _beside(other: ForwardEdit, edit: ForwardEdit) -> ForwardEdit:
    """The edit that calls a child right before or after the child of an earlier edit."""
    if other.action != REPLACE:
        return other._replace(child=edit.child)
    if edit.action == BEFORE and not other.passes_on:
        raise TableError("It has several inputs, so it is unclear which the new row would take.")
    operands = other.operands if edit.action == BEFORE else ()
    return other._replace(action=edit.action, child=edit.child, operands=operands, unpacked=())


def _with_children(trace: Trace, additions: Sequence[_Addition], owner: Row) -> Row:
    """Each new row goes after the children that have run by then, so the table reads in order."""
    names = [child.name for child in owner.children]
    placed = [(float(at), child) for at, child in enumerate(owner.children)]
    for target, row, edit in additions:
        if target.sibling:
            last = names.index(target.sibling) - (edit.action == BEFORE)
        else:
            earlier = takewhile(partial(is_not, target.calls[0].span), trace.spans)
            below = (s.call.path for s in earlier if is_within(s.call.path, target.owner))
            run = {path.removeprefix(target.owner).lstrip(".").partition(".")[0] for path in below}
            last = max((at for at, name in enumerate(names) if name in run), default=-1)
        placed.append((last + 0.5, row))
    return replace(owner, children=tuple(row for _, row in sorted(placed, key=lambda p: p[0])))


def _summary(addition: _Addition, *, is_removal: bool) -> str:
    target, row, edit = addition
    old = f'{"row" if target.sibling else "operation"} "{target.path}"'
    label, new = row.module, describe_row(addition.path)
    if is_removal:
        return f"Removed {old}, and put an identity there as {new}."
    if edit.action == REPLACE:
        return f"Replaced {old} with {label}, as {new}."
    return f"Inserted {label} {edit.action} {old}, as {new}."


def _checked(after: Trace, before: Trace, additions: Sequence[_Addition]) -> Iterator[str]:
    """Refuse a row that cannot run in its place. Yields the notes for the report.

    As after an edit of rows, what follows may now fail, since the next edit may mend that.
    """
    modules, outputs = dict(after.rows), defaultdict(list)
    for span in after.spans:
        outputs[span.call.module].append(span.output)
    for addition in additions:
        target, found = addition.target, outputs[modules[addition.path]]
        if after.failure and is_within(after.failure.call.path, addition.path):
            cause = f"The new row cannot run there. {after.failure.describe()}"
        elif len(found) != len(target.calls) and not (after.failure or before.failure):
            cause = f"The new row would run {len(found)} times, and not {len(target.calls)}."
        elif addition.edit.overwrites is not None and any(
            shape != call.span.output for shape, call in zip(found, target.calls, strict=False)
        ):
            cause = f"Other code counts on {target.code} writing in place, so its shape must stay."
        else:
            continue
        raise TableError(cause, row=target.path)
    module, child = additions[0].target.module, additions[0].row.name
    for method in (
        edited_methods(static_class(module), edits_of(module)) if not additions[1:] else ()
    ):
        lines = (line.strip() for line in method.text.splitlines())
        for line in [line for line in lines if f"{method.owner}.{child}(" in line][:1]:
            yield f"Its {method.original.name} now has `{line}`."
    if after.failure and not before.failure:
        yield f"The example now fails at {describe_row(after.failure.call.path)}."
