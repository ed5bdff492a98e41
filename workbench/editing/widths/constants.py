"""Proposes new values for the sizes that a forward writes out, such as the 400 in a `view`."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice, product

from workbench.editing.operations.sizes import WrittenSize, written_sizes
from workbench.editing.widths.cuts import cut_of
from workbench.editing.widths.dependencies import DependencyGraph, Sizes
from workbench.editing.widths.verify import Divergence
from workbench.execution.ops import Op
from workbench.rows.row import is_within

# Each try takes a pass. There are several only if one number stands for different axes.
_MAX_TRIES = 16


def constant_changes(
    graph: DependencyGraph, sizes: Sizes, divergence: Divergence
) -> Iterator[dict[WrittenSize, int]]:
    """Changes that might make the diverging operation give the predicted sizes."""
    if divergence.ops is None:
        return
    trace, was, now = divergence.ops
    numbers: dict[int, dict[int, None]] = defaultdict(dict)
    for old, new in _numbers(graph, sizes, was):
        numbers[old][new] = None
    if all(list(news) == [old] for old, news in numbers.items()):
        return
    changes, choices = graph.size_changes(sizes), {}
    for size in written_sizes(trace, now):
        if size.value in numbers:
            choices[size] = [*numbers[size.value]]
        for factor in size.factors():
            choices[factor] = changes.get(factor.value or 0, [])
    # None leaves a size as it is.
    options = ([*(n for n in news if n != size.value), None] for size, news in choices.items())
    for chosen in islice(product(*options), _MAX_TRIES):
        if found := {s: new for s, new in zip(choices, chosen, strict=True) if new is not None}:
            yield found


def head_changes(
    graph: DependencyGraph, sizes: Sizes, divergence: Divergence
) -> Iterator[dict[WrittenSize, int]]:
    """The same for an attention that gains or loses heads, and takes their width from its input.

    In `x.view(B, T, heads, C // heads)` the head size takes the place of the last expression, and
    in `y.view(B, T, C)` a -1 does.
    """
    changing = [each for each in graph.attentions if sizes.keys() & each.heads]
    if divergence.ops is None or not any(is_within(a.path, divergence.path) for a in changing):
        return
    trace, _, now = divergence.ops
    computed = [size for size in written_sizes(trace, now) if size.value is None]
    for axis in divergence.found:
        (number,) = graph.shape([axis], sizes)
        for size in reversed(computed):
            if axis in graph.head_size_axes:
                paths = (a.path for a in changing if number in graph.shape(a.head_sizes, sizes))
                yield _in_all(graph, paths, dict.fromkeys(size.occurrences(), number))
            else:
                yield _in_all(graph, (each.path for each in changing), {size: -1})
                yield {size: number}
    yield from constant_changes(graph, sizes, divergence)


def _in_all(
    graph: DependencyGraph, paths: Iterable[str], changes: dict[WrittenSize, int]
) -> dict[WrittenSize, int]:
    """The changes, also in those of the rows that have the same class. That saves passes."""
    return changes | {
        size._replace(path=path, module=graph.modules[path]): number
        for path in paths
        for size, number in changes.items()
        if type(graph.modules[path]) is type(size.module)
    }


def _numbers(graph: DependencyGraph, sizes: Sizes, op: Op) -> Iterator[tuple[int, int]]:
    """The numbers that the operation may have been given, each with what it is to become."""
    if (cut := cut_of(graph, sizes, op)) is None:
        for value in op.outputs or ():
            yield from zip(value.shape, graph.shape(graph[value], sizes), strict=True)
        return
    before, part, after = cut
    starts = (1, before), (-1, [part, *after])
    ends = [(1, [part])] if op.name == "narrow" else [(1, [*before, part]), (-1, after)]
    for sign, axes in (*starts, *ends):
        yield sign * sum(graph.shape(axes, {})), sign * sum(graph.shape(axes, sizes))
