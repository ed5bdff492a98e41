"""Finds added rows that a foreign `forward` never calls.

Most such edits are refused after a look at the class's source. This finds the rest, which only a
pass can show, such as a layer added to a list that `forward` slices to a fixed length.
"""

from collections.abc import Container, Iterator

import pandas as pd
from torch import nn

from workbench.catalog.registry import kind_of
from workbench.execution.calls import module_paths
from workbench.model.forward_source import wrap_advice
from workbench.model.read import unwrap
from workbench.rows.row import Row, ancestors, parent_path


def added_modules(before: Row, after: Row) -> Iterator[nn.Module]:
    """The modules that an edit has put into an existing parent under a new name."""
    parents = (row for row in before.subtree() if row.children)
    names = {id(row.live): {child.name for child in row.children} for row in parents}
    for row in after.subtree():
        for child in row.children if id(row.live) in names else ():
            if child.name not in names[id(row.live)] and child.live is not None:
                yield child.live


def mark_uncalled(shapes: pd.DataFrame, model: nn.Module, added: Container[nn.Module]) -> None:
    """Give a problem in `shapes` to each of the `added` modules that the pass did not reach."""
    modules = dict(module_paths(unwrap(model))) if added else {}
    if not any(map(added.__contains__, modules.values())) or shapes.at["", "output"] is None:
        return
    called = set(shapes.index[shapes["input"].notna() | shapes["output"].notna()])
    reached = called | {above for path in called for above in ancestors(path)}
    for path, module in modules.items():
        if module in added and path not in reached and (parent := parent_path(path)) in reached:
            caller = type(modules[next(above for above in ancestors(path) if above in called)])
            if kind_of(caller) is None:
                siblings = [p for p in modules if p in called and p and parent_path(p) == parent]
                cause = f"{caller.__name__}.forward never calls this row on the example."
                shapes.at[path, "problem"] = f"{cause} {wrap_advice([parent, *siblings][-1])}"
