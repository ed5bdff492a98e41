"""Recurrent operators. They go step by step, to allow any activations, peepholes and lengths."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from workbench.catalog.onnx.operator import operator
from workbench.catalog.onnx.types import Fixed, Float, Floats, Integer, invalid, wrong_shape

Direction = Literal["forward", "reverse", "bidirectional"]
Words = tuple[str, ...]
Activation = Callable[[Tensor], Tensor]
# Takes the number of the direction, a step's input times W, and the state.
Cell = Callable[..., tuple[Tensor, ...]]

# Each with the defaults of the alpha and the beta that it takes.
ACTIVATIONS: dict[str, tuple[Any, ...]] = {
    "relu": (torch.relu,),
    "tanh": (torch.tanh,),
    "sigmoid": (torch.sigmoid,),
    "softsign": (F.softsign,),
    "softplus": (F.softplus,),
    "elu": (F.elu, 1.0),
    "leakyrelu": (F.leaky_relu, 0.01),
    "thresholdedrelu": (lambda x, alpha: F.threshold(x, alpha, 0), 1.0),
    "affine": (lambda x, alpha, beta: alpha * x + beta, 1.0, 0.0),
    "scaledtanh": (lambda x, alpha, beta: alpha * (beta * x).tanh(), 1.0, 1.0),
    "hardsigmoid": (lambda x, alpha, beta: (alpha * x + beta).clamp(0, 1), 0.2, 0.5),
}


def _activations(
    names: Words | None, usual: Words, W: Tensor, alphas: Floats | None, betas: Floats | None
) -> list[list[Activation]]:
    """The activations of each direction. Alphas and betas go in order to those that take them."""
    given, made = (iter(alphas or ()), iter(betas or ())), list[Activation]()
    for name in names or usual * len(W):
        if name.lower() not in ACTIVATIONS:
            raise invalid("activations", f"there is no {name!r}")
        function, *defaults = ACTIVATIONS[name.lower()]
        values = [next(each, default) for each, default in zip(given, defaults, strict=False)]
        made.append(partial(lambda f, more, x: f(x, *more), function, values))
    if len(made) < len(usual) * len(W):
        raise invalid("activations", f"it needs {len(usual)} for each direction")
    return [made[at:][: len(usual)] for at in range(0, len(made), len(usual))]


def _clipped(x: Tensor, clip: float | None) -> Tensor:
    return x if clip is None else x.clamp(-clip, clip)


def _reversed(steps: Tensor, lengths: Tensor | None) -> Tensor:
    """Each sequence of the batch from its last step to its first, and then its padding."""
    if lengths is None:
        return steps.flip(0)
    times = torch.arange(len(steps), device=steps.device)[:, None]
    order = torch.where(times < lengths, lengths.clamp(max=len(steps)) - 1 - times, times)
    return steps[order, torch.arange(steps.shape[1], device=steps.device)]


def _recur(
    cell: Cell,
    X: Tensor,
    W: Tensor,
    R: Tensor,
    B: Tensor | None,
    lengths: Tensor | None,
    initial: tuple[Tensor | None, ...],
    direction: str,
    layout: int,
    rounded: Activation | None = None,
) -> tuple[Tensor, ...]:
    if X.ndim != 3:
        raise wrong_shape("X", f"it has {X.ndim} axes, not 3")
    if len(W) != 1 + (direction == "bidirectional"):
        raise wrong_shape("W", f"it has weights for {len(W)} directions")
    X, outputs, finals = X.transpose(0, layout), [], []
    shape = len(W), X.shape[1], R.shape[-1]
    starts = [X.new_zeros(shape) if each is None else each.transpose(0, layout) for each in initial]
    total = len(X)
    if rounded:  # Steps that no sequence reaches have no say in the scale.
        X = rounded(X if lengths is None else X[: max(int(lengths.max()), 1)])
    for way in range(len(W)):
        inputs = F.linear(X, W[way], None if B is None else B[way].chunk(2)[0])
        is_reversed = bool(way) or direction == "reverse"
        state, steps = tuple(start[way] for start in starts), list[Tensor]()
        for step, x in enumerate(_reversed(inputs, lengths) if is_reversed else inputs):
            new = cell(way, x, steps[-1] if steps else state[0], *state[1:])
            steps.append(new[0])
            if lengths is not None:  # Past its end, a sequence keeps its state and gives zeros.
                is_on = (step < lengths)[:, None]
                new = tuple(now.where(is_on, old) for now, old in zip(new, state, strict=True))
                steps[step] = steps[step].where(is_on, 0)
            state = new
        output = torch.stack(steps + [torch.zeros_like(steps[0]) for _ in range(total - len(X))])
        outputs.append(_reversed(output, lengths) if is_reversed else output)
        finals.append(state)
    Y = torch.stack(outputs, 1)
    states = (torch.stack(each, layout) for each in zip(*finals, strict=True))
    return Y.movedim(2, 0) if layout else Y, *states


def _biases(B: Tensor | None, R: Tensor, hidden_size: int | None) -> Tensor:
    """The half of the biases that goes with R."""
    if hidden_size not in (None, R.shape[-1]):
        raise wrong_shape("R", f"it is for {R.shape[-1]} units, and hidden_size is {hidden_size}")
    return torch.zeros_like(R.sum(-1)) if B is None else B.chunk(2, 1)[1]


@operator("RNN", outputs=2)
def rnn(
    X: Float,
    W: Float,
    R: Float,
    B: Float | None = None,
    sequence_lens: Integer | None = None,
    initial_h: Fixed | None = None,
    *,
    hidden_size: int | None = None,
    direction: Direction = "forward",
    activations: Words | None = None,
    activation_alpha: Floats | None = None,
    activation_beta: Floats | None = None,
    clip: float | None = None,
    layout: int = 0,
    results: int = 1,
) -> tuple[Tensor, ...]:
    functions = _activations(activations, ("tanh",), W, activation_alpha, activation_beta)
    bias = _biases(B, R, hidden_size)

    def cell(way: int, x: Tensor, h: Tensor) -> tuple[Tensor]:
        return (functions[way][0](_clipped(x + F.linear(h, R[way], bias[way]), clip)),)

    return _recur(cell, X, W, R, B, sequence_lens, (initial_h,), direction, layout)


@operator("GRU", outputs=2)
def gru(
    X: Float,
    W: Float,
    R: Float,
    B: Float | None = None,
    sequence_lens: Integer | None = None,
    initial_h: Fixed | None = None,
    *,
    hidden_size: int | None = None,
    direction: Direction = "forward",
    linear_before_reset: int = 0,
    activations: Words | None = None,
    activation_alpha: Floats | None = None,
    activation_beta: Floats | None = None,
    clip: float | None = None,
    layout: int = 0,
    results: int = 1,
) -> tuple[Tensor, ...]:
    functions = _activations(activations, ("sigmoid", "tanh"), W, activation_alpha, activation_beta)
    weights, biases = R.unbind(), _biases(B, R, hidden_size).unbind()

    def cell(way: int, x: Tensor, h: Tensor) -> tuple[Tensor]:
        (f, g), given = functions[way], x.chunk(3, 1)
        *gates, past = F.linear(h, weights[way], biases[way]).chunk(3, 1)
        keep, reset = (f(_clipped(a + b, clip)) for a, b in zip(given, gates, strict=False))
        if linear_before_reset:
            past = reset * past
        else:
            past = F.linear(reset * h, weights[way].chunk(3)[2], biases[way].chunk(3)[2])
        return (g(_clipped(given[2] + past, clip)).lerp(h, keep),)

    return _recur(cell, X, W, R, B, sequence_lens, (initial_h,), direction, layout)


def lstm(
    rounded: Activation | None,
    X: Float,
    W: Float,
    R: Float,
    B: Float | None = None,
    sequence_lens: Integer | None = None,
    initial_h: Fixed | None = None,
    initial_c: Fixed | None = None,
    P: Float | None = None,
    *,
    hidden_size: int | None = None,
    direction: Direction = "forward",
    input_forget: int = 0,
    activations: Words | None = None,
    activation_alpha: Floats | None = None,
    activation_beta: Floats | None = None,
    clip: float | None = None,
    layout: int = 0,
    results: int = 1,
) -> tuple[Tensor, ...]:
    # `rounded` is applied to the input and to each state, before their products.
    usual = "sigmoid", "tanh", "tanh"
    functions = _activations(activations, usual, W, activation_alpha, activation_beta)
    weights, biases = R.unbind(), _biases(B, R, hidden_size).unbind()

    def cell(way: int, x: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        f, g, squash = functions[way]
        h = rounded(h) if rounded else h
        *gates, new = (x + F.linear(h, weights[way], biases[way])).chunk(4, 1)

        def gate(at: int, seen: Tensor) -> Tensor:  # Input, output and forget.
            total = gates[at] if P is None else gates[at] + P[way].chunk(3)[at] * seen
            return f(_clipped(total, clip))

        taken = gate(0, c)
        c = (1 - taken if input_forget else gate(2, c)) * c + taken * g(_clipped(new, clip))
        return gate(1, c) * squash(c), c

    initial = initial_h, initial_c
    return _recur(cell, X, W, R, B, sequence_lens, initial, direction, layout, rounded)


operator("LSTM", outputs=3)(partial(lstm, None))
