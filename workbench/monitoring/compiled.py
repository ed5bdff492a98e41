"""Shows the rows inside `torch.compile`, by running a recorded step's call again without it.

Hooks inside compiled code would change how it is fused, and so the training's results.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from workbench.execution.gradient_hooks import on_gradient
from workbench.execution.isolation import forward_hooks, isolate
from workbench.execution.observers import Execution, Observer, RowCall
from workbench.execution.run import Verbatim, run
from workbench.model.devices import model_placement
from workbench.model.nested import map_tensors, tensors_in
from workbench.rows.row import join
from workbench.seeds import random_state

# It is given a row's module, its path and its output.
Record = Callable[[nn.Module, str, Any], None]


class CompiledCall(Observer):
    """One call of a compiled row, from its start to the gradients that come back to its output."""

    _record: Record

    def __init__(self, module: nn.Module, path: str) -> None:
        self.module, self.path = module, path
        device = model_placement(module).device or torch.device("cpu")
        self._rewind = random_state([device])
        self._autocast = partial(
            torch.autocast,
            device.type,
            torch.get_autocast_dtype(device.type),
            torch.is_autocast_enabled(device.type),
        )
        self._arguments: Any = (), {}
        self._gradients: dict[int, Tensor] = {}

    def returned(self, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        self._arguments = map_tensors(_copy, (args, kwargs))
        for position, tensor in enumerate(tensors_in(output)):
            if tensor.grad_fn is not None:
                on_gradient(tensor, partial(_add, self._gradients, position))

    def repeat(self, record: Record) -> None:
        """Run it again in isolation, forwards and backwards, and record each row inside it."""
        self._record, module = record, self.module
        # The user's own hooks have seen this batch already, so what they collect is undone.
        hooks = forward_hooks(module.modules())
        with isolate(module, "buffers", self._arguments, hooks) as sandbox:
            self._rewind()
            run(
                sandbox,
                Verbatim(*self._arguments),
                loss=self._loss,
                backward=True,
                prepare=Tensor.clone,  # Unlike a leaf, a clone may be changed in place.
                observers=[self],
            )

    def around_forward(self, execution: Execution) -> AbstractContextManager[Any]:
        return self._autocast()

    def leave(self, call: RowCall, output: Any) -> None:
        if call.caller:
            self._record(call.module, join(self.path, call.path), output)

    def _loss(self, execution: Execution) -> Tensor:
        """A scalar that gives each output the gradient that it had."""
        outputs = tensors_in(execution.output)
        terms = ((outputs[at] * gradient).sum() for at, gradient in self._gradients.items())
        return sum(terms, torch.zeros(()))


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _add(gradients: dict[int, Tensor], position: int, gradient: Tensor) -> None:
    gradients[position] = gradient + gradients.get(position, 0)
