"""The places that rows are put in, and how a row is wired where its place is in a graph."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from workbench.catalog.onnx.operator import Operator
from workbench.catalog.registry import kind_named
from workbench.editing.edits.draft import Draft
from workbench.editing.local.windows import end_of
from workbench.rows import edits, splices
from workbench.rows.row import Row, find, parent_path
from workbench.rows.wires import GRAPH

# One of "before", "after" and "into", with a path.
Place = Mapping[str, str]
# The same, with a pattern or several paths.
Places = Mapping[str, str | Sequence[str]]


def paths_of(place: Places) -> list[str]:
    """The local paths of an edit that puts rows there. By default that is the end of the root."""
    given = {side: [paths] if isinstance(paths, str) else paths for side, paths in place.items()}
    pairs = ((side, path) for side, paths in (given or {"into": [""]}).items() for path in paths)
    return [end_of(path) if side == "into" else path for side, path in pairs]


def places_in(draft: Draft, place: Places) -> list[Place]:
    """One place for each of its paths, and for each that a pattern matches."""
    given = {side: [paths] if isinstance(paths, str) else paths for side, paths in place.items()}
    if len(given) != 1:
        return [{side: paths[0] for side, paths in given.items()}]
    return [{side: path} for side in given for path in draft.expand(given[side])]


def wired_as(rows: Row, path: str, new: Row) -> Row:
    """In a graph, a new row takes the old one's wiring, and an operator its tensors too."""
    if not path or find(rows, parent_path(path)).module != GRAPH:
        return new
    old, kind = find(rows, path), kind_named(new.module)
    if (
        kind
        and issubclass(kind.cls, Operator)
        and isinstance(old.live, Operator)
        and not new.tensors
    ):
        inputs = len(old.tensors) + len(splices.names(old, "inputs"))
        slots = {slot.name for slot in kind.cls.slots_for(inputs)}
        parms, buffers = (
            {name: tensor for name, tensor in (held or {}).items() if name in slots}
            for held in (old.parms, old.buffers)
        )
        new = replace(new, parms=parms, buffers=buffers)
    return splices.in_place_of(old, new)


def spliced(rows: Row, where: edits.Place, place: Place) -> Row:
    """If the row that was just inserted is in a graph, wire it to its neighbour."""
    graph = find(rows, where.parent)
    if graph.module != GRAPH:
        return rows
    is_before = "before" in place
    return edits.put(rows, where.parent, splices.splice(graph, where.position, is_before=is_before))


def bypassed(rows: Row, path: str) -> Row:
    """If the row is in a graph, rewire that so that nothing reads the row any more."""
    row, where = find(rows, path), edits.place(rows, before=path)
    if (graph := find(rows, where.parent)).module != GRAPH:
        return rows
    return edits.put(rows, where.parent, splices.bridge(graph, {row.name})[0])
