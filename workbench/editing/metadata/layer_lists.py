"""Updates layer numbers and layer counts after layers are added, removed or moved.

A transformer's layers find their keys and values in the cache by `layer_idx`, and its config counts
them. A plain forward pass reads neither, so they are recognised by name.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from workbench import conventions
from workbench.catalog.registry import kind_of
from workbench.editing.settings import Setting, attribute_stores
from workbench.rows.row import Row, ancestors, is_position, join, walk

# The layers of a list, in order. None stands for a layer that no longer exists.
Layers = Sequence[nn.Module | None]


def layer_list_updates(before: Row, after: Row) -> Iterator[Setting]:
    """The layer numbers and counts that an edit in place has made stale, with their new values."""
    earlier = {id(row.live): _layers(row) for row in before.subtree() if _is_layer_list(row)}
    return _updates(earlier, after)


def built_list_updates(table: Row, built: Row) -> Iterator[Setting]:
    """The same for a new model, which was `built` from an edited `table`."""
    return _updates(dict(_lists_before_edit(table, built)), built)


def _lists_before_edit(table: Row, built: Row) -> Iterator[tuple[int, Layers]]:
    """Each list of the new model by id, with its layers in the order that the table first had."""
    if len(table.children) == len(built.children):
        pairs = list(zip(table.children, built.children, strict=True))
    else:  # A kind has added children of its own.
        pairs = [(row, built.named[row.name]) for row in table.children if row.name in built.named]
    if table.origin and _is_layer_list(built):
        # If the original model is gone, the name in each row still tells its old position.
        originals = {} if table.live is None else table.live._modules
        names = {id(layer): name for name, layer in originals.items()}
        layers = {names.get(id(a.live), a.name): b.live for a, b in reversed(pairs) if a.origin}
        yield id(built.live), [layers.get(name) for name in table.origin.children]
    for pair in pairs:
        yield from _lists_before_edit(*pair)


def _updates(earlier: dict[int, Layers], after: Row) -> Iterator[Setting]:
    """`earlier` has the layers that each list had before the edit, by the list's id."""
    rows = {path: row for path, _, row in walk(after) if row.children}
    for path, row in rows.items():
        old, new = earlier.get(id(row.live)), _layers(row)
        if not old or old == new or not _is_layer_list(row) or len(set(new)) < len(new):
            continue
        numbers = ((at, s.value) for at, layer in enumerate(old) for s in _layer_numbers(layer))
        is_numbered = all(at == number for at, number in numbers)
        sources = _old_positions(old, new, is_numbered)
        for at, layer in enumerate(new if is_numbered else ()):
            stale = (s for s in _layer_numbers(layer, join(path, str(at))) if s.value != at)
            yield from (number._replace(value=at) for number in stale)
        for owner, store in _stores_above(rows, path):
            counts = list(_count_updates(owner, store, path, len(old), sources))
            if counts and not _may_count_another_list(rows[owner], owner, path, earlier):
                yield from counts


def _is_layer_list(row: Row) -> bool:
    is_list = isinstance(row.live, nn.ModuleList | nn.Sequential)
    return is_list and all(child.name == str(at) for at, child in enumerate(row.children))


def _layers(row: Row) -> Layers:
    return [child.live for child in row.children]


def _layer_numbers(layer: nn.Module | None, path: str = "") -> Iterator[Setting]:
    """The attributes such as `layer_idx` in a layer, with their present values."""
    for below, module in layer.named_modules(prefix=path) if layer is not None else ():
        for name in conventions.LAYER_NUMBERS:
            if type(value := vars(module).get(name)) is int:
                yield Setting(below, vars(module), name, value)


def _old_positions(old: Layers, new: Layers, is_numbered: bool) -> list[int]:
    """For each layer, its old position, that of its original, or that of the layer before it."""
    places, found = {layer: at for at, layer in enumerate(old)}, [0]
    for layer in new:
        own = (s.value for s in _layer_numbers(layer) if is_numbered and 0 <= s.value < len(old))
        found.append(places[layer] if layer in places else next(own, found[-1]))
    return found[1:]


def _stores_above(rows: dict[str, Row], path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The attribute stores of the rows above `path`, each with the outermost row that has it."""
    seen = set()
    for owner in sorted(ancestors(path), key=len):
        module = rows[owner].live
        if module is None or ((kind := kind_of(type(module))) and kind.family != "transformer"):
            continue
        for store in attribute_stores(module):
            if id(store) not in seen:
                seen.add(id(store))
                yield owner, store


def _may_count_another_list(holder: Row, owner: str, path: str, earlier: dict[int, Layers]) -> bool:
    """Whether the owner has another list of the old length, which has not changed alike."""
    lists = dict(_outside_lists(holder, owner))
    if (edited := lists.pop(path, None)) is None:
        return True
    old, new = len(earlier[id(edited.live)]), len(edited.children)
    return any(
        isinstance(row.live, nn.ModuleList)
        and _side(other) == _side(path)
        and len(earlier.get(id(row.live), ())) == old
        and (len(row.children) != new or old == new)
        for other, row in lists.items()
    )


def _outside_lists(row: Row, path: str) -> Iterator[tuple[str, Row]]:
    """The row and those below it that have children, without going into a list's layers."""
    yield path, row
    for child in row.children:
        if child.children and not is_position(child.name):
            yield from _outside_lists(child, join(path, child.name))


def _side(text: str) -> str:
    """Which of "encoder" and "decoder" a name or a path speaks of, or else ""."""
    return match[0] if (match := conventions.STACK_SIDE.search(text)) else ""


def _count_updates(
    owner: str, store: dict[str, Any], path: str, length: int, sources: list[int]
) -> Iterator[Setting]:
    """The new counts in one store, and the lists that have an entry for each layer."""
    names = [n for n in store if type(store[n]) is int and conventions.LAYER_COUNT.fullmatch(n)]
    plain = [name for name in names if not _side(name)]
    # Beside `num_decoder_layers`, a plain `num_layers` is the encoder's.
    own = [name for name in names if _side(name) == _side(path)] or plain
    if _side(owner):  # T5's decoder has a config of its own, where both are its count.
        own = list(dict.fromkeys(own + plain))
    if not (counts := [name for name in own if store[name] == length]):
        return
    if len(sources) != length:
        yield from (Setting(owner, store, name, len(sources)) for name in counts)
    for name, value in store.items():  # Such as `layer_types`, with an entry for each.
        is_per_layer = type(value) in (list, tuple) and len(value) == length
        if is_per_layer and conventions.PER_LAYER_LIST.fullmatch(name):
            entries = type(value)(value[at] for at in sources)
            if all(isinstance(entry, str | int | float) for entry in value) and entries != value:
                yield Setting(owner, store, name, entries)
