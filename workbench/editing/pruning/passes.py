"""Runs a copy of the model on calibration data, and intercepts the calls of some layers."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from workbench.editing.pruning.layers import CONVOLUTIONS, MATRIX_PRODUCTS, NORMS, Layer
from workbench.execution.isolation import Sandbox, isolate
from workbench.execution.observers import Execution, Observer
from workbench.model.nested import tensors_in

_NAMES = frozenset({*MATRIX_PRODUCTS, *CONVOLUTIONS, *NORMS})

# New values for some of a model's tensors.
Values = Mapping[Tensor, Tensor]


class LayerCall(NamedTuple):
    """A layer, and which of its calls in a pass, counting from 0."""

    layer: Layer
    number: int


# It is given a call, its input and a function that computes its output, and returns the output.
Visitor = Callable[[LayerCall, Tensor, Callable[[], Tensor]], Tensor]


@contextmanager
def frozen_copy(model: nn.Module, example: Any, values: Values | None = None) -> Iterator[Sandbox]:
    """The model in eval mode, with these values in its tensors and no gradient for any weight."""
    with isolate(model, "all", example) as sandbox:
        for _, module in sandbox.rows:
            module.training = False
        for parameter in sandbox.model.parameters():
            parameter.requires_grad_(False)
        load(sandbox, values or {})
        yield sandbox


def load(sandbox: Sandbox, values: Values) -> None:
    for tensor, value in values.items():
        sandbox.stand_ins(tensor).copy_(value)


class Interceptor(TorchFunctionMode, Observer):
    """Hands the calls of layers to a visitor. It finds them by weight, whatever their modules."""

    def __init__(self, sandbox: Sandbox, layers: Mapping[Tensor, Layer], visit: Visitor) -> None:
        super().__init__()
        # A transposed weight has the same address.
        self._layers = {sandbox.stand_ins(w).data_ptr(): layer for w, layer in layers.items()}
        self._visit = visit
        self._counts: Counter[Layer] = Counter()

    def around_forward(self, execution: Execution) -> AbstractContextManager[Any]:
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        compute = partial(func, *args, **(kwargs or {}))
        if (name := getattr(func, "__name__", "").strip("_")) not in _NAMES:
            return compute()
        given, *weights = tensors_in((args, kwargs))[name == "addmm" :]
        if not weights or any(t.layout != torch.strided or t.is_nested for t in (given, *weights)):
            return compute()
        if (layer := self._layers.get(weights[0].data_ptr())) is None:
            return compute()
        self._counts[layer] += 1
        return self._visit(LayerCall(layer, self._counts[layer] - 1), given, compute)
