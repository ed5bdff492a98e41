"""Adds a change of widths to a draft. With data, a narrowing is repaired first."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor

from workbench.analysis.trace import collecting_later
from workbench.catalog.layer_config import LayerConfig
from workbench.catalog.onnx.operator import Operator
from workbench.conventions import COUNT
from workbench.editing.configs.libraries import config_of
from workbench.editing.edits.draft import Draft
from workbench.editing.pruning.repair import Ranking, has_readers, rank, repair, taken_back
from workbench.editing.report import Report, few
from workbench.editing.widths.change import WidthSearch
from workbench.editing.widths.operators import changed_widths, sizes_in
from workbench.editing.widths.size_constraints import build_graph
from workbench.editing.widths.solve import WidthConflict
from workbench.editing.widths.trial import WidthEdit
from workbench.editing.widths.unused import unresized_parameters
from workbench.editing.widths.verify import first_rescaled_row
from workbench.errors import ErrorCode, TableError, describe_row
from workbench.model.layer_sizes import size_from_layers
from workbench.model.read import unwrap
from workbench.model.writes import Write, perform, tentatively
from workbench.rows.options import format_options
from workbench.rows.row import is_within, join

# By path, the names of the options that the user set, which are not reported as having followed.
Given = Mapping[str, Collection[str]]


def set_width(
    draft: Draft,
    changes: Mapping[str, Mapping[str, Any]],
    option: str,
    summary: str,
    change: Callable[[], WidthEdit | None],
) -> bool:
    """Record a `change` that sets `option`, which is among the `changes` of some rows.

    Returns False if it finds no width to change.
    """
    try:
        with collecting_later(draft.trace().kind), tentatively() as journal:
            edit = change()
            undo = journal.keep()
    except WidthConflict as conflict:
        pin = conflict.pin
        path = next((row for row in changes if is_within(pin.path, row)), next(iter(changes)))
        what = format_options({option: changes[path][option]})
        where = "" if pin.path == path else f" on {describe_row(path)}"
        cause, code = f"{what}{where} cannot follow here: {pin.cause}.", ErrorCode.CANNOT_FOLLOW
        if nearest := conflict.nearest:
            start = "sizes that work are" if len(nearest) > 1 else "size that works is"
            cause += f" The nearest {start} {' and '.join(map(str, nearest))}."
        raise TableError(
            cause, row=pin.path, column="options", code=code, nearest=nearest
        ) from None
    if edit is None:
        return False
    record_resize(draft, edit, undo, summary, changes)
    return True


def record_resize(
    draft: Draft,
    edit: WidthEdit,
    undo: list[Write],
    summary: str,
    given: Given,
    ranking: Ranking | None = None,
) -> None:
    """Record an edit that has just been made. `ranking` is for one that is already calibrated."""
    model, draw = unwrap(draft.model), draft.state.draw_batches
    if ranking is None and draw and has_readers(edit):
        draft.require_whole_model()
        with taken_back(undo):
            ranking = rank(model, edit, draw)
    refits, report = repair(model, edit, undo, ranking or Ranking())
    draft.record(undo, _report(summary, given, edit), edit.transfer.overlaps())
    # A change of its own, so that undo takes it back before it carries the kept units across.
    draft.record(perform(refits), report)
    made, *others = edit.traces
    draft.traces.offer(replace(made, other_mode=next(iter(others), None)))


def narrow_to_shapes(
    draft: Draft, shapes: Mapping[Tensor, tuple[int, ...]], summary: str
) -> Mapping[Tensor, Tensor]:
    """Make the width edit that gives exactly these tensors these shapes, if there is one.

    Returns the new tensors by the old ones.
    """
    graph = build_graph(draft.trace(), draft.example)
    required = {
        graph.root(axis): size
        for tensor, shape in shapes.items()
        for axis, size in zip(graph.axes_of(tensor), shape, strict=False)
        if size != graph.sizes[axis]
    }
    with suppress(WidthConflict), tentatively() as journal:
        edit = WidthSearch(graph, draft.example, {}).resize(required) if required else None
        made = edit.transfer.tensors if edit else {}
        is_same = {id(old): new.shape for old, new in made.items()} == {
            id(old): shape for old, shape in shapes.items()
        }
        undo = journal.keep() if edit and is_same and has_readers(edit) else []
    if not (journal.is_kept and edit):
        return {}
    given = {path: vars(module) for path, module in graph.modules.items()}
    record_resize(draft, edit, undo, summary, given)
    return made


def _report(summary: str, given: Given, edit: WidthEdit) -> Report:
    order = {row: at for at, row in enumerate(edit.graph.modules)}
    followed: dict[str, dict[str, Any]] = defaultdict(dict)
    widths = list(changed_widths(edit.graph, edit.sizes))
    for row, _, name, value in sorted(widths + edit.settings, key=lambda s: order[s.path]):
        if isinstance(edit.graph.modules[row], Operator) and not isinstance(value, int):
            followed[row].update(sizes_in(name, value))
        elif isinstance(value, LayerConfig):
            own = (item for item in vars(value).items() if item[1] is not value.shared)
            followed[row].update((f"{name}.{key}", size) for key, size in own)
        elif not name.startswith("_") and name not in given.get(row, ()):
            followed[row][name] = value
    tensors = sorted(edit.transfer.settings(), key=lambda setting: order[setting.path])
    resized = [join(tensor.path, tensor.name) for tensor in tensors]
    return Report(summary, tuple(resized), followed=dict(followed), notes=(*_notes(edit),))


def _notes(edit: WidthEdit) -> Iterator[str]:
    graph, transfer, before = edit.graph, edit.transfer, edit.graph.traces[0]
    if transfer.choice.scrambled:
        where = describe_row(transfer.choice.scrambled[0])
        yield f"Not all units keep their route through {where}, so the outputs move."
    elif transfer.grows and transfer.mixing_rows:
        where = describe_row(transfer.mixing_rows[0])
        yield f"The new units count in {where} from the start, so the outputs move."
    elif (path := first_rescaled_row(before, edit.traces[0])) is not None:
        yield f"A number in {describe_row(path)} depends on this width, so the outputs move."
    yield from _head_notes(edit)
    if numbers := [size.describe(new) for size, new in edit.constants.items()]:
        yield f"Changed in its forward: {few([*dict.fromkeys(numbers)])}."
    if unused := unresized_parameters(graph, edit.sizes):
        yield f"Unused by the example, and so left as they were: {few(unused)}."
    # A loss may read a count such as `num_labels`, and an example without labels cannot show that.
    # Counts that the layers or a config account for are updated at the end of the edit.
    counts = {
        name: store[name]
        for row, store, name, new in edit.stale
        if COUNT.fullmatch(name)
        and size_from_layers(graph.modules[row], name) != new
        and config_of(graph.modules[row]) is None
    }
    for name, size in counts.items():
        yield f"{name} is still {size}, as other tensors have that size."
    if before.failure:
        where = describe_row(before.failure.call.path)
        yield f"Sizes followed only as far as {where}, where the example failed."


def _head_notes(edit: WidthEdit) -> Iterator[str]:
    graph, kept = edit.graph, edit.transfer.choice.kept
    narrowed = [
        f"{each.path or 'root'} {kept[each.heads[0]].tolist()}"
        for each in graph.attentions
        if len(each.heads) == 1 and each.heads[0] in kept and not edit.transfer.grows
    ]
    if narrowed:
        yield f"Heads kept: {few([*dict.fromkeys(narrowed)])}."
    sizes = ((each.path, axis) for each in graph.attentions for axis in each.head_sizes)
    for path, axis in [pair for pair in sizes if pair[1] in kept][:1]:
        change = f"{edit.sizes[axis]} units instead of {graph.sizes[axis]}"
        yield f"Each head of {describe_row(path)} now has {change}."
