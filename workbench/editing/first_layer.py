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
    parts = {
        id(layer_list.live): (layer_list, path) for layer_list, path in _first_layer_parts(current)
    }
    for path, _, layer_list in walk(wanted) if parts else ():
        if layer_list.is_copy or id(layer_list.live) not in parts:
            continue
        old, part_path = parts[id(layer_list.live)]
        if [(c.live, c.is_copy) for c in layer_list.children] != [
            (c.live, False) for c in old.children
        ]:
            wanted = edits.put(
                wanted, path, _with_part_in_first_layer(layer_list, old.children[0], part_path)
            )
    return wanted


def _first_layer_parts(root: Row) -> Iterator[tuple[Row, str]]:
    """Each list whose first layer alone has such a part, with the part's path in that layer."""
    for _, _, layer_list in walk(root):
        if (
            layer_list.children
            and (first := layer_list.children[0]).cls
            and type(layer_list.live) is nn.ModuleList
        ):
            for path, _, part in walk(first):
                flag = FIRST_LAYER_PARTS.get(part.name)
                if flag and flag in inspect.signature(first.cls.__init__).parameters:
                    others = (p for layer in layer_list.children[1:] for p, _, _ in walk(layer))
                    if path not in others:
                        yield layer_list, path


def _with_part_in_first_layer(layer_list: Row, old_first: Row, path: str) -> Row:
    def has_place_for_part(layer: Row) -> bool:
        owners = (p for p, _, _ in walk(layer) if p == parent_path(path))
        return layer.cls is old_first.cls and next(owners, None) is not None

    def with_part(part: Row | None, owner: Row) -> Row:
        name = path.rpartition(".")[2]
        children = [child for child in owner.children if child.name != name]
        flag = FIRST_LAYER_PARTS[name]
        options = {flag: part is not None} if flag in owner.options else {}
        children += [part] if part else []
        return replace(owner, children=tuple(children), options={**owner.options, **options})

    layers = list(filter(has_place_for_part, layer_list.children))
    # The same table may have edited the part, so it is taken from there if its layer remains.
    kept = (r for x in layers for p, _, r in walk(x) if p == path and x.live is old_first.live)
    part = min(kept, key=lambda row: row.is_copy, default=find(old_first, path))
    changes = {
        join(layer.name, parent_path(path)).rstrip("."): partial(with_part, None if at else part)
        for at, layer in enumerate(layers)
    }
    return edits.change(layer_list, changes)
