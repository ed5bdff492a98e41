"""Traces NaN and infinity back through a pass, to the operation or tensor that they came from."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from workbench import _torch
from workbench._torch import DispatchMode, tree_leaves
from workbench.diagnostics.trial import Trial
from workbench.execution.autograd_graph import NodeOwners, name_of
from workbench.execution.isolation import Sandbox
from workbench.execution.observers import Execution, Observer
from workbench.execution.ops import signature_of
from workbench.execution.run import backpropagate, run
from workbench.model.devices import to_model_device
from workbench.model.nested import tensors_in
from workbench.rows.row import parent_path
from workbench.training.data import Batch


class NonfiniteOrigin(NamedTuple):
    """The input, weight or operation in which a value that is not finite first appeared."""

    # Its position in time. Of several origins, the earliest is to blame.
    order: int
    # None for the input, the target or the loss.
    path: str | None
    # A sentence without its full stop.
    description: str
    operation: str = ""
    is_weight: bool = False
    is_data: bool = False
    # Whether it is an infinity put there on purpose, which is blamed only if nothing else is.
    is_mask: bool = False


def find_origin(trial: Trial, sandbox: Sandbox, batch: Batch) -> NonfiniteOrigin | None:
    """The origin of what makes this batch's loss, or else a weight's gradient, NaN or infinite."""
    model, owners = trial.model, NodeOwners()
    tracker, target = _NonFiniteTracker(owners), to_model_device(batch[1], model)
    for tensor in tensors_in(target):
        tracker.add_source(tensor, NonfiniteOrigin(0, None, "A batch's target", is_data=True))
    for path, tensor in (*model.named_parameters(), *model.named_buffers()):
        tracker.add_source(tensor, NonfiniteOrigin(1, parent_path(path), path, is_weight=True))
    model.zero_grad()
    execution = run(sandbox, batch[0], autograd=True, observers=[owners, tracker])
    with tracker:
        loss = trial.objective.judge(
            execution.output, target, execution.args, execution.kwargs
        ).loss
        if _is_finite(loss):
            backpropagate(loss, sandbox)
    gradients = (p.grad for p in model.parameters() if p.grad is not None)
    return min(tracker.origins([loss, *gradients]), key=lambda o: o.order, default=None)


class _NonFiniteTracker(DispatchMode, Observer):
    """Passes an origin on from each operation's inputs to those outputs that are not finite."""

    def __init__(self, owners: NodeOwners) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._owners, self._count = owners, 1
        # By storage, since views share it. An entry counts only for a tensor that is not finite.
        self._origins: dict[int, NonfiniteOrigin] = {}

    def around_forward(self, execution: Execution) -> Self:
        for tensor in tensors_in((execution.args, execution.kwargs)):
            self.add_source(tensor, NonfiniteOrigin(0, None, "A batch's input", is_data=True))
        return self

    def add_source(self, tensor: Tensor, origin: NonfiniteOrigin) -> None:
        if not _is_finite(tensor):
            description = f"{origin.description} holds {_describe_values(tensor)}"
            self._origins[_storage_key(tensor)] = origin._replace(
                description=description, is_mask=_is_mask(tensor)
            )

    def origins(self, tensors: Iterable[Tensor]) -> list[NonfiniteOrigin]:
        known = (tensor for tensor in tensors if _storage_key(tensor) in self._origins)
        return [self._origins[_storage_key(tensor)] for tensor in known if not _is_finite(tensor)]

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        operands = tree_leaves((args, kwargs))
        tensors = [value for value in operands if isinstance(value, Tensor)]
        inherited, name = self.origins(tensors), signature_of(func).name
        has_mask = any(isinstance(value, float) and math.isinf(value) for value in operands)
        has_mask |= any(not _is_finite(t) and _is_mask(t) for t in tensors)
        first = next((t for t in tensors if t.is_floating_point() and t.numel()), None)
        input_range = [] if first is None or first.is_sparse else torch.aminmax(first)
        result = func(*args, **kwargs or {})
        for output in tensors_in(result) if "empty" not in name else ():
            if _is_finite(output):
                continue
            unmasked = [origin for origin in inherited if not origin.is_mask]
            is_mask = not unmasked and has_mask and not output.isnan().any()
            if unmasked or (is_mask and inherited):
                self._origins[_storage_key(output)] = min(
                    unmasked or inherited, key=lambda o: o.order
                )
            else:
                self._origins[_storage_key(output)] = self._new(name, output, input_range)._replace(
                    is_mask=is_mask
                )
        return result

    def _new(self, name: str, output: Tensor, input_range: Any) -> NonfiniteOrigin:
        self._count += 1
        if (node := _torch.current_autograd_node()) is not None:
            name = name_of(node)
            path, description = self._owners.row_of(node), f"The gradient of {name}"
        else:
            path, description = self._owners.now, name
            if input_range:
                description += (
                    f" of values from {input_range[0].item():.3g} to {input_range[1].item():.3g}"
                )
        where = " in the loss" if path is None else ""
        return NonfiniteOrigin(
            self._count, path, f"{description}{where} gives {_describe_values(output)}", name
        )


def _is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.is_nested:
        return True
    return bool((tensor._values() if tensor.is_sparse else tensor).isfinite().all())


def _storage_key(tensor: Tensor) -> int:
    return int((tensor._values() if tensor.is_sparse else tensor).untyped_storage().data_ptr())


def _is_mask(tensor: Tensor) -> bool:
    return not tensor.is_sparse and not (tensor.isnan() | tensor.isposinf()).any()


def _describe_values(tensor: Tensor) -> str:
    values = tensor.to_dense()
    kind = "NaN" if values.isnan().any() else "inf"
    return f"{kind} in {int((~values.isfinite()).sum()):,} of {values.numel():,} values"
