"""Rules for matrix products and attention, which sum over the units of an axis."""

from collections import defaultdict
from collections.abc import Sequence

from workbench.editing.widths.axes import ONE, Axes, Axis, AxisGraph, BatchedProduct, Role
from workbench.editing.widths.rules.layers import add_per_unit
from workbench.editing.widths.rules.registry import (
    broadcast,
    output_shape,
    positions,
    rule,
)
from workbench.execution.ops import Op, Value


@rule("matmul mm bmm mv dot vdot addmm baddbmm sparse_mm linalg_matmul")
def _matmul(graph: AxisGraph, op: Op) -> Axes:
    *added, left, right = op.operands
    one, other = graph[left], graph[right]
    rows, columns = one[-2:-1], other[-1:] if len(other) > 1 else ()
    _contract(graph, [(left, one[-1], rows), (right, other[-2:][0], columns)])
    _add_batched(graph, (left, right), (one[:-2], other[:-2]), one[-1])
    batch = output_shape(op)[: len(output_shape(op)) - len(rows) - len(columns)]
    axes = (*broadcast(graph, batch, [one[:-2], other[:-2]]), *rows, *columns)
    if added and added[0] in graph.activations:
        return broadcast(graph, output_shape(op), [axes, graph[added[0]]])
    add_per_unit(graph, axes, bias=added[0] if added else None)
    return axes


def _add_batched(
    graph: AxisGraph, operands: Sequence[Value], batches: tuple[Axes, Axes], summed: Axis
) -> None:
    """Record a product that may be a part of an attention."""
    if any(batches) and all(value.source is None for value in operands):
        graph.batched_products.append(BatchedProduct(graph.path, batches, summed))


def _contract(graph: AxisGraph, factors: Sequence[tuple[Value, Axis, Axes]]) -> None:
    """Record a sum of products along one axis.

    Each factor is an operand, its axis that is summed over, and the axes that only it has.
    """
    for _, axis, _ in factors:
        graph.tie(factors[0][1], axis)
    weights = [factor for factor in factors if factor[0] not in graph.activations]
    if len(weights) > 1:  # A vector is the one that starts at zero, as in a spectral norm.
        vectors = {axes[0] for _, axes in graph.tensors.values() if len(axes) == 1}
        weights.sort(key=lambda factor: factor[1] in vectors)
    if weights:
        graph.roles.append((weights[-1][1], Role.READS))
        graph.roles += [(axis, Role.WRITES) for _, axis, _ in weights[:-1]]
        graph.roles += [(axis, Role.WRITES) for _, _, own in weights for axis in own]
    else:
        graph.dot_products.append((factors[0][1], factors[-1][1], graph.path))


@rule("grouped_mm")
def _experts(graph: AxisGraph, op: Op) -> Axes:
    left, right = op.args[:2]
    (tokens, features), (_, reads, writes) = graph[left], graph[right]
    _contract(graph, [(left, features, ()), (right, reads, (writes,))])
    return tokens, writes


@rule("outer")
def _outer(graph: AxisGraph, op: Op) -> Axes:
    return tuple(graph[value][0] for value in op.operands)


@rule("tensordot")
def _tensordot(graph: AxisGraph, op: Op) -> Axes:
    sides = []
    for value, dims in zip(op.args[:2], op.args[2:], strict=True):
        summed = positions(dims, len(value.shape)) if dims else []
        own = tuple(axis for at, axis in enumerate(graph[value]) if at not in summed)
        sides.append((own, [(value, graph[value][at], own) for at in summed]))
    for factors in zip(sides[0][1], sides[1][1], strict=True):
        _contract(graph, factors)
    return sides[0][0] + sides[1][0]


@rule("einsum")
def _einsum(graph: AxisGraph, op: Op) -> Axes:
    inputs, arrow, output = op.args[0].replace(" ", "").partition("->")
    if not arrow:
        once = (letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1)
        output = "..." * ("..." in inputs) + "".join(sorted(once))
    uses: dict[str, list[tuple[Value, Axis]]] = defaultdict(list)
    for term, value in zip(inputs.split(","), op.operands, strict=True):
        for label, axis in zip(_labels(term, len(value.shape)), graph[value], strict=True):
            uses[label].append((value, axis))
    labels = _labels(output, len(output_shape(op)))
    for label in uses.keys() - labels:
        own = [use[0] for kept in labels if len(use := uses[kept]) == 1]
        if len(uses[label]) == 1:
            graph.mark_mixed([uses[label][0][1]])
        else:
            _contract(graph, [(v, a, tuple(b for w, b in own if w is v)) for v, a in uses[label]])
            shared = tuple(uses[kept][0][1] for kept in labels if len(uses[kept]) > 1)
            _add_batched(graph, op.operands, (shared, shared), uses[label][0][1])
    pairs = zip(labels, output_shape(op), strict=True)
    return tuple(graph.broadcast_axis(size, [a for _, a in uses[label]]) for label, size in pairs)


def _labels(term: str, rank: int) -> list[str]:
    """An einsum term's label for each axis. The axes of an ellipsis are numbered from its end."""
    before, _, after = term.partition("...")
    return [*before, *map(str, range(rank - len(before) - len(after), 0, -1)), *after]


@rule("scaled_dot_product_attention")
def _attention(graph: AxisGraph, op: Op) -> Axes:
    query, key, value = (graph[operand] for operand in op.args[:3])
    graph.tie_last(key[:-1], value[:-1])
    graph.tie(query[-1], key[-1])
    graph.dot_products.append((query[-1], key[-1], graph.path))
    _add_batched(graph, op.args[:3], (query[:-2], key[:-2]), query[-1])
    graph.mark_mixed([key[-2], query[-1] if op.arg("scale") is None else ONE])
    if op.arg("enable_gqa") and graph.sizes[query[-3]] > graph.sizes[key[-3]]:
        each = graph.new(graph.sizes[query[-3]] // graph.sizes[key[-3]])
        graph.repeats.append(each)
        graph.product(query[-3], (key[-3], each), (each, key[-3]))
    sides = [(*query[:-1], ONE), (*key[:-2], ONE, key[-2])]
    sides += [graph[mask] for mask in op.operands[3:]]
    scores = broadcast(graph, (*output_shape(op)[:-1], graph.sizes[key[-2]]), sides)
    return *scores[:-1], value[-1]
