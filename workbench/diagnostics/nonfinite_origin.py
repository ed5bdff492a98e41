"""Follows NaN and inf from operation to operation, back to the one that made them."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from workbench import _torch
from workbench._torch import DispatchMode, tree_leaves
from workbench.diagnostics.magnitudes import is_finite
from workbench.diagnostics.trial import Trial
from workbench.execution.autograd_graph import NodeOwners, name_of
from workbench.execution.isolation import Sandbox
from workbench.execution.observers import Execution, Observer
from workbench.execution.ops import signature_of
from workbench.execution.run import backpropagate, run
from workbench.model.devices import follow
from workbench.model.nested import tensors_in
from workbench.rows.row import parent_path
from workbench.training.data import Batch


class Origin(NamedTuple):
    # Earlier ones come first.
    order: int
    # None for the input, the target or the loss.
    path: str | None
    # A sentence without its full stop.
    said: str
    is_weight: bool = False
    is_data: bool = False
    # An infinity that was put there on purpose, which is to blame only if nothing else is.
    is_mask: bool = False


def find_origin(trial: Trial, sandbox: Sandbox, batch: Batch) -> Origin | None:
    """That of what makes this batch's loss, or else a weight's gradient, NaN or infinite."""
    model, owners = trial.model, NodeOwners()
    taint, target = _Taint(owners), follow(batch[1], model)
    for tensor in tensors_in(target):
        taint.start(tensor, Origin(0, None, "A batch's target", is_data=True))
    for path, tensor in (*model.named_parameters(), *model.named_buffers()):
        taint.start(tensor, Origin(1, parent_path(path), path, is_weight=True))
    model.zero_grad()
    done = run(sandbox, batch[0], autograd=True, observers=[owners, taint])
    with taint:
        loss = trial.objective.judge(done.output, target, done.args, done.kwargs).loss
        if is_finite(loss):
            backpropagate(loss, sandbox)
    gradients = (p.grad for p in model.parameters() if p.grad is not None)
    return min(taint.origins([loss, *gradients]), key=lambda o: o.order, default=None)


class _Taint(DispatchMode, Observer):
    """Gives each tensor that is not finite the origin of the first such value behind it."""

    def __init__(self, clock: NodeOwners) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._clock, self._count = clock, 1
        # By storage, which views share. An entry counts only for a tensor that is not finite.
        self._origins: dict[int, Origin] = {}

    def around_forward(self, execution: Execution) -> Self:
        for tensor in tensors_in((execution.args, execution.kwargs)):
            self.start(tensor, Origin(0, None, "A batch's input", is_data=True))
        return self

    def start(self, tensor: Tensor, origin: Origin) -> None:
        if not is_finite(tensor):
            said = f"{origin.said} holds {_amount(tensor)}"
            self._origins[_key(tensor)] = origin._replace(said=said, is_mask=_is_mask(tensor))

    def origins(self, tensors: Iterable[Tensor]) -> list[Origin]:
        known = (tensor for tensor in tensors if _key(tensor) in self._origins)
        return [self._origins[_key(tensor)] for tensor in known if not is_finite(tensor)]

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        operands = tree_leaves((args, kwargs))
        tensors = [value for value in operands if isinstance(value, Tensor)]
        inherited, name = self.origins(tensors), signature_of(func).name
        is_given = any(isinstance(value, float) and math.isinf(value) for value in operands)
        is_given |= any(not is_finite(t) and _is_mask(t) for t in tensors)
        first = next((t for t in tensors if t.is_floating_point() and t.numel()), None)
        span = [] if first is None or first.is_sparse else torch.aminmax(first)
        result = func(*args, **kwargs or {})
        for output in tensors_in(result) if "empty" not in name else ():
            if is_finite(output):
                continue
            real = [origin for origin in inherited if not origin.is_mask]
            is_mask = not real and is_given and not output.isnan().any()
            if real or (is_mask and inherited):
                self._origins[_key(output)] = min(real or inherited, key=lambda o: o.order)
            else:
                self._origins[_key(output)] = self._new(name, output, span)._replace(
                    is_mask=is_mask
                )
        return result

    def _new(self, name: str, output: Tensor, span: Any) -> Origin:
        self._count += 1
        if (node := _torch.current_autograd_node()) is not None:
            path, said = self._clock.row_of(node), f"The gradient of {name_of(node)}"
        else:
            path, said = self._clock.now, name
            if span:
                said += f" of values from {span[0].item():.3g} to {span[1].item():.3g}"
        where = " in the loss" if path is None else ""
        return Origin(self._count, path, f"{said}{where} gives {_amount(output)}")


def _key(tensor: Tensor) -> int:
    return int((tensor._values() if tensor.is_sparse else tensor).untyped_storage().data_ptr())


def _is_mask(tensor: Tensor) -> bool:
    return not tensor.is_sparse and not (tensor.isnan() | tensor.isposinf()).any()


def _amount(tensor: Tensor) -> str:
    values = tensor.to_dense()
    kind = "NaN" if values.isnan().any() else "inf"
    return f"{kind} in {int((~values.isfinite()).sum()):,} of {values.numel():,} values"
