"""Edits that keep a graph connected: splicing a new row in, and bridging a removed one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from workbench.rows.edits import unused
from workbench.rows.row import Row
from workbench.rows.wires import GRAPH, SIDES, Wires, value_names


def names(row: Row, side: str) -> tuple[str, ...]:
    """The names of the values that a row reads or writes. `side` is "inputs" or "outputs"."""
    default = ("x",) if (row.module, side) == (GRAPH, "inputs") else ()
    return value_names(row.options.get(side, default))


def wired(row: Row, **sides: Sequence[str]) -> Row:
    """The row with these inputs or outputs. A graph keeps them as ordinary options."""
    kind = tuple if row.module == GRAPH else Wires
    return row.changed(options={**row.options, **{side: kind(v) for side, v in sides.items()}})


def in_place_of(old: Row, new: Row) -> Row:
    """The new row, with as much of the old one's wiring as it does not give itself."""
    return wired(new, **{side: names(old, side) for side in SIDES if side not in new.options})


def splice(graph: Row, at: int, *, is_before: bool) -> Row:
    """Connect the graph's new row at position `at` to the value that passes there.

    A row that names its inputs, and writes nothing that another row writes, is left as it is.
    """
    rows = list(graph.children)
    row = rows.pop(at)
    if not rows:  # It has been handing its input on.
        return wired(graph, outputs=())
    taken = {name for each in (graph, *rows) for side in SIDES for name in names(each, side)}
    written = {name for each in rows for name in names(each, "outputs")}
    anchor = at if is_before else at - 1
    is_wired = "inputs" in row.options and not written & {*names(row, "outputs")}
    side = "inputs" if is_before else "outputs"
    if is_wired or not 0 <= anchor < len(rows) or not any(names(rows[anchor], side)[:1]):
        return graph
    value = _main_input(rows[anchor], rows) if is_before else names(rows[anchor], side)[0]
    new = unused(value, taken)
    if is_before:
        rows[anchor], reads, writes = _reading(rows[anchor], {value: new}), value, new
    elif value in names(graph, "outputs"):  # What leaves the graph keeps its name.
        rows[anchor], reads, writes = _writing(rows[anchor], {value: new}), new, value
    else:
        rows, reads, writes = [_reading(each, {value: new}) for each in rows], value, new
    if row.module == GRAPH and names(row, "inputs") and names(row, "outputs"):
        first_input, first_output = (names(row, side)[0] for side in SIDES)
        row = _writing(_reading(row, {first_input: reads}), {first_output: writes})
    else:
        spare = [""] * len(names(row, "outputs")[1:])
        row = wired(row, inputs=(reads, *names(row, "inputs")[1:]), outputs=(writes, *spare))
    return replace(graph, children=(*rows[:at], row, *rows[at:]))


def bridge(graph: Row, leaving: set[str]) -> tuple[Row, dict[str, str]]:
    """The graph with nothing reading those children, and what is read in place of their values."""
    rows = [row for row in graph.children if row.name not in leaving]
    sources = {
        names(row, "outputs")[0]: source
        for row in graph.children
        if row.name in leaving and names(row, "outputs")
        if (source := _main_input(row, graph.children))
    }
    bridges = {}
    for value in sources.keys() & {*names(graph, "outputs"), *(n for r in rows for n in _reads(r))}:
        bridges[value] = value
        while bridges[value] in sources:
            bridges[value] = sources[bridges[value]]
    rows, outputs = [_reading(row, bridges) for row in rows], names(graph, "outputs")
    # What leaves the graph keeps its name, if a row can write it under that.
    written = {name for row in rows for name in names(row, "outputs")}.difference(outputs)
    back = {bridges[value]: value for value in outputs if bridges.get(value) in written}
    rows = [_writing(_reading(row, back), back) for row in rows]
    outputs = tuple(back.get(source := bridges.get(value, value), source) for value in outputs)
    rewired = iter(rows)
    children = tuple(row if row.name in leaving else next(rewired) for row in graph.children)
    return replace(wired(graph, outputs=outputs), children=children), bridges


def follow_names(graph: Row, before: Sequence[str], after: Sequence[str]) -> Row:
    """Update the readers of values that were renamed from `before` to `after`."""
    pairs = zip(before, after, strict=False)
    renamed = {was: now for was, now in pairs if was and now and was not in after}
    outputs = [renamed.get(name, name) for name in names(graph, "outputs")]
    rows = tuple(_reading(row, renamed) for row in graph.children)
    return replace(wired(graph, outputs=outputs), children=rows)


def _main_input(row: Row, siblings: Sequence[Row]) -> str:
    """The row's first input that is not a constant."""
    inputs = list(filter(None, names(row, "inputs")))
    if len(inputs) > 1:
        without_inputs = (each for each in siblings if not each.options.get("inputs", True))
        constants = {name for each in without_inputs for name in names(each, "outputs")}
        inputs.sort(key=constants.__contains__)
    return inputs[0] if inputs else ""


def _has_wiring(row: Row) -> bool:
    return row.module == GRAPH or isinstance(row.options.get("inputs"), Wires)


def _reads(row: Row) -> set[str]:
    """The names of all values that a row, or any row below it, reads."""
    own = names(row, "inputs") if _has_wiring(row) else ()
    passed_on = names(row, "outputs") if row.module == GRAPH else ()
    return {*own, *passed_on}.union(*map(_reads, row.children))


def _reading(row: Row, renamed: Mapping[str, str], *, is_called: bool = False) -> Row:
    """The row with its inputs renamed, also in subgraphs that do not shadow those names."""
    if row.module == GRAPH:
        own = {name for child in row.children for name in names(child, "outputs")}
        own.update(names(row, "inputs") if is_called else ())
        renamed = {old: new for old, new in renamed.items() if old not in own}
    if not renamed.keys() & _reads(row):
        return row
    children = (_reading(child, renamed, is_called=row.module != GRAPH) for child in row.children)
    sides = (SIDES if row.module == GRAPH else SIDES[:1]) if _has_wiring(row) else ()
    new = {side: [renamed.get(name, name) for name in names(row, side)] for side in sides}
    return replace(wired(row, **new), children=tuple(children))


def _writing(row: Row, renamed: Mapping[str, str]) -> Row:
    """The row with its outputs renamed."""
    outputs = names(row, "outputs")
    if not (renamed := {old: new for old, new in renamed.items() if old in outputs}):
        return row
    if row.module == GRAPH:
        children = (_writing(_reading(child, renamed), renamed) for child in row.children)
        row = replace(row, children=tuple(children))
    return wired(row, outputs=[renamed.get(name, name) for name in outputs])
