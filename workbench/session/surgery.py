"""Sets a row's options, with the widths that follow from them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from workbench.catalog.onnx.operator import Operator
from workbench.catalog.registry import KINDS
from workbench.conventions import COUNT
from workbench.editing.configs.libraries import config_of
from workbench.editing.widths.change import change_width
from workbench.editing.widths.options import as_sizes
from workbench.editing.widths.size_constraints import may_be_width
from workbench.editing.widths.solve import WidthConflict
from workbench.editing.widths.trial import WidthEdit
from workbench.editing.widths.unused import unresized_parameters
from workbench.editing.widths.verify import first_rescaled_row
from workbench.errors import ErrorCode, TableError, blame, describe_row, suggest
from workbench.model.layer_sizes import size_from_layers
from workbench.model.read import read
from workbench.rows import edits
from workbench.rows.options import format_options, same
from workbench.rows.row import SHARED, Row, find, join, parent_path
from workbench.rows.splices import follow_names, names
from workbench.rows.wires import GRAPH, SIDES, wires_in
from workbench.session.report import Report, few, joined
from workbench.session.session import Session

_NO_EXAMPLE = "Without an example, no other sizes follow."


def set_options(
    session: Session, paths: Sequence[str], options: Mapping[str, Any], *, follow: bool
) -> None:
    # Rows that need nothing to follow are planned together, as a plan costs a walk of the model.
    alone: dict[str, Mapping[str, Any]] = {}
    summaries = []
    is_width = False
    for path, row in zip(paths, session.some_rows(paths), strict=True):
        with blame(path, "options"):
            changes = {_option_name(row, key): value for key, value in options.items()}
            summary = f"Set {format_options(changes)} on {describe_row(path)}."
            if kind := KINDS.get(row.module):
                # A size from NumPy or a spreadsheet is a size too.
                usual = (
                    changes.keys()
                    & kind.options.keys() - kind.convert.keys() - wires_in(row.options).keys()
                )
                changes |= kind.checked({name: changes[name] for name in usual}, row.options)
        widths = [name for name, v in changes.items() if may_be_width(name, v) and name[0] != "@"]
        if isinstance(row.live, Operator):  # Its sizes are those of its tensors.
            widths = []
        widths = [name for name in widths if name not in SIDES]
        is_width = is_width or bool(widths)
        if follow and widths and row.module != SHARED and session.example is not None:
            assert row.live is not None
            _set_and_follow(session, path, row.live, changes, widths, summary)
        else:
            alone[path] = changes
            summaries.append(summary)
    is_resized = alone and _set_alone(session, alone, joined(summaries)).resized
    if is_resized and is_width and follow and session.example is None:
        session.tell(Report("", notes=(_NO_EXAMPLE,)))


def _option_name(row: Row, key: str) -> str:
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
        name = row.module.rpartition(".")[2]
        hint = suggest(key, row.plain_options, "Its options are the attributes that it has.")
        raise TableError(f"{name} has no option {key!r}{hint}")
    return key


def _set_alone(session: Session, changes: Mapping[str, Mapping[str, Any]], summary: str) -> Report:
    """`changes` is by path."""

    def changed(options: Mapping[str, Any], row: Row) -> Row:
        new = replace(row, options={**row.options, **options})
        if "inputs" in options and row.module == GRAPH:
            return follow_names(new, names(row, "inputs"), names(new, "inputs"))
        return new

    before = session.rows()
    rows = edits.change(before, {path: partial(changed, each) for path, each in changes.items()})
    for path, options in changes.items():
        if "outputs" in options and wires_in(find(before, path).options):
            old, new = (names(find(tree, path), "outputs") for tree in (before, rows))
            graph = follow_names(find(rows, parent_path(path)), old, new)
            rows = edits.put(rows, parent_path(path), graph)
    return session.apply(rows, summary)


def _set_and_follow(
    session: Session,
    path: str,
    module: nn.Module,
    changes: Mapping[str, Any],
    widths: list[str],
    summary: str,
) -> None:
    followed, row = [], read(module)
    for option in widths:
        if not _has(row, option, changes[option]) and _follow(
            session, path, changes, option, summary
        ):
            followed.append(option)
            row, summary = read(module), ""
    if followed and row.module in KINDS:
        # What its constructor would refuse, such as a padding index past the end.
        with blame(path):
            KINDS[row.module].blank(row.plain_options)
    left = {name: value for name, value in changes.items() if not _has(row, name, value)}
    if clash := [name for name in followed if name in left]:
        cause = f"{clash[0]} is tied to {followed[-1]}, so they cannot have those two sizes."
        raise TableError(cause, row=path, column="options")
    if left:
        _set_alone(session, {path: left}, summary)


def _has(row: Row, option: str, value: Any) -> bool:
    kind = KINDS.get(row.module)
    now = row.options.get(option, kind.defaults.get(option, ...) if kind else ...)
    return same(now, value) or as_sizes(now) == as_sizes(value) != ()


def _follow(
    session: Session, path: str, changes: Mapping[str, Any], option: str, summary: str
) -> bool:
    """Whether the option is a width that the pass shows, and has been set."""
    try:
        surgery = change_width(session.trace(), session.example, path, changes, option)
    except WidthConflict as conflict:
        raise _refusal(path, {option: changes[option]}, conflict) from None
    if surgery is None:
        return False
    overlaps = {r.old: surgery.transfer.overlap(r) for r in surgery.resizes}
    session.adopt(surgery.undo, _report(summary, path, changes, surgery), overlaps)
    session.looks.offer(surgery.traces[0])
    return True


def _refusal(path: str, change: Mapping[str, Any], conflict: WidthConflict) -> TableError:
    pin = conflict.pin
    what = format_options(change) + ("" if pin.path == path else f" on {describe_row(path)}")
    return TableError(
        f"{what} cannot follow here: {pin.cause}.",
        row=pin.path,
        column="options",
        code=ErrorCode.CANNOT_FOLLOW,
    )


def _report(summary: str, path: str, changes: Mapping[str, Any], surgery: WidthEdit) -> Report:
    ties = surgery.graph
    order = {row: at for at, row in enumerate(ties.modules)}
    followed: dict[str, dict[str, Any]] = defaultdict(dict)
    for row, _, name, value in sorted(surgery.settings, key=lambda setting: order[setting.path]):
        if not name.startswith("_") and not (row == path and name in changes):
            followed[row][name] = value
    holders = [holder for resize in surgery.resizes for holder in ties.holders[id(resize.old)]]
    resized = [join(h.path, h.name) for h in sorted(holders, key=lambda h: order[h.path])]
    return Report(summary, tuple(resized), followed=dict(followed), notes=(*_notes(surgery),))


def _notes(surgery: WidthEdit) -> Iterator[str]:
    ties, carrier, before = surgery.graph, surgery.transfer, surgery.graph.traces[0]
    if carrier.choice.scrambled:
        where = describe_row(carrier.choice.scrambled[0])
        yield f"Not all units keep their route through {where}, so the outputs move."
    elif carrier.grows and carrier.mixing_rows:
        where = describe_row(carrier.mixing_rows[0])
        yield f"The new units count in {where} from the start, so the outputs move."
    elif (path := first_rescaled_row(before, surgery.traces[0])) is not None:
        yield f"A number in {describe_row(path)} depends on this width, so the outputs move."
    if unused := unresized_parameters(ties, surgery.sizes):
        yield f"Unused by the example, and so left as they were: {few(unused)}."
    # A loss goes by these, and the example may have no labels to show that.
    # Those that the layers or a config account for follow at the end of the edit.
    counts = {
        name: store[name]
        for row, store, name, new in surgery.stale
        if COUNT.fullmatch(name)
        and size_from_layers(ties.modules[row], name) != new
        and config_of(ties.modules[row]) is None
    }
    for name, size in counts.items():
        yield f"{name} is still {size}, as other tensors have that size."
    if before.failure:
        where = describe_row(before.failure.call.path)
        yield f"Sizes followed only as far as {where}, where the example failed."
