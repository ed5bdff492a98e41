"""Marks added rows that a foreign `forward` turns out never to call.

Most such edits are refused from the class's code. These are the rest, which only a pass can show,
such as a layer added to a list that `forward` cuts to a fixed length.
"""

from weakref import WeakSet

import pandas as pd
from torch import nn

from workbench.catalog.registry import kind_of
from workbench.execution.calls import module_paths
from workbench.model.forward_source import wrap_advice
from workbench.model.read import unwrap
from workbench.rows.row import Row, ancestors, parent_path, walk


class Additions:
    def __init__(self) -> None:
        self._suspects: WeakSet[nn.Module] = WeakSet()

    def note(self, before: Row, after: Row) -> None:
        names = {
            id(row.live): {child.name for child in row.children}
            for _, _, row in walk(before)
            if row.children
        }
        for _, _, row in walk(after):
            if id(row.live) in names:
                added = (child for child in row.children if child.name not in names[id(row.live)])
                self._suspects.update(child.live for child in added if child.live is not None)

    def mark(self, shapes: pd.DataFrame, model: nn.Module) -> pd.DataFrame:
        if not self._suspects or shapes.at["", "output"] is None:
            return shapes
        modules = dict(module_paths(unwrap(model)))
        called = set(shapes.index[shapes["input"].notna() | shapes["output"].notna()])
        reached = called | {above for path in called for above in ancestors(path)}
        for path, module in modules.items():
            if module in self._suspects and path not in reached and parent_path(path) in reached:
                caller = type(modules[next(above for above in ancestors(path) if above in called)])
                if kind_of(caller) is None:
                    parent = parent_path(path)
                    siblings = [
                        p for p in modules if p in called and p and parent_path(p) == parent
                    ]
                    cause = f"{caller.__name__}.forward never calls this row on the example."
                    shapes.at[path, "problem"] = f"{cause} {wrap_advice([parent, *siblings][-1])}"
        return shapes
