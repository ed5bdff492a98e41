"""Lets a model run and leaves no trace: not in its tensors, attributes, hooks or random state."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from workbench.engine.devices import Placement
from workbench.rows.options import is_literal

_CONTAINERS = (dict, OrderedDict, list, set)


@contextmanager
def sandbox(*models: nn.Module, copy_parameters: bool) -> Iterator[None]:
    """Give the models stand-ins for their tensors, and undo all that happens to their modules.

    Without `copy_parameters` the stand-ins for parameters share their storage, and the caller
    must guard that against writes.
    """
    modules = list({id(module): module for model in models for module in model.modules()}.values())
    stand_ins: dict[int, Tensor] = {}

    def stand_in(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in stand_ins:
            stand_ins[id(value)] = _stand_in(value, copy_parameters)
        return stand_ins[id(value)]

    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        # All are saved before any is changed, as several modules may hold the same container.
        containers = {
            id(container): container
            for module in modules
            for container in _containers(vars(module), depth=3)
        }
        saved = [(container, container.copy()) for container in containers.values()]
        stack.callback(_restore, saved, [(module, type(module)) for module in modules])
        for container in containers.values():
            _replace_values(container, stand_in)
        _fork_generators(stack, {tensor.device for tensor in stand_ins.values()})
        if "torch._dynamo" in sys.modules:  # Compiled code would ignore the caller's hooks.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _containers(value: Any, depth: int) -> Iterator[Any]:
    """The mutable containers in a value, and the attributes of plain records such as a config."""
    if hasattr(value, "__dict__") and type(value) not in _CONTAINERS:
        # A logger, a lock or a trainer has a life of its own, which must not be wound back.
        is_record = not callable(value) and all(map(is_literal, vars(value).values()))
        value = vars(value) if is_record and not isinstance(value, Tensor) else None
    if depth and type(value) in _CONTAINERS:
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from _containers(item, depth - 1)


def _stand_in(tensor: Tensor, copy_parameters: bool) -> Tensor:
    if is_lazy(tensor):
        return Placement().move(tensor)
    if not isinstance(tensor, nn.Parameter):
        return tensor.detach().clone().requires_grad_(tensor.is_leaf and tensor.requires_grad)
    data = tensor.detach()
    return nn.Parameter(data.clone() if copy_parameters else data, tensor.requires_grad)


def _replace_values(container: Any, replacement: Callable[[Any], Any]) -> None:
    if isinstance(container, list):
        container[:] = map(replacement, container)
    elif isinstance(container, dict) and container:
        container.update({key: replacement(value) for key, value in container.items()})


def _restore(saved: list[tuple[Any, Any]], classes: list[tuple[nn.Module, type]]) -> None:
    # In place, since hook handles and the edit history refer to these very containers.
    for container, contents in saved:
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(contents)
    for module, cls in classes:
        if type(module) is not cls:  # A lazy module changes its class on its first call.
            module.__class__ = cls


def _fork_generators(stack: ExitStack, devices: set[torch.device]) -> None:
    stack.callback(torch.set_rng_state, torch.get_rng_state())
    for device in devices:
        if device.type not in ("cpu", "meta"):
            backend = torch.get_device_module(device)
            stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
