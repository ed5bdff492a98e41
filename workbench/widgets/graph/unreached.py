"""Lists the rows that no pass has come to, connected as far as the table can tell."""

from collections.abc import Collection, Mapping

from workbench.catalog.graph import Graph, steps_of
from workbench.execution.observers import Site
from workbench.rows.row import join
from workbench.widgets.graph.node_list import NodeList


def add_unreached(
    found: NodeList, path: str, parent: int, previous: list[int], reached: Mapping[str, list[int]]
) -> list[int]:
    """Add a row's children, from the last that was reached on. Returns the nodes that end it.

    A graph's children are connected by their wiring, and all others in the table's order.
    `previous` are the nodes before the first. `reached` has those that end each row which has run.
    """
    row = found.index.rows[found.index.positions[path]]
    if not isinstance(graph := row.live, Graph):
        paths = [join(path, child.name) for child in row.children]
        first = max((at + 1 for at, each in enumerate(paths) if each in reached), default=0)
        for child in paths[first:]:
            previous = _add_row(found, child, parent, previous)
        return previous
    makers: dict[str, list[int]] = {}
    for name, reads, writes, outer, _ in steps_of(graph):
        child = join(path, name)
        given = _sources(makers, (*reads, *outer)) or (previous if reads and not reached else [])
        ends = reached[child] if child in reached else _add_row(found, child, parent, given)
        makers |= dict.fromkeys(filter(None, writes), ends)
    return _sources(makers, graph.outputs)


def _sources(makers: Mapping[str, list[int]], values: Collection[str]) -> list[int]:
    return list(dict.fromkeys(at for value in values for at in makers.get(value, ())))


def _add_row(found: NodeList, path: str, parent: int, previous: list[int]) -> list[int]:
    row = found.index.rows[found.index.positions[path]]
    inputs = [] if row.children else [(at, "") for at in previous]
    found.nodes[at := found.add_row("row", parent, Site(path), inputs)]["unreached"] = True
    return add_unreached(found, path, at, previous, {}) if row.children else [at]
