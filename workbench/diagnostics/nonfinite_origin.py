"""Traces NaN and infinity back through a pass, to the operation or tensor that they came from."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from workbench import _torch
from workbench._torch import DispatchMode, tree_leaves
from workbench.diagnostics.evidence import NonfiniteFailure
from workbench.diagnostics.trial import Trial
from workbench.execution.autograd_graph import NodeOwners, name_of
from workbench.execution.isolation import Sandbox
from workbench.execution.observers import Execution, Observer
from workbench.execution.ops import signature_of
from workbench.execution.run import backpropagate, run
from workbench.model.devices import to_model_device
from workbench.model.nested import tensors_in
from workbench.rows.row import parent_path


class _Origin(NamedTuple):
    """The input, weight or operation in which a value that is not finite first appeared."""

    # Its position in time. Of several origins, the earliest is to blame.
    order: int
    failure: NonfiniteFailure
    # Whether it is an infinity put there on purpose, which is blamed only if nothing else is.
    is_mask: bool


def find_origin(trial: Trial, sandbox: Sandbox, step: int) -> NonfiniteFailure | None:
    """The origin of what makes this step's loss, or else a weight's gradient, NaN or infinite."""
    model, owners, (example, target) = trial.model, NodeOwners(), trial.batch_at(step)
    tracker, target = _NonFiniteTracker(owners), to_model_device(target, model)
    tracker.add_data(target, "A batch's target")
    for path, tensor in (*model.named_parameters(), *model.named_buffers()):
        tracker.add_source(tensor, NonfiniteFailure(0, path, parent_path(path), is_in_weight=True))
    model.zero_grad()
    trial.seed(step)
    done = run(
        sandbox, example, autograd=True, observers=[owners, tracker], operations=trial.operations
    )
    with tracker:
        loss = trial.objective.judge(done.output, target, done.args, done.kwargs).loss
        if _is_finite(loss):
            backpropagate(loss, sandbox)
    gradients = (p.grad for p in model.parameters() if p.grad is not None)
    origins = tracker.origins([loss, *gradients])
    return origins[0].failure if origins else None


class _NonFiniteTracker(DispatchMode, Observer):
    """Passes an origin on from each operation's inputs to those outputs that are not finite."""

    def __init__(self, owners: NodeOwners) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._owners, self._count = owners, 1
        # By storage, since views share it. An entry counts only for a tensor that is not finite.
        self._origins: dict[int, _Origin] = {}

    def around_forward(self, execution: Execution) -> Self:
        self.add_data((execution.args, execution.kwargs), "A batch's input")
        return self

    def add_data(self, value: Any, name: str) -> None:
        for tensor in tensors_in(value):
            self.add_source(tensor, NonfiniteFailure(0, name, is_in_data=True))

    def add_source(self, tensor: Tensor, source: NonfiniteFailure) -> None:
        if not _is_finite(tensor):
            failure = source._replace(description=f"{source.description} holds {_describe(tensor)}")
            order = 0 if source.is_in_data else 1
            self._origins[_storage_key(tensor)] = _Origin(order, failure, _is_mask(tensor))

    def origins(self, tensors: Iterable[Tensor]) -> list[_Origin]:
        """The origins of these tensors' NaNs and infinities, the earliest first."""
        known = (t for t in tensors if _storage_key(t) in self._origins and not _is_finite(t))
        return sorted((self._origins[_storage_key(t)] for t in known), key=lambda o: o.order)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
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
                origin = (unmasked or inherited)[0]
            else:
                self._count += 1
                origin = _Origin(self._count, self._failure(name, output, input_range), is_mask)
            self._origins[_storage_key(output)] = origin
        return result

    def _failure(self, name: str, output: Tensor, input_range: Any) -> NonfiniteFailure:
        node, subject = _torch.current_autograd_node(), name
        path, operation = self._owners.row_of(node), self._owners.operation_of(node)
        if node is not None:
            name = name_of(node)
            subject = f"The gradient of {name}"
        elif input_range:
            subject += f" of values from {input_range.min:.3g} to {input_range.max:.3g}"
        where = " in the loss" if path is None else ""
        description = f"{subject}{where} gives {_describe(output)}"
        return NonfiniteFailure(0, description, path or "", name, operation=operation)


def _is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.is_nested:
        return True
    return bool((tensor._values() if tensor.is_sparse else tensor).isfinite().all())


def _storage_key(tensor: Tensor) -> int:
    return int((tensor._values() if tensor.is_sparse else tensor).untyped_storage().data_ptr())


def _is_mask(tensor: Tensor) -> bool:
    return not tensor.is_sparse and not (tensor.isnan() | tensor.isposinf()).any()


def _describe(tensor: Tensor) -> str:
    values = tensor.to_dense()
    kind = "NaN" if values.isnan().any() else "inf"
    return f"{kind} in {int((~values.isfinite()).sum()):,} of {values.numel():,} values"
