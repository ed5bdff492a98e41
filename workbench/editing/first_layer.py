"""Some stacks keep a part that all layers use in their first layer, as T5 does its position bias.

When layers are added, removed or moved, that part goes to whichever layer is first then.
"""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from torch import nn

from workbench.conventions import FIRST_LAYER_PARTS
from workbench.rows import edits
from workbench.rows.row import Row, find, join, parent_path, walk


def move_parts_to_first_layers(current: Row, wanted: Row) -> Row:
    parts = {id(stack.live): (stack, path) for stack, path in _first_layer_parts(current)}
    for path, _, stack in walk(wanted) if parts else ():
        if stack.is_copy or id(stack.live) not in parts:
            continue
        old, part_path = parts[id(stack.live)]
        if [(c.live, c.is_copy) for c in stack.children] != [(c.live, False) for c in old.children]:
            wanted = edits.put(wanted, path, _handed_over(stack, old.children[0], part_path))
    return wanted


def _first_layer_parts(root: Row) -> Iterator[tuple[Row, str]]:
    """Each such stack, with the part's path within a layer."""
    for _, _, stack in walk(root):
        if (
            stack.children
            and (first := stack.children[0]).cls
            and type(stack.live) is nn.ModuleList
        ):
            for path, _, part in walk(first):
                flag = FIRST_LAYER_PARTS.get(part.name)
                if flag and flag in inspect.signature(first.cls.__init__).parameters:
                    others = (p for layer in stack.children[1:] for p, _, _ in walk(layer))
                    if path not in others:
                        yield stack, path


def _handed_over(stack: Row, old_first: Row, path: str) -> Row:
    def is_like(layer: Row) -> bool:
        owners = (p for p, _, _ in walk(layer) if p == parent_path(path))
        return layer.cls is old_first.cls and next(owners, None) is not None

    def with_part(part: Row | None, owner: Row) -> Row:
        name = path.rpartition(".")[2]
        children = [child for child in owner.children if child.name != name]
        flag = FIRST_LAYER_PARTS[name]
        options = {flag: part is not None} if flag in owner.options else {}
        children += [part] if part else []
        return replace(owner, children=tuple(children), options={**owner.options, **options})

    layers = list(filter(is_like, stack.children))
    # A table may have edited the part too. It is taken from there unless its layer has gone.
    kept = (r for x in layers for p, _, r in walk(x) if p == path and x.live is old_first.live)
    part = min(kept, key=lambda row: row.is_copy, default=find(old_first, path))
    changes = {
        join(layer.name, parent_path(path)).rstrip("."): partial(with_part, None if at else part)
        for at, layer in enumerate(layers)
    }
    return edits.change(stack, changes)
