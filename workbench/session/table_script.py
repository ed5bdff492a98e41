"""Writes an edited table as pandas calls on `bench.table`, so that rows keep their weights."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

from workbench.files.python.syntax import Expr, call, quote, render, sequence
from workbench.rows.columns import DEFINITION
from workbench.rows.options import is_literal, same
from workbench.rows.row import SHARED, Row, walk

NO_WEIGHTS = "# These rows came with weights of their own, which a script does not hold."

Writer = Callable[[Any], Expr]


def cells_of(row: Row, depth: int) -> tuple[Any, ...]:
    options = {
        name: value for name, value in _options(row).items() if is_literal(value) or row.cls is None
    }
    return depth, row.module, row.name, options


def _options(row: Row) -> dict[str, Any]:
    return ({"@args": list(row.args)} if row.args else {}) | dict(row.options)


def table_statements(current: Row, wanted: Row, write: Writer) -> list[str]:
    old = [(depth, row) for _, depth, row in walk(current)]
    new = [(depth, row) for _, depth, row in walk(wanted)]
    places: dict[tuple[int, bool], list[int]] = defaultdict(list)
    for at, (_, row) in enumerate(old):
        places[id(row.live), row.module == SHARED].append(at)
    sources: list[int | None] = []
    for _, row in new:
        found = places.get((id(row.live), bool(row.origin and row.origin.module == SHARED)))
        sources.append((found.pop(0) if len(found) > 1 else found[0]) if found else None)
    known = {id(tensor) for _, row in old for tensor in row.tensors.values()}
    statements = [NO_WEIGHTS] * any(
        id(t) not in known for _, row in new for t in row.tensors.values()
    )
    is_definition = all(row.parms is None for _, row in new)
    if all(source is None for source in sources):
        cells = [
            cells_of(row, depth) + ({}, {}) * (not is_definition and not row.tensors)
            for depth, row in new
        ]
        return [*statements, render(write(cells), "bench.table = ")]
    statements.append("table = bench.table" + '.drop(columns=["parms", "buffers"])' * is_definition)
    has_same_rows = sources == list(range(len(old)))
    if not has_same_rows:
        pieces = sequence(_pieces(sources, new, write))
        statements.append(render(call("pd.concat", [pieces], {"ignore_index": "True"}), "table = "))
    paths = [path for path, _, _ in walk(current)]
    for at, source in enumerate(sources):
        if source is not None:
            label = quote(paths[at]) if has_same_rows else str(at)
            statements += _cell_edits(label, old[source], new[at], write)
    return [*statements, "bench.table = table"]


def _pieces(sources: list[int | None], new: list[tuple[int, Row]], write: Writer) -> Iterator[Expr]:
    """Runs of old rows as slices, and new rows as small tables."""
    runs = groupby(enumerate(sources), lambda pair: None if pair[1] is None else pair[1] - pair[0])
    for shift, run in runs:
        positions = [at for at, _ in run]
        if shift is None:
            cells = write([cells_of(new[at][1], new[at][0]) for at in positions])
            yield call("pd.DataFrame", [cells], {"columns": write(list(DEFINITION))})
        else:
            yield f"table.iloc[{positions[0] + shift}:{positions[-1] + shift + 1}]"


def _cell_edits(
    label: str, old: tuple[int, Row], new: tuple[int, Row], write: Writer
) -> Iterator[str]:
    (_, was), (_, now) = old, new

    def cell(column: str) -> str:
        return f"table.at[{label}, {quote(column)}]"

    for column, *values in zip(
        DEFINITION[:3], *((d, r.module, r.name) for d, r in (old, new)), strict=True
    ):
        if values[0] != values[1]:
            yield render(write(values[1]), f"{cell(column)} = ")
    options = _options(now)
    for name in (name for name in was.options if name not in options):
        yield f"del {cell('options')}[{quote(name)}]"
    for name, value in options.items():
        # Reading a model makes some reserved options anew each time.
        is_plain = is_literal(value) or not name.startswith("@")
        if is_plain and not same(value, was.options.get(name, ...)):
            yield render(write(value), f"{cell('options')}[{quote(name)}] = ")
    for column in ("parms", "buffers"):
        if getattr(was, column) and getattr(now, column) == {}:
            yield f"{cell(column)} = {{}}"
