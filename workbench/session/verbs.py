"""What the Workbench's verbs do to a session, within an undo step."""

import inspect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from workbench.analysis.trace import Trace, trace
from workbench.catalog.onnx.operator import Operator
from workbench.catalog.registry import KINDS, kind_named, kind_of
from workbench.editing.infer import with_input_sizes
from workbench.editing.initialise import initial_values
from workbench.editing.live_optimizers import optimizers_of
from workbench.editing.standalone import build_model
from workbench.errors import TableError, blame, describe_row, first_line
from workbench.execution.seeds import random_state
from workbench.model import interrupts
from workbench.model.devices import Device, Placement, usable_device
from workbench.model.distributed import require_editable
from workbench.model.forward_source import require_order_matters
from workbench.model.lock import model_lock
from workbench.model.nested import is_real_or_complex
from workbench.model.spec import Spec, from_spec, placed_rows
from workbench.model.trust import Trust, class_name
from workbench.model.writes import Freeze, Refill, perform
from workbench.rows import edits, splices
from workbench.rows.frame import nest, read_options
from workbench.rows.notes import notes_of
from workbench.rows.row import SHARED, Row, ancestors, find, join, parent_path, walk
from workbench.rows.wires import GRAPH, unwired
from workbench.session.report import Report, few, joined
from workbench.session.session import Session

# What a new row can be made from.
Source = str | type[nn.Module] | nn.Module | Spec | Row


def build_for(spec: Spec, example: Any, trust: Trust, home: Placement) -> nn.Module:
    """`wb.build`, with the input sizes that the spec leaves out taken from the example."""

    def build(root: Row) -> nn.Module:
        return build_model(root, trust, home, strict=True)

    def rehearse(root: Row) -> Trace:
        rewind = random_state(filter(None, [home.device]))
        model = build(root)
        rewind()
        return trace(model, example)

    root = from_spec(spec)
    return build(root if example is None else with_input_sizes(root, rehearse))


def replace_rows(session: Session, paths: Sequence[str], module: Source, options: Any) -> None:
    rows, summaries = session.rows(), []

    def successor(path: str, old: Row) -> Row:
        with blame(path):
            new = replace(_new_row(session, module, options), name=old.name, notes=notes_of(old))
        kind = kind_named(new.module)
        if kind and kind.container and not new.children and not new.origin:
            new = replace(new, children=old.children)
        summaries.append(f"Replaced {describe_row(path)} with {kind.name if kind else new.module}.")
        return _in_mode_of(old, _wired_as(rows, path, new))

    changed = edits.change(rows, {path: partial(successor, path) for path in paths})
    session.apply(changed, joined(summaries))


def name_for(session: Session, row: Row, place: Mapping[str, str]) -> str:
    """What a copy of the row is called there."""
    rows = session.rows()
    return edits.free_name(row.name, find(rows, edits.place(rows, **place).parent).children)


def insert_row(
    session: Session, module: Source, options: Any, name: str | None, place: Mapping[str, str]
) -> None:
    rows = session.rows()
    where = edits.place(rows, **place)
    with blame(join(where.parent, name or str(where.position))):
        row = _new_row(session, module, options)
    free = edits.free_name(row.name, find(rows, where.parent).children)
    row = replace(row, name=free if name is None else str(name))
    path = join(where.parent, row.name or str(where.position))
    rows = _spliced(edits.insert(rows, row, where), where, place)
    session.apply(rows, f"Inserted {row.module} as {describe_row(path)}.")


def wrap_row(session: Session, path: str, module: str | None) -> None:
    rows = session.rows()
    row = find(rows, path)
    several = row.live is not None and len(inspect.signature(row.live.forward).parameters) > 1
    module = module or ("seqnest" if several and row.module not in KINDS else "sequential")
    wrapper = Row(module, row.name, parms={}, buffers={}, children=(replace(row, name=""),))
    summary = f"Wrapped {describe_row(path)} in a {module}."
    session.apply(edits.put(rows, path, _in_mode_of(row, _wired_as(rows, path, wrapper))), summary)


def remove_rows(session: Session, paths: Sequence[str]) -> None:
    rows, bridges = session.rows(), dict[str, str]()
    chosen = {path: find(rows, path).name for path in paths}
    if "" in chosen:
        raise TableError(edits.IRREMOVABLE, row="")
    tops = [p for p, _, _ in walk(rows) if p in chosen and chosen.keys().isdisjoint(ancestors(p))]
    leaving = defaultdict(set)
    for path in tops:
        leaving[parent_path(path)].add(chosen[path])

    def without(names: set[str], parent: Row) -> Row:
        if parent.module != GRAPH:
            return edits.without(parent, names)
        graph, made = splices.bridge(parent, names)
        bridges.update(made)
        return graph

    rows = edits.change(rows, {path: partial(without, names) for path, names in leaving.items()})
    session.apply(rows, joined([f"Removed {describe_row(path)}." for path in tops]))
    if said := [f"{new} stands for {old}" for old, new in bridges.items()]:
        session.tell(Report("", notes=(f"Rewired: {few(said)}.",)))


def move_row(session: Session, path: str, place: Mapping[str, str]) -> None:
    if not place:
        raise TableError("Say where to move it, with before=, after= or into=.", row=path)
    rows = session.rows()
    where = edits.place(rows, **place)
    if path and where.parent != parent_path(path):
        rows = _bridged(rows, path)
    moved = edits.move(rows, path, where)
    if where.parent != parent_path(path) and find(rows, where.parent).module == GRAPH:
        # The graph's path may shift, so it is wired before the row leaves its old place.
        row = replace(find(rows, path), options=unwired(find(rows, path).options))
        moved = edits.remove(_spliced(edits.insert(rows, row, where), where, place), path)
    if where.parent == parent_path(path):
        require_order_matters(find(rows, where.parent), path)
    session.apply(moved, f"Moved {describe_row(path)}.")


def rename_row(session: Session, path: str, name: str) -> None:
    rows = session.rows()
    renamed = edits.rename(rows, path, name)
    if path and name and isinstance(find(rows, parent_path(path)).live, nn.ModuleList):
        cause = "A modulelist names its children by position. Use a moduledict for names."
        raise TableError(cause, row=path, column="name")
    session.apply(renamed, f"Renamed {describe_row(path)} to {name!r}.")


def set_trainable(session: Session, paths: Sequence[str], trainable: bool) -> None:
    groups = session.optimizer.param_groups if trainable and session.optimizer else []
    members = {parameter for group in groups for parameter in group["params"]}
    turning, joining, summaries = set[nn.Parameter](), set[nn.Parameter](), []
    for path, module in _modules(session, paths).items():
        parameters = set(filter(is_real_or_complex, module.parameters()))
        turns = {p for p in parameters - turning if p.requires_grad != trainable}
        joins = parameters - members - joining if groups else set()
        if turns:
            summaries.append(f"{'Unfroze' if trainable else 'Froze'} {describe_row(path)}.")
        elif joins:
            summaries.append(f"Added {describe_row(path)} to the optimiser.")
        turning |= turns
        joining |= joins
    if summaries:
        undo = perform([Freeze(parameter) for parameter in turning])
        session.adopt(undo, Report(joined(summaries)), joining=joining)


def initialise(
    session: Session, paths: Sequence[str], scheme: str, settings: Mapping[str, Any]
) -> None:
    values = {}
    for path, module in _modules(session, paths).items():
        values.update(initial_values(module, path, scheme, settings))
    undo = perform([Refill(tensor, new) for tensor, (_, new) in values.items()])
    summary = joined([f"Initialised {describe_row(path)} by {scheme}." for path in paths])
    fresh = tuple(name for name, _ in values.values())
    session.adopt(undo, Report(summary, fresh=fresh), restarted=values)


@model_lock()
@interrupts.held()
def move_to(session: Session, device: Device) -> Report:
    require_editable(session.model)
    old, new = session.placement.device, usable_device(device)
    if torch.device("meta") in (old, new) and old != new:
        raise TableError("The meta device holds no values, so nothing moves to or from it.")
    try:
        session.model.to(new)
    except (RuntimeError, TypeError) as error:  # Out of memory, or float64 on MPS.
        session.model.to(old)
        raise TableError(f"The model cannot move to {new}: {first_line(error)}") from error
    session.home = replace(session.home, device=new)
    for optimizer in optimizers_of([*session.model.parameters()], None) if old != new else ():
        optimizer.load_state_dict(optimizer.state_dict())  # It puts state beside its parameter.
    report = Report(f"Moved the model to {new}.")
    session.notify(report)
    return report


def _modules(session: Session, paths: Sequence[str]) -> dict[str, nn.Module]:
    rows = zip(paths, session.some_rows(paths), strict=True)
    return {path: row.live for path, row in rows if row.live is not None}


def _new_row(session: Session, source: Source, options: Any) -> Row:
    if isinstance(source, type) and issubclass(source, nn.Module):
        kind = kind_of(source)
        # A class that the user's own code hands over needs no trust.
        session.trust.classes[class_name(source)] = source
        source = kind.name if kind else class_name(source)
    if isinstance(source, str):
        with blame(column="options"):
            args, named = read_options(options)
        return Row(source.strip(), options=named, args=args, parms={}, buffers={})
    if options is not None:
        raise TableError("A module or a table brings its own options.")
    if not isinstance(source, Row):
        source, *others = nest(placed_rows(source))
        if others:
            raise TableError("The table has several top rows. Put them under a sequential.")
    return edits.as_copy(source)


def _wired_as(rows: Row, path: str, new: Row) -> Row:
    """In a graph it takes the old row's wiring, and an operator the old one's tensors too."""
    if not path or find(rows, parent_path(path)).module != GRAPH:
        return new
    old, kind = find(rows, path), kind_named(new.module)
    if (
        kind
        and issubclass(kind.cls, Operator)
        and isinstance(old.live, Operator)
        and not new.tensors
    ):
        slots = {
            slot.name
            for slot in kind.cls.slots_for(len(old.tensors) + len(splices.names(old, "inputs")))
        }
        parms, buffers = (
            {n: t for n, t in (held or {}).items() if n in slots}
            for held in (old.parms, old.buffers)
        )
        new = replace(new, parms=parms, buffers=buffers)
    return splices.in_place_of(old, new)


def _spliced(rows: Row, where: edits.Place, place: Mapping[str, str]) -> Row:
    graph = find(rows, where.parent)
    if graph.module != GRAPH:
        return rows
    is_before = "before" in place
    return edits.put(rows, where.parent, splices.splice(graph, where.position, is_before=is_before))


def _bridged(rows: Row, path: str) -> Row:
    """With nothing in its graph reading the row any more."""
    row, where = find(rows, path), edits.place(rows, before=path)
    if (graph := find(rows, where.parent)).module != GRAPH:
        return rows
    children = list((graph := splices.bridge(graph, {row.name})[0]).children)
    children.insert(where.position, row)
    return edits.put(rows, where.parent, replace(graph, children=tuple(children)))


def _in_mode_of(old: Row, new: Row) -> Row:
    if "@training" not in old.options or new.module == SHARED:
        return new
    return replace(new, options={"@training": old.options["@training"], **new.options})
