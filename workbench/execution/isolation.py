"""Lets a model run and leaves no trace: not in its tensors, attributes, hooks or random state."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from workbench import _torch
from workbench._torch import tree_leaves
from workbench.execution.calls import module_paths
from workbench.execution.snapshot import ModuleSnapshot, stored_tensors
from workbench.execution.stand_ins import StandIns
from workbench.model import interrupts
from workbench.model.distributed import require_unsharded
from workbench.model.lock import model_lock
from workbench.seeds import random_state

# Which tensors are copied. With "buffers" the parameters' stand-ins share their storage, and with
# "none" there are no stand-ins. In both cases the caller must guard against writes.
Copies = Literal["all", "buffers", "none"]

_isolated = ContextVar("looking", default=False)
# Whether this thread is in a sandbox, whose passes are no part of any training.
is_isolated: Callable[[], bool] = _isolated.get


@dataclass(frozen=True)
class Sandbox:
    """A model while it is isolated. The modules are the same objects, with other tensors."""

    rows: Sequence[tuple[str, nn.Module]]
    # What the model held before, and will hold again.
    snapshot: ModuleSnapshot
    stand_ins: StandIns

    @property
    def model(self) -> nn.Module:
        return self.rows[0][1]

    def original(self, tensor: Tensor) -> Tensor:
        """The model's own tensor for a stand-in. Any other tensor is its own original."""
        return self.stand_ins.originals.get(id(tensor), tensor)


@contextmanager
def isolate(
    model: nn.Module | Sequence[tuple[str, nn.Module]], copies: Copies = "all", *others: Any
) -> Iterator[Sandbox]:
    """Undo all that happens to a model, to the `others` and to the global random generators.

    The model may be given as its `module_paths`. `others` are such as a loss module or a batch.
    """
    rows = module_paths(model) if isinstance(model, nn.Module) else model
    modules = [module for _, module in rows]
    require_unsharded(modules)
    given = tree_leaves(others)
    with ExitStack() as stack:
        stack.enter_context(model_lock())
        stack.enter_context(interrupts.deferred())
        stack.callback(_isolated.reset, _isolated.set(True))
        stack.enter_context(torch.inference_mode(False))
        # A batch's bare tensors are copied on their way into the model.
        snapshot = ModuleSnapshot(
            modules, *(value for value in given if not isinstance(value, Tensor))
        )
        reachable = snapshot.reachable
        if copies == "none" and (hooks := _forward_hooks(modules)):
            # What a hook would collect from fake tensors is of no use.
            stack.callback(ModuleSnapshot((), *hooks).restore)
        stack.callback(snapshot.restore)
        replaced = [] if copies == "none" else reachable.tensors
        stand_ins = StandIns(replaced, reachable.iterators, copy_parameters=copies == "all")
        if replaced or reachable.iterators:
            snapshot.replace_values(stand_ins)
        devices = {t.device for t in (*reachable.tensors, *given) if isinstance(t, Tensor)}
        stack.callback(random_state(devices))
        if _torch.is_compiler_loaded():  # Compiled code would hide its rows from the caller.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(interrupts.allowed())
        yield Sandbox(rows, snapshot, stand_ins)


def _forward_hooks(modules: Iterable[nn.Module]) -> list[Callable[..., object]]:
    stores = [_torch.global_forward_hooks, _torch.global_forward_pre_hooks]
    stores += [store for m in modules for store in (m._forward_hooks, m._forward_pre_hooks)]
    return [hook for store in filter(None, stores) for hook in store.values()]


def devices_of(modules: Iterable[nn.Module]) -> set[torch.device]:
    return {tensor.device for tensor in stored_tensors(modules)}
