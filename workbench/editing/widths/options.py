"""The options and attributes that state a width, and what they become."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, combinations
from typing import Any

from torch import Tensor, nn

from workbench.catalog.custom import ARGUMENTS
from workbench.catalog.kind import Kind, Unreadable
from workbench.catalog.registry import kind_of
from workbench.editing.settings import Setting, attribute_stores
from workbench.editing.widths.axes import Axis, Name, Pin
from workbench.editing.widths.dependencies import DependencyGraph, Sizes
from workbench.editing.widths.solve import WidthConflict
from workbench.errors import TableError
from workbench.model.read import BASE_ATTRIBUTES
from workbench.model.weights import own_tensors
from workbench.rows.options import is_literal, same
from workbench.rows.row import ancestors

# At most this many of a kind's options are tried in all their combinations.
_MAX_OPTIONS = 6


def stated_axes(graph: DependencyGraph, module: nn.Module) -> dict[str, tuple[Axis, ...]]:
    """The options of a module that the operations showed to be sizes of axes."""
    own = set(map(id, own_tensors(module).values()))
    names = (n for n in graph.names if id(n.weight) in own or graph.modules[n.path] is module)
    return {
        name.option: name.axes
        for name in names
        if any(graph.modules[path] is module for path in stating(graph, name))
    }


def stating(graph: DependencyGraph, name: Name) -> Iterator[str]:
    """The rows that have an attribute of this name, with the size of these axes."""
    paths = [holder.path for holder in graph.holders.get(id(name.weight), ())] or [name.path]
    sizes = tuple(graph.sizes[axis] for axis in name.axes)
    return (p for p in paths if as_sizes(vars(graph.modules[p]).get(name.option)) == sizes)


def as_sizes(value: Any) -> tuple[int, ...]:
    """An option's value as sizes, or nothing if it is none."""
    sizes = tuple(value) if isinstance(value, list | tuple) else (value,)
    return sizes if all(type(size) is int for size in sizes) else ()


def _like(value: Any, sizes: tuple[int, ...]) -> Any:
    return type(value)(sizes) if isinstance(value, list | tuple) else sizes[0]


def named_settings(graph: DependencyGraph, sizes: Sizes) -> Iterator[Setting]:
    for name in graph.names:
        if not sizes.keys().isdisjoint(map(graph.root, name.axes)):
            for path in stating(graph, name):
                store = vars(graph.modules[path])
                value = _like(store[name.option], graph.shape(name.axes, sizes))
                yield Setting(path, store, name.option, value)


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return dict(chain(module.named_parameters(remove_duplicate=False), module.named_buffers()))


class Kinds:
    """Finds the options of the other kinds by making blank modules until the shapes agree."""

    def __init__(self, graph: DependencyGraph, given: Mapping[str, Mapping[str, Any]]) -> None:
        """`given` has the options that the user chose, by path."""
        self._graph, self._given = graph, given
        self._blanks: dict[tuple[str, str], nn.Module | TableError] = {}

    def refit(self, sizes: Sizes, named: list[Setting]) -> tuple[list[Setting], dict[Axis, int]]:
        """The attributes to set, and further sizes that the kinds' own tensors must then have."""
        graph, settings = self._graph, []
        demands: dict[Axis, int] = {}
        owners = set(graph.owners(sizes))
        above = {path for owner in owners for path in ancestors(owner)}
        for path in sorted((owners | above) - {setting.path for setting in named}):
            module = graph.modules[path]
            kind = kind_of(type(module))
            if kind is None or not (kind.implied or (path in owners and kind.options)):
                continue
            try:
                options = kind.read_options(module, defaults=True)
            except Unreadable:
                continue
            blank = self._best_blank(path, kind, options, sizes)
            before = vars(self._blank(kind, options))
            settings += [
                Setting(path, vars(module), name, value)
                for name, value in vars(blank).items()
                if name not in BASE_ATTRIBUTES
                and (is_literal(value) or name == ARGUMENTS)
                and not same(value, before.get(name))
            ]
            for name, tensor in tensors_of(module).items():
                if "." not in name and id(tensor) in graph.tensors:
                    axes, shape = graph.axes_of(tensor), tensors_of(blank).get(name, tensor).shape
                    pairs = zip(axes, shape, graph.shape(axes, sizes), strict=False)
                    demands |= {graph.root(axis): size for axis, size, now in pairs if size != now}
        return settings, demands

    def _best_blank(
        self, path: str, kind: Kind, options: dict[str, Any], sizes: Sizes
    ) -> nn.Module:
        """With the fewest changed options that explain its own tensors, and most of the others."""
        graph, module, moves = self._graph, self._graph.modules[path], self._graph.moves(sizes)
        tensors, given = tensors_of(module), self._given.get(path, {})
        shapes = {
            name: graph.shape(graph.axes_of(tensor), sizes)
            for name, tensor in tensors.items()
            if id(tensor) in graph.tensors
        }
        # An option that the kind reads from its children follows them by itself.
        stored = vars(module).keys() | vars(module).get(ARGUMENTS, {}).keys()
        changes = [
            (name, new)
            for name, value in options.items()
            if name in stored and name not in given and type(value) is int
            for new in moves.get(value, ())
        ][:_MAX_OPTIONS]
        best, least, cause = None, len(shapes) + 1, f"no options of {kind.name} give it that size"
        for count in range(len(changes) + 1):
            for chosen in combinations(changes, count):
                try:
                    blank = self._blank(kind, options | dict(chosen) | dict(given))
                except TableError as error:
                    cause = error.cause.rstrip(".")
                    continue
                made = {name: tuple(t.shape) for name, t in tensors_of(blank).items()}
                if all(
                    _explains(made.get(n), tensors[n], shapes[n]) for n in shapes if "." not in n
                ):
                    misfits = sum(made.get(name) != shape for name, shape in shapes.items())
                    if not misfits:
                        return blank
                    if misfits < least:
                        best, least = blank, misfits
        if best is None:
            raise WidthConflict(Pin(path, cause))
        return best

    def _blank(self, kind: Kind, options: Mapping[str, Any]) -> nn.Module:
        key = kind.name, repr(options)
        if key not in self._blanks:
            try:
                self._blanks[key] = kind.blank(options)
            except TableError as error:
                self._blanks[key] = error
        if isinstance(found := self._blanks[key], TableError):
            raise found
        return found


def _explains(made: tuple[int, ...] | None, tensor: Tensor, shape: tuple[int, ...]) -> bool:
    """Whether a blank's tensor has the new size on each axis that changes."""
    if made is None:
        return tuple(tensor.shape) == shape
    return all(
        m == new for m, old, new in zip(made, tensor.shape, shape, strict=False) if old != new
    )


def stored_sizes(graph: DependencyGraph, sizes: Sizes, paths: Sequence[str]) -> Iterator[Setting]:
    """Attributes that hold a size which changes, and that these rows' forwards might go by."""
    moves, seen = graph.moves(sizes), set()
    for row in dict.fromkeys(row for path in paths for row in (path, *ancestors(path))):
        module = graph.modules[row]
        kind = kind_of(type(module))
        if kind and not kind.unchecked and module._parameters:
            continue  # Its options and its tensors go together.
        for store in attribute_stores(module):
            if id(store) not in seen:
                seen.add(id(store))
                for name, value in list(store.items()):
                    yield from (Setting(row, store, name, new) for new in _restated(value, moves))


def _restated(value: Any, moves: Mapping[int, list[int]]) -> Iterator[Any]:
    """The value with one of its sizes changed, or with all that are equal changed alike."""
    sizes = as_sizes(value)
    places: dict[int, list[int]] = defaultdict(list)
    for at, size in enumerate(sizes):
        places[size].append(at)
    for old, ats in places.items():
        for new in moves.get(old, ()):
            for chosen in dict.fromkeys([tuple(ats), *((at,) for at in ats)]):
                yield _like(value, tuple(new if at in chosen else s for at, s in enumerate(sizes)))
