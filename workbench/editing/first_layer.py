"""Keeps a part that all layers use, such as T5's position bias, in the first layer of a list.

When layers are added, removed or moved, the part goes to whichever layer is first afterwards.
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
    """The `wanted` rows, with each such part of the `current` model in its list's first layer."""
    parts = {id(layers.live): (layers, path) for layers, path in _first_layer_parts(current)}
    for path, _, layers in walk(wanted) if parts else ():
        if not layers.is_copy and id(layers.live) in parts:
            old, part_path = parts[id(layers.live)]
            modules = [None if layer.is_copy else layer.live for layer in layers.children]
            if modules != [layer.live for layer in old.children]:
                moved = _with_part_in_first_layer(layers, old.children[0], part_path)
                wanted = edits.put(wanted, path, moved)
    return wanted


def _first_layer_parts(root: Row) -> Iterator[tuple[Row, str]]:
    """Each list whose first layer alone has such a part, with the part's path in that layer."""
    for layers in (row for row in root.subtree() if row.children and row.cls is nn.ModuleList):
        first, *others = layers.children
        for path, _, part in walk(first):
            flag = FIRST_LAYER_PARTS.get(part.name)
            is_optional = flag and flag in inspect.signature(first.cls or nn.Module).parameters
            if is_optional and not any(_has_row(layer, path) for layer in others):
                yield layers, path


def _has_row(layer: Row, path: str) -> bool:
    return any(below == path for below, _, _ in walk(layer))


def _with_part_in_first_layer(layer_list: Row, old_first: Row, path: str) -> Row:
    def with_part(part: Row | None, owner: Row) -> Row:
        name = path.rpartition(".")[2]
        children = [child for child in owner.children if child.name != name]
        flag = FIRST_LAYER_PARTS[name]
        options = {flag: part is not None} if flag in owner.options else {}
        children += [part] if part else []
        return replace(owner, children=tuple(children), options={**owner.options, **options})

    alike = (layer for layer in layer_list.children if layer.cls is old_first.cls)
    layers = [layer for layer in alike if _has_row(layer, parent_path(path))]
    # The same table may have edited the part, so it is taken from there if its layer remains.
    kept = (r for x in layers for p, _, r in walk(x) if p == path and x.live is old_first.live)
    part = min(kept, key=lambda row: row.is_copy, default=find(old_first, path))
    changes = {
        join(layer.name, parent_path(path)).rstrip("."): partial(with_part, None if at else part)
        for at, layer in enumerate(layers)
    }
    return edits.change(layer_list, changes)
