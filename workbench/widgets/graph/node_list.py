"""The graph's nodes while they are being listed."""

from collections.abc import Mapping
from typing import Any

from workbench.editing.model_index import ModelIndex
from workbench.execution.observers import Site
from workbench.session.labels import short_name
from workbench.widgets.graph.labels import class_name, label, last_name, sizes
from workbench.widgets.protocol.graph import GraphNode

Inputs = list[tuple[int, str]]


class NodeList:
    """Appends nodes, with what the table knows of their rows."""

    def __init__(self, index: ModelIndex, keys: Mapping[str, str]) -> None:
        """`keys` are those of the rows and the operations, by path."""
        self.nodes: list[GraphNode] = []
        self.index, self._keys = index, keys
        self.parameters: dict[str, int] = index.shapes["parameters"].to_dict()  # type: ignore[assignment]

    def add(self, kind: Any, parent: int, site: Site, inputs: Inputs, shape: str = "") -> int:
        """Returns the new node's position."""
        self.nodes.append(
            {
                "type": kind,
                "parent": parent,
                "key": self._keys[site.path],
                "path": site.path,
                "call": site.call,
                "title": kind,
                "name": "",
                "inputs": inputs,
                "shape": shape,
                "signature": "",
            }
        )
        return len(self.nodes) - 1

    def add_row(self, kind: Any, parent: int, site: Site, inputs: Inputs, shape: str = "") -> int:
        node = self.nodes[at := self.add(kind, parent, site, inputs, shape)]
        row = self.index.rows[self.index.positions[site.path]]
        if (module := row.live) is None:
            label(node, short_name(row.module))
        else:
            label(node, class_name(module), "" if row.children else sizes(module))
        node["name"] = last_name(site.path)
        # A list is drawn once for each run of its rows, which its total says nothing about.
        node["signature"] = "" if kind == "list" else str(self.parameters[site.path])
        return at
