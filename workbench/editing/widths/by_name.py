"""Ties and stored sizes that a pass does not show, recognised by the names in `conventions`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from workbench import conventions
from workbench.catalog.registry import kind_of
from workbench.editing.settings import Setting, attribute_stores
from workbench.editing.widths.axes import Axis, Pin, Role, SizeOption, Splits
from workbench.editing.widths.dependencies import DependencyGraph, Sizes, caches_of
from workbench.editing.widths.operators import vocabulary_weights
from workbench.editing.widths.options import rows_with_option, stored_sizes
from workbench.editing.widths.solve import WidthConflict
from workbench.execution.snapshot import stored_tensors
from workbench.model.forward_source import constructor_uses, forward_uses
from workbench.rows.gaps import Gap
from workbench.rows.row import ancestors, is_within

Rows = Sequence[tuple[str, nn.Module]]


def counting_weights(rows: Rows) -> Iterator[list[Tensor]]:
    """Groups of weights that seem to have one row for each token, or for each class."""
    named: dict[str, list[Tensor]] = defaultdict(list)
    for path, module in rows:
        if (name := path.rpartition(".")[2]) in conventions.CLASS_HEADS:
            named[name] += _weights([module])
    if len(named) == len(conventions.CLASS_HEADS):
        yield [weight for weights in named.values() for weight in weights]
    if weights := vocabulary_weights(module for _, module in rows):
        yield weights
    for owner, size in _vocabularies(rows).items():
        parts = [
            module
            for path, module in rows
            if isinstance(module, nn.Embedding | nn.Linear)
            and is_within(path, owner)
            and not conventions.POSITION_EMBEDDING.fullmatch(path)
        ]
        yield [weight for weight in _weights(parts) if len(weight) == size]


def counting_axes(graph: DependencyGraph, weights: Sequence[Tensor]) -> list[Axis]:
    """The roots that count, for one of those groups. An ONNX operator may have its outputs last."""
    found: list[Axis] = []
    for weight in weights:
        axes, holders = graph.axes_of(weight), graph.holders.get(id(weight), ())
        is_either = weight is not weights[0] and any(h.path in graph.held for h in holders)
        found += [a for a in axes if graph.sizes[a] == len(weights[0])] if is_either else axes[:1]
    return list(map(graph.root, found))


def _vocabularies(rows: Rows) -> dict[str, int]:
    """The vocabulary size by path, for rows that store the size of an embedding below them."""
    modules, found = dict(rows), {}
    for path, embedding in rows:
        for owner in ancestors(path) if isinstance(embedding, nn.Embedding) else ():
            for store in attribute_stores(modules[owner]):
                for name in filter(conventions.VOCABULARY.fullmatch, store):
                    if type(store[name]) is int and store[name] == embedding.num_embeddings:
                        found[owner] = store[name]
    return found


def _weights(modules: Sequence[nn.Module]) -> list[Tensor]:
    weights = (module._parameters.get("weight") for module in modules)
    return [weight for weight in weights if weight is not None and not is_lazy(weight)]


def tie_counts(graph: DependencyGraph) -> None:
    """Tie a vocabulary's embedding to its head, and a detector's heads to one another."""
    splits = Splits(graph)
    reads = splits.within(_roots(graph, Role.READS))
    for weights in counting_weights(graph.traces[0].rows):
        # An axis that a later layer reads is a hidden width, which has that size by chance.
        axes = counting_axes(graph, weights)
        axes = [axis for axis in axes if reads.isdisjoint(splits.within([axis]))]
        for axis in axes:
            graph.tie(axes[0], axis)
    for path, module in graph.modules.items():
        if path.rpartition(".")[2] in conventions.NO_OBJECT_HEADS:
            for axis in (a for weight in _weights([module]) for a in graph.axes_of(weight)[:1]):
                classes = graph.new(graph.sizes[axis] - 1)
                graph.sum(axis, (classes, graph.new(1)), (classes,))
                graph.ordered.append(axis)


def add_layer_options(graph: DependencyGraph) -> None:
    """Record which sizes the options of foreign linear layers hold, such as a Conv1D's `nf`."""
    reads, writes = ({a for a, r in graph.roles if r is role} for role in (Role.READS, Role.WRITES))
    sides = reads - writes, writes - reads
    for path, module in graph.modules.items():
        axes = graph.axes_of(weight := module._parameters.get("weight"))
        if len(axes) == 2 and not module._modules and not kind_of(type(module)):
            for names in conventions.LAYER_SIZES:
                for name, side in zip(names, sides, strict=True):
                    if name in vars(module) and len(own := side.intersection(axes)) == 1:
                        graph.size_options.append(SizeOption(name, (*own,), weight, path))


def sizes_by_name(graph: DependencyGraph, sizes: Sizes) -> Iterator[tuple[Setting, bool]]:
    """Settings for attributes that are named like widths, such as `hidden_size`.

    Each comes with whether it is safe to change, because no tensor keeps the old size.
    """
    # An axis that only activations have, such as batch × heads, has its size by chance.
    held = {graph.root(axis) for _, axes in graph.changed_tensors(sizes) for axis in axes}
    held.update(count.axis for count in graph.class_counts)
    widths = {axis: size for axis, size in sizes.items() if axis in held}
    new_sizes = graph.size_changes(widths)
    above = sorted({path for row in graph.changed_rows(sizes) for path in ancestors(row)})
    for setting in stored_sizes(graph, widths, above):
        old = setting.store[setting.name]
        if conventions.is_width(setting.name) and type(old) is int and len(new_sizes[old]) == 1:
            # A config may be shared with any row.
            is_own = setting.store is vars(graph.modules[setting.path])
            yield setting, old not in _sizes_within(graph, sizes, setting.path if is_own else "")


def _sizes_within(graph: DependencyGraph, sizes: Sizes, scope: str) -> Iterator[int]:
    """The sizes that the edit leaves unchanged, among the tensors at `scope` and below it."""
    for key, holders in graph.holders.items():
        if any(is_within(holder.path, scope) for holder in holders):
            if key in graph.tensors:
                axes = graph.tensors[key][1]
                yield from (graph.sizes[axis] for axis in axes if graph.root(axis) not in sizes)
            elif not is_lazy(tensor := holders[0].store[holders[0].name]):
                yield from tensor.shape
    for path, gap in graph.modules.items():
        if isinstance(gap, Gap) and is_within(path, scope):
            hidden = (m for top in gap.hidden.modules if top is not None for m in top.modules())
            yield from (n for t in stored_tensors(hidden) if not is_lazy(t) for n in t.shape)


def recorded_sizes(graph: DependencyGraph, sizes: Sizes) -> Iterator[Setting]:
    """Settings for attributes of foreign layers that only record a size of their parameters."""
    for path in graph.changed_rows(sizes):
        module = graph.modules[path]
        if kind_of(type(module)) or module._modules:
            continue
        for name, value in vars(module).items():
            if type(value) is int and not forward_uses(type(module), name):
                roots = _candidate_axes(graph, path, name, value)
                news = {sizes.get(root, value) for root in roots}
                if len(news) == 1 and value not in news:
                    yield Setting(path, vars(module), name, news.pop())


def empty_caches(graph: DependencyGraph, sizes: Sizes) -> Iterator[Setting]:
    """New caches for the resized rows. Undo brings back those that suit the old sizes."""
    for path in graph.changed_rows(sizes):
        module = graph.modules[path]
        yield from (Setting(path, vars(module), name, {}) for name in caches_of(module))


def class_settings(graph: DependencyGraph, sizes: Sizes) -> Iterator[Setting]:
    """The new class counts of heads that have more outputs than classes, as YOLO's have."""
    for path, name, axis, extra in graph.class_counts:
        if name and extra and sizes.get(axis, extra) > extra:
            yield Setting(path, vars(graph.modules[path]), name, sizes[axis] - extra)


def recorded_width(graph: DependencyGraph, setting: Setting) -> dict[Axis, int]:
    """The axis sizes that the user means by setting an attribute that only records a width.

    An MLP's `hidden` is such an attribute. If it could mean several widths, this raises a
    WidthConflict that lists an edit for each.
    """
    path, store, name, new = setting
    module, old = graph.modules[path], store.get(name)
    is_width = conventions.is_width(name) or (
        conventions.may_be_width(name)
        and constructor_uses(type(module), name)
        and not forward_uses(type(module), name)
    )
    if not (is_width and type(old) is int and type(new) is int):
        return {}
    outputs = {graph.root(a) for weight in module.parameters() for a in graph.axes_of(weight)[:1]}
    heads = outputs - _roots(graph, Role.READS)
    if conventions.COUNT.fullmatch(name) and any(graph.sizes[axis] == new for axis in heads):
        return {}  # The head was resized earlier, and the count now follows.
    # A detector's head has one output for each class and each anchor.
    products = (r for r in graph.relations if r.is_product and is_within(r.path, path))
    multiples = {graph.root(r.whole) for r in products if old in graph.shape(r.parts, {})}
    multiples &= set(map(graph.root, _axes(graph, path)))
    roots = _candidate_axes(graph, path, name, old) or multiples
    if len(roots) > 1:
        cause = f"several widths in it are {old}, so set the one you mean on a row below"
        raise WidthConflict(Pin(path, cause + _examples(graph, path, roots, new)))
    return {root: graph.sizes[root] // old * new for root in roots}


def _axes(graph: DependencyGraph, path: str) -> list[Axis]:
    """The first two axes of each parameter at `path` and below. Later axes are a kernel's."""
    return [a for weight in graph.modules[path].parameters() for a in graph.axes_of(weight)[:2]]


def _roots(graph: DependencyGraph, role: Role, among: set[Axis] | None = None) -> set[Axis]:
    """The roots of the axes that have this role."""
    return {graph.root(a) for a, r in graph.roles if r is role and (among is None or a in among)}


def _candidate_axes(graph: DependencyGraph, path: str, name: str, size: int) -> set[Axis]:
    """The widths of this size in a row, narrowed down by the attribute's name if there are more."""
    axes = {axis for axis in _axes(graph, path) if graph.sizes[axis] == size}
    if len(roots := set(map(graph.root, axes))) < 2:
        return roots
    reads, writes = _roots(graph, Role.READS, axes), _roots(graph, Role.WRITES, axes)
    if conventions.INPUT_WIDTH.fullmatch(name):
        return reads - writes or roots
    if conventions.OUTPUT_WIDTH.fullmatch(name) or conventions.CLASS_COUNT.fullmatch(name):
        return writes - reads or roots
    store = vars(graph.modules[path])
    others = (k for k, v in store.items() if k != name and type(v) is int and v == size)
    is_inner = conventions.INNER_WIDTH.fullmatch
    return (reads & writes if is_inner(name) and not any(map(is_inner, others)) else set()) or roots


def _examples(graph: DependencyGraph, path: str, roots: set[Axis], new: int) -> str:
    """The end of a message, with a `bench.set` call for each of the widths."""
    calls: dict[Axis, str] = {}
    for name in graph.size_options:
        if len(name.axes) == 1 and (root := graph.root(name.axes[0])) in roots:
            for row in (row for row in rows_with_option(graph, name) if is_within(row, path)):
                calls.setdefault(root, f"bench.set({row!r}, {name.option}={new})")
    for row, module in graph.modules.items():  # Foreign layers have their own names for sizes.
        for option, value in vars(module).items() if is_within(row, path) and row != path else ():
            is_width = type(value) is int and conventions.OUTPUT_WIDTH.fullmatch(option)
            candidates = _candidate_axes(graph, row, option, value) if is_width else set()
            if len(candidates) == 1 and candidates <= roots:
                calls.setdefault(candidates.pop(), f"bench.set({row!r}, {option}={new})")
    return f": {' or '.join(list(calls.values())[:4])}" if calls else ""
