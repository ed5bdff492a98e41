"""Lets a model run and leaves no trace: not in its tensors, attributes, hooks or random state."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from workbench.engine import interrupts
from workbench.engine.contents import Contents, HookState, stored_tensors
from workbench.engine.devices import Placement
from workbench.engine.spread import require_whole
from workbench.engine.turns import turn

Tensors = Literal["keep", "share", "copy"]

_looking = ContextVar("looking", default=False)
# Whether this thread is in a sandbox, whose passes are no part of any training.
is_looking: Callable[[], bool] = _looking.get


@contextmanager
def sandbox(
    modules: Sequence[nn.Module], tensors: Tensors, contents: Contents | None = None
) -> Iterator[dict[int, Tensor]]:
    """Undo all that happens to the modules. Gives the model's tensors by their stand-ins' ids.

    With "copy" the tensors have copies standing in for them. With "share" the parameters'
    stand-ins share their storage, and with "keep" there are none: the caller guards against writes.
    """
    require_whole(modules)
    stand_ins: dict[int, Tensor] = {}
    originals: dict[int, Tensor] = {}

    def stand_in(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in stand_ins:
            stand_ins[id(value)] = _stand_in(value, copy_parameters=tensors == "copy")
            originals[id(stand_ins[id(value)])] = value
        return stand_ins[id(value)]

    with ExitStack() as stack:
        stack.enter_context(turn())
        stack.enter_context(interrupts.held())
        stack.callback(_looking.reset, _looking.set(True))
        stack.enter_context(torch.inference_mode(False))
        contents = contents or Contents(modules)
        stack.callback(contents.restore)
        if tensors == "keep":  # What a hook would collect from fake tensors is of no use.
            hooks = HookState(modules)
            stack.callback(hooks.restore)
            stack.callback(Contents((), *hooks.containers).restore)
        else:
            contents.replace_values(stand_in)
        stack.callback(random_state(devices_of(modules)))
        if "torch._dynamo" in sys.modules:  # Compiled code would hide its rows from the caller.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(interrupts.released())
        yield originals


def _stand_in(tensor: Tensor, *, copy_parameters: bool) -> Tensor:
    if is_lazy(tensor):
        return Placement().move(tensor)
    if not isinstance(tensor, nn.Parameter):
        return tensor.detach().clone().requires_grad_(tensor.is_leaf and tensor.requires_grad)
    data = tensor.detach()
    return nn.Parameter(data.clone() if copy_parameters else data, tensor.requires_grad)


def devices_of(modules: Iterable[nn.Module]) -> set[torch.device]:
    return {tensor.device for tensor in stored_tensors(modules)}


def random_state(devices: Iterable[torch.device]) -> Callable[[], None]:
    """A function that puts the CPU's and the devices' generators back to where they are now."""
    cpu = torch.get_rng_state()
    others = [
        (backend := torch.get_device_module(device), backend.get_rng_state(device), device)
        for device in devices
        if device.type not in ("cpu", "meta")
    ]

    def rewind() -> None:
        torch.set_rng_state(cpu)
        for backend, state, device in others:
            backend.set_rng_state(state, device)

    return rewind
