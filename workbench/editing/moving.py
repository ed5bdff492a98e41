"""Moves a model and its optimisers to another device, all or nothing."""

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from workbench._torch import is_wrapper
from workbench.editing.live_optimizers import optimizers_of
from workbench.errors import TableError, first_line
from workbench.memory import require_memory, size_of
from workbench.model import interrupts, progress
from workbench.model.nested import tensors_in


def move_model(model: nn.Module, device: torch.device) -> None:
    """The old tensors stay until all have moved, so going back after a failure needs no memory."""
    parameters = list(model.parameters())
    away = [p for p in parameters if p.device != device]
    optimizers = optimizers_of(away, None) if away else []
    gradients = [p.grad for p in away if p.grad is not None]
    states = tensors_in([each.state.get(p, {}) for each in optimizers for p in away])
    buffers = [buffer for buffer in model.buffers() if buffer.device != device]
    what = "The model, with its gradients and its optimiser's state, needs"
    require_memory(size_of([*away, *gradients, *states, *buffers]), device, what, "It stays put.")

    values = [(tensor, tensor.data) for tensor in (*away, *gradients)]
    links = [(p, p.grad) for p in away if not is_lazy(p)]
    # A module may note its own device, as Lightning's do.
    stores = [store for m in model.modules() for store in (m._parameters, m._buffers, vars(m))]
    held = [(store, dict(store)) for store in (*stores, *map(vars, optimizers))]
    try:
        with interrupts.stoppable(), progress.interruptible(f"Moving the model to {device}"):
            model.to(device)
        for optimizer in optimizers:
            # Loading a state moves it to the device of its parameter.
            optimizer.load_state_dict(optimizer.state_dict())
    except BaseException as error:
        for store, items in held:
            store.update(items)  # type: ignore[arg-type]
        for tensor, data in values:
            _put_back(tensor, data)
        for parameter, gradient in links:
            parameter.grad = gradient
        if isinstance(error, RuntimeError | TypeError):  # Such as float64 on MPS.
            raise TableError(f"The model cannot move to {device}: {first_line(error)}") from error
        raise


def _put_back(tensor: Tensor, data: Tensor) -> None:
    if not is_wrapper(tensor):
        tensor.data = data
    elif tensor.device != data.device:  # Torch has moved it in the same way.
        torch.utils.swap_tensors(tensor, nn.Parameter(data, tensor.requires_grad))
