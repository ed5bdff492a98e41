"""The edits of a row's `forward`, and the option `@forward` that lists them."""

import keyword
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from workbench.errors import TableError
from workbench.rows.options import brief_repr
from workbench.rows.row import Origin, Row, join

OPTION = "@forward"
VERSION = 1

# A child is called in the expression's place, on one of its operands, or on its result.
REPLACE, BEFORE, AFTER = "replace", "before", "after"
# A number takes the expression's place.
SIZE = "size"


class Step(NamedTuple):
    """An expression in a function: the `number`-th of the `total` that have this `code`.

    The code is only ever compared. `function` is the name of one of the module's methods, or
    `module:qualname` for a function that the step before calls.
    """

    function: str
    code: str
    number: int
    total: int


class ForwardEdit(NamedTuple):
    """One change of the expression that the last step of `place` names."""

    place: tuple[Step, ...]
    action: str
    # A replacement without a child passes its operand on.
    child: str = ""
    # The positions of the operands that the child gets, and of the lists among them to unpack.
    operands: tuple[int, ...] = ()
    unpacked: tuple[int, ...] = ()
    # Whether the child's output is cloned, since other code writes in place.
    clones: bool = False
    # The operand that the result is copied into, since other code counts on a write in place.
    overwrites: int | None = None
    size: int | None = None

    @property
    def passes_on(self) -> bool:
        """Whether the child gets one value, which could take the place of its output."""
        return len(self.operands) == 1 and not self.unpacked


Edits = tuple[ForwardEdit, ...]


def is_child_name(name: str) -> bool:
    """Whether `self.name` can stand in a method."""
    is_word = name.isidentifier() and name.isascii() and not keyword.iskeyword(name)
    return is_word and not name.startswith("__")


def to_option(edits: Iterable[ForwardEdit]) -> dict[str, Any]:
    """The edits as plain values, without their defaults."""
    usual = ForwardEdit._field_defaults
    records = (edit._asdict() | {"place": [*map(tuple, edit.place)]} for edit in edits)
    brief = [{k: v for k, v in record.items() if v != usual.get(k, ...)} for record in records]
    return {"version": VERSION, "edits": brief}


def from_option(option: Mapping[str, Any] | None) -> Edits:
    """The edits that an option lists. It may have been typed, or come from any file."""
    if option is None:
        return ()
    if (version := option.get("version")) != VERSION:
        cause = f"Its {OPTION} is in version {brief_repr(version)}, and this Workbench reads"
        raise TableError(f"{cause} version {VERSION}. Upgrade it.", column="options")
    try:
        return tuple(map(_edit, option["edits"]))
    except (TypeError, KeyError, ValueError):
        raise TableError(f"Its {OPTION} is damaged.", column="options") from None


def _edit(record: Mapping[str, Any]) -> ForwardEdit:
    edit = ForwardEdit(**record)
    place = tuple(Step(*step) for step in edit.place)
    edit = edit._replace(place=place, operands=(*edit.operands,), unpacked=(*edit.unpacked,))
    numbers = [*edit.operands, *edit.unpacked, edit.overwrites or 0]
    is_valid = (
        {tuple(map(type, step)) for step in place} == {(str, str, int, int)}
        and all(type(number) is int and number >= 0 for number in numbers)
        and (type(edit.child), type(edit.clones)) == (str, bool)
        and type(edit.size) is (int if edit.action == SIZE else type(None))
        and edit.action in (REPLACE, BEFORE, AFTER, SIZE)
        and (edit.action != BEFORE or edit.passes_on)
    )
    if not is_valid:
        raise ValueError
    return edit


def edits_in(row: Row | Origin) -> Edits:
    return from_option(row.options.get(OPTION))


def called_children(edits: Iterable[ForwardEdit]) -> set[str]:
    return {edit.child for edit in edits if edit.child}


def following_children(row: Row, path: str) -> Row:
    """The row, with edits that call its children by their present names, and none that is gone."""
    if OPTION not in row.options:
        return row
    names = {id(child.live): child.name for child in row.children if not child.is_copy}
    earlier = {} if row.live is None else row.live._modules
    edits, before = [], edits_in(row)
    for edit in before:
        if edit.child and edit.child not in row.named:
            name = names.get(id(earlier[edit.child]), "") if edit.child in earlier else ""
            if not name and edit.action == REPLACE and not edit.passes_on:
                raise TableError(
                    f"It stands for `{edit.place[-1].code}`, so forward cannot do without it. To "
                    "pass its first input on, replace it by passthrough.",
                    row=join(path, edit.child),
                )
            edit = edit._replace(child=name)
        if edit.child and not is_child_name(edit.child):
            cause = "Its parent's forward calls it, so its name must be one that Python allows."
            raise TableError(cause, row=join(path, edit.child), column="name")
        if edit.child or edit.action == SIZE or (edit.action == REPLACE and edit.passes_on):
            edits.append(edit)
    options = {name: value for name, value in row.options.items() if name != OPTION}
    if named := options.get("@named"):
        gone = called_children(before) - called_children(edits)
        options["@named"] = [name for name in named if name not in gone]
    return replace(row, options=options | ({OPTION: to_option(edits)} if edits else {}))
