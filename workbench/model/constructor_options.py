"""Refuses to change an attribute of a foreign row if its constructor made something from it.

The constructor is not called again, so the table would say one thing and the model do another.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.nn.parameter import is_lazy

from workbench import conventions
from workbench.catalog.registry import KINDS
from workbench.errors import TableError
from workbench.model.forward_source import (
    constructor_uses,
    forward_uses,
    made_from,
    other_methods_use,
)
from workbench.model.layer_sizes import size_from_layers
from workbench.rows.options import format_options, is_literal, same
from workbench.rows.row import Row, is_within, join, walk


def require_effect(row: Row, path: str) -> None:
    """Check the edited options of a foreign row, if it was read from a live module."""
    if not (row.origin and (cls := row.cls)) or _has_changed_below(row):
        return
    for name, new in row.plain_options.items():
        old = row.origin.options.get(name, new)
        if same(old, new) or _rows_already_match(row, name, old, new):
            continue
        matches, change = list(_rows_with_value(row, path, old)), format_options({name: new})
        if not forward_uses(cls, name):
            if not _is_only_label(cls, name, is_seen_below=bool(matches) or _is_size(row, old)):
                continue
            cause = (
                f"Only the constructor of {cls.__name__} reads {name}, so {change} would "
                f"change nothing in the model. {_advice(row, path, name, old, new, matches)}"
            )
        elif stale := _left_stale(row, cls, name, row.origin.options):
            matches = [m for m in matches if any(is_within(m[0], join(path, n)) for n in stale)]
            if attributes := [other for other in stale if other in row.plain_options]:
                advice = f"Set {' and '.join(attributes)} in the same call."
            else:
                advice = f"{_advice(row, path, name, old, new, matches)} Then set {name} again."
            cause = (
                f"The constructor of {cls.__name__} made {', '.join(stale)} from {name}, so "
                f"{change} would change only a part of what the row computes. {advice}"
            )
        else:
            continue
        raise TableError(cause, row=path, column="options")


def _is_only_label(cls: type, name: str, *, is_seen_below: bool) -> bool:
    """Whether an attribute that `forward` never reads only records how the row was made."""
    if is_seen_below:
        return constructor_uses(cls, name) or conventions.is_width(name)
    return constructor_uses(cls, name) and not other_methods_use(cls, name)


def _left_stale(row: Row, cls: type, name: str, before: Mapping[str, Any]) -> list[str]:
    """What the constructor made from the attribute and `forward` uses, unless the edit sets it."""
    options, new = row.plain_options, row.options[name]
    present = {*options, *row.named, *row.tensors}
    made = sorted(other for other in made_from(cls, name) & present if forward_uses(cls, other))
    for other in made:
        if other in options and not same(options[other], before.get(other)):
            return []
        # The child has been replaced already, as by a `MaxAggregation` before `aggr="max"`.
        label = row.named[other].module.rpartition(".")[2] if other in row.named else ""
        if new and type(new) is str and label.lower().startswith(new.lower()):
            return []
    return made


def _has_changed_below(row: Row) -> bool:
    """Whether the same edit, such as an assigned table, changes what the constructor made."""
    for _, depth, part in walk(row):
        origin = part.origin
        if origin is None or (depth and part.has_new_options):
            return True
        names = tuple(child.name for child in part.children)
        tensors = {name: id(tensor) for name, tensor in part.tensors.items()}
        if names != origin.children or (tensors and tensors != origin.tensor_ids):
            return True
    return False


def _rows_already_match(row: Row, name: str, old: Any, new: Any) -> bool:
    """Whether the rows below were changed earlier, so that the new value only records that."""
    if row.live is not None and is_literal(new) and size_from_layers(row.live, name) == new:
        return True
    if type(new) is not int:
        return any(_rows_with_value(row, "", new))
    has_new, has_old = (_is_size(row, n) or any(_rows_with_value(row, "", n)) for n in (new, old))
    return has_new and not has_old


def _is_size(row: Row, value: Any) -> bool:
    tensors = (tensor for part in row.subtree() for tensor in part.tensors.values())
    return type(value) is int and any(not is_lazy(t) and value in t.shape for t in tensors)


def _rows_with_value(row: Row, path: str, value: Any) -> Iterator[tuple[str, str | None]]:
    """The rows below that have this value, each with its option, or None for its length."""
    if not is_literal(value) or value is None or type(value) is bool:
        return
    for below, depth, part in walk(row, path):
        kind = KINDS.get(part.module)
        if kind and kind.container and same(len(part.children), value):
            yield below, None
        options = {**(kind.defaults if kind else {}), **part.plain_options} if depth else {}
        for name, option in options.items():
            if same(option, value) or (type(option) is tuple and same(option, (value,) * 2)):
                yield below, name


def _advice(
    row: Row, path: str, name: str, old: Any, new: Any, matches: list[tuple[str, str | None]]
) -> str:
    """A sentence with the edit that would have the intended effect."""
    is_width = conventions.may_be_width(name) and _is_size(row, old)
    lists = [below for below, option in matches if option is None and not is_width]
    if lists and not any(option == name for _, option in matches):
        return f"Add or remove rows of {lists[0]!r} instead, with duplicate or remove."
    options = [(below, option) for below, option in matches if option]
    # A row that writes a width is the natural place to set it.
    options.sort(key=lambda o: (o[1] != name, not conventions.OUTPUT_WIDTH.fullmatch(o[1])))
    kinds = {below for below, _, part in walk(row, path) if part.module in KINDS}
    for below, option in options:
        if below in kinds or not is_width:
            call = f"bench.set({below!r}, {format_options({option: new})})"
            return f"Set it on the row that was made from it, as in {call}."
    if is_width:
        below, option = options[0] if options else (path, name)
        call = f"bench.set({below!r}, {option}={new})"
        return f"On a Workbench that has an example, {call} resizes its tensors."
    return f"Edit the rows below it, or replace the row by a new {row.module.rpartition('.')[2]}."
