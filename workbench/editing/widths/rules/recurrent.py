"""Rules for recurrent layers, whose weights stack several gates."""

from collections.abc import Sequence

from workbench.editing.widths.axes import Axes, Axis, AxisGraph
from workbench.editing.widths.rules.layers import add_matrix, add_per_unit
from workbench.editing.widths.rules.registry import output_shape, rule, untied_outputs
from workbench.execution.ops import Op, Value


def _gates(graph: AxisGraph, tensors: Sequence[Value], x: Axis, h: Axis, hidden: Axis) -> None:
    """Tie one layer's `tensors`: the weights for the input and for the state, then any biases."""
    gates = add_matrix(graph, tensors[0], x)
    graph.tie(gates, add_matrix(graph, tensors[1], h))
    for bias in tensors[2:]:
        add_per_unit(graph, (gates,), bias=bias)
    count = graph.untied(graph.sizes[gates] // graph.sizes[hidden])
    graph.product(gates, (count, hidden), (hidden,))


def _states(op: Op) -> list[Value]:
    states = op.arg("hx")
    return states if isinstance(states, list) else [states]


@rule("lstm gru rnn_tanh rnn_relu")
def _layers(graph: AxisGraph, op: Op) -> list[Axes]:
    (*steps, features), states = graph[op.args[0]], [graph[state] for state in _states(op)]
    # An LSTM's projection makes its state `h` narrower than its cell.
    h, hidden = graph.new(graph.sizes[states[0][-1]]), graph.new(graph.sizes[states[-1][-1]])
    graph.tie(h, states[0][-1])
    graph.tie(hidden, states[-1][-1])
    directions, params = 1 + op.arg("bidirectional"), op.arg("params")
    count = len(params) // (op.arg("num_layers") * directions)
    if count % 2 == 0:
        graph.tie(h, hidden)
    out = graph.new(output_shape(op)[-1])
    graph.sum(out, (h,) * directions, (h,))
    for position, start in enumerate(range(0, len(params), count)):
        own = params[start : start + count]
        if count % 2:
            graph.tie(h, add_matrix(graph, own.pop(), hidden))
        _gates(graph, own, features if position < directions else out, h, hidden)
    graph.add_options(params[0], input_size=graph[params[0]][1], hidden_size=hidden, proj_size=h)
    return [(*steps, out), *states]


@rule("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def _cell(graph: AxisGraph, op: Op) -> list[Axes]:
    states = [graph[state] for state in _states(op)]
    tensors = op.operands[1 + len(states) :]
    hidden = graph[tensors[1]][1]
    for state in states:
        graph.tie(hidden, state[-1])
    _gates(graph, tensors, graph[op.args[0]][-1], hidden, hidden)
    graph.add_options(tensors[0], input_size=graph[tensors[0]][1], hidden_size=hidden)
    return states


@rule("pack_padded_sequence pad_packed_sequence")
def _packing(graph: AxisGraph, op: Op) -> list[Axes]:
    features = graph[op.args[0]][2 if op.name.startswith("pack") else 1 :]
    data, lengths = untied_outputs(graph, op)
    return [(*data[: len(data) - len(features)], *features), lengths]
