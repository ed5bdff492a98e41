"""Gives new rows the input size that was left out, from the shape that reaches them."""

from collections.abc import Callable
from dataclasses import replace

from workbench.analysis.trace import Trace
from workbench.catalog.registry import kind_named
from workbench.errors import TableError
from workbench.rows.row import Row
from workbench.rows.wires import SIDES

_PROBE_NUMBER = "_workbench_probe"


def with_input_sizes(root: Row, run: Callable[[Row], Trace]) -> Row:
    """Fill in the sizes by tracing the rows with `run`, each time with probes for those left.

    Rows that the pass does not reach stay as they are.
    """
    while unsized := [(row, reads) for row in root.subtree() if (reads := _missing_size(row))]:
        trace = run(_swapped(root, {row: _probe(row, at) for at, (row, _) in enumerate(unsized)}))
        # In the order of the pass: until a row has its size, what comes after it is not known.
        probed = (span.call for span in trace.spans if _PROBE_NUMBER in vars(span.call.module))
        if (call := next(probed, None)) is None or not call.input:
            break
        row, (option, axis) = unsized[vars(call.module)[_PROBE_NUMBER]]
        shape = call.input[0] if isinstance(call.input[0], tuple) else call.input
        if not -len(shape) <= axis < len(shape):
            break
        root = _swapped(root, {row: replace(row, options={option: shape[axis], **row.options})})
    return root


def _missing_size(row: Row) -> tuple[str, int] | None:
    """The option and the axis of the row's input size, if the row does not give that."""
    kind = kind_named(row.module)
    if not (kind and kind.reads) or kind.reads[0] in row.options or "@args" in row.options:
        return None
    try:
        named = [kind.option_name(key) for key in row.plain_options if key not in SIDES]
    except TableError:
        return None
    return None if kind.reads[0] in (*named, *list(kind.options)[: len(row.args)]) else kind.reads


def _probe(row: Row, number: int) -> Row:
    wires = {side: row.options[side] for side in SIDES if side in row.options}
    options = {"@attributes": {_PROBE_NUMBER: number}, **wires}
    return Row("passthrough", row.name, options, parms={}, buffers={})


def _swapped(row: Row, others: dict[Row, Row]) -> Row:
    if row in others:
        return others[row]
    return replace(row, children=tuple(_swapped(child, others) for child in row.children))
