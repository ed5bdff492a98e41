"""Recognises models that run in several processes, under DistributedDataParallel or FSDP."""

import gc
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch import distributed as dist
from torch.nn.parallel import DistributedDataParallel

from workbench.errors import TableError

SHARDED = "The model is sharded (FSDP), so this process holds only a part of each weight"
_BEFORE = "before it is wrapped"


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _is_a(value: object, *names: str) -> bool:
    """`isinstance` by class name, since importing these classes takes seconds."""
    return any(cls.__name__ in names for cls in type(value).__mro__)


def is_shard(tensor: Tensor) -> bool:
    """Whether it is a DTensor, of which this process holds only a part."""
    return type(tensor) not in (nn.Parameter, Tensor) and _is_a(tensor, "DTensor")


def local_shard(tensor: Any) -> Tensor:
    """This process's part of a DTensor, or an ordinary tensor itself."""
    part: Tensor = tensor._local_tensor if is_shard(tensor) else tensor
    return part


def is_fsdp(module: nn.Module) -> bool:
    return _is_a(module, "FSDPModule", "FullyShardedDataParallel")


def is_sharded(modules: Iterable[nn.Module]) -> bool:
    return is_distributed() and any(
        is_fsdp(module) or any(map(is_shard, module.parameters(recurse=False)))
        for module in modules
    )


def ddp_wrapper(model: nn.Module) -> DistributedDataParallel | None:
    """The DistributedDataParallel that wraps any of the model's parameters, if there is one."""
    if not is_distributed():
        return None
    # A module does not know its wrapper, and torch keeps no list of them.
    wrappers = (o for o in gc.get_objects() if issubclass(type(o), DistributedDataParallel))
    own = set(model.parameters())
    found = (w for w in wrappers if w._modules and not own.isdisjoint(w.module.parameters()))
    return next(found, None)


def require_unsharded(modules: Iterable[nn.Module]) -> None:
    """Refuse a sharded model, whose forward pass would wait for the other processes."""
    if is_sharded(modules):
        raise TableError(f"{SHARDED}. Do this {_BEFORE}, or use wb.watch.")


def require_editable(model: nn.Module) -> None:
    """Refuse a model that other processes hold a part or a replica of."""
    if is_sharded(model.modules()):
        raise TableError(f"{SHARDED}, and cannot edit it alone. Edit the model {_BEFORE}.")
    if ddp_wrapper(model) is not None:
        gc.collect()  # A wrapper that the user has dropped may linger in a cycle.
        if ddp_wrapper(model) is not None:
            raise TableError(
                "The model is wrapped in DistributedDataParallel, which is bound to its present "
                "parameters in every process. After an edit the copies would differ, or wait for "
                f"each other for ever. Edit the model {_BEFORE}, or delete the wrapper first."
            )
