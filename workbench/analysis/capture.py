"""One forward and backward pass, with every row's output and its gradient."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from workbench.analysis.activation_store import ActivationStore, Budget, Record, TensorRecorder
from workbench.analysis.attention.listener import AttentionListener
from workbench.analysis.attention.weights import Attention
from workbench.analysis.checkpointing import non_reentrant_checkpoints
from workbench.analysis.model_state import ModelState
from workbench.errors import TableError
from workbench.execution.feeding import with_target
from workbench.execution.isolation import isolate
from workbench.execution.losses import Loss, compute_loss, own_loss, require_loss
from workbench.execution.observers import Execution, ModuleCall, Observer
from workbench.execution.run import Prepare, run, with_input_gradients
from workbench.execution.statistics import Summary
from workbench.execution.tokens import with_labels
from workbench.memory import require_memory, size_of
from workbench.model.arguments import example_of
from workbench.model.devices import call_arguments, model_placement, to_model_device
from workbench.model.read import read, unwrap
from workbench.rows.row import walk


class ObjectiveInfo(NamedTuple):
    """What the differentiated scalar means. Grad-CAM uses it to say what a map is evidence for."""

    target: Any
    # Whether it was a function of the output alone.
    is_function: bool
    # 1 for a score, where higher is better, -1 for a loss, and 0 for a random weighting.
    sign: int


@dataclass(frozen=True)
class CapturedPass:
    """The outputs, gradients and attention of one forward and backward pass."""

    # By row, in the order in which rows first returned; one record for each call.
    calls: dict[str, list[Record]]
    # By parameter path. A tied parameter stands once.
    weights: dict[str, Record]
    input: Record
    loss: float
    objective: str
    # What the table's module column said of each row.
    modules: dict[str, str]
    attentions: list[Attention]
    aim: ObjectiveInfo
    # The same pass, on the model as it was then, with a function of the output as its loss.
    again: Callable[[Loss], "CapturedPass"]
    budget: Budget
    # The rows whose records have only figures.
    left_out: tuple[str, ...]
    # Grad-CAM's maps before their ReLU, by sample and class, and then by row and call.
    class_maps: dict[tuple[int, int], dict[tuple[str, int], Tensor | None]] = field(
        default_factory=dict
    )

    def __getstate__(self) -> dict[str, Any]:
        """A pickle or a copy does not take the model along."""
        return vars(self) | {"again": _without_model}

    @cached_property
    def summaries(self) -> dict[tuple[str, int, str], Summary]:
        """By path, call and what: activation, gradient, weight or weight_gradient."""
        found = {}
        for path, calls in self.calls.items():
            for call, record in enumerate(calls):
                found[path, call, "activation"], found[path, call, "gradient"] = record.summaries()
        for path, record in self.weights.items():
            found[path, 0, "weight"], found[path, 0, "weight_gradient"] = record.summaries()
        return {key: summary for key, summary in found.items() if summary}

    def require_kept(self, path: str) -> None:
        if path in self.left_out:
            raise self.budget.refusal(path)


class _Capturer(Observer):
    """Keeps the input and every row's output, with their gradients, and the attention maps."""

    input: TensorRecorder
    listener: AttentionListener

    def __init__(self, budget: Budget) -> None:
        self.store = ActivationStore(budget)

    @contextmanager
    def around_forward(self, execution: Execution) -> Iterator[None]:
        args, kwargs = execution.args, execution.kwargs
        self.input = TensorRecorder(
            args[0] if len(args) == 1 and not kwargs else example_of(args, kwargs)
        )
        self.listener = AttentionListener(execution.stack)
        with non_reentrant_checkpoints(), self.listener:
            yield

    def leave(self, call: ModuleCall, output: Any) -> None:
        self.store.add(call.path, output, self.listener.found)


class _Objective:
    """Computes the loss of a pass, and notes its name and meaning."""

    name: str
    aim: ObjectiveInfo

    def __init__(self, target: Any, loss: Loss | None) -> None:
        self._target, self._loss = target, loss

    def __call__(self, execution: Execution) -> Tensor:
        if isinstance(self._loss, nn.Module):
            self._loss.to(model_placement(execution.model).device)
        target = to_model_device(self._target, execution.model)
        output, inputs = execution.output, execution.kwargs
        value, self.name = compute_loss(output, target, self._loss, inputs=inputs)
        self.aim = _objective_info(value, execution, target, self._loss)
        return value


def run_batch(
    model: nn.Module, example: Any, target: Any, loss: Loss | None, budget: Budget | None = None
) -> CapturedPass:
    """Capture one forward and backward pass. The model does not change."""
    target = _as_array(target)
    example, target = with_labels(model, *with_target(model, example, target, loss), loss)
    return with_input_gradients(
        partial(_run_batch, model, example, target, loss, budget or Budget())
    )


def _run_batch(
    model: nn.Module,
    example: Any,
    target: Any,
    loss: Loss | None,
    budget: Budget,
    prepare: Prepare,
) -> CapturedPass:
    modules = {path: row.module for path, _, row in walk(read(model))}
    model = unwrap(model)
    require_loss(loss)
    require_values(model)
    budget.require_rows(modules)
    _require_memory(model)
    capturer, objective = _Capturer(budget), _Objective(target, loss)
    with isolate(model, "all", example, loss if isinstance(loss, nn.Module) else None) as sandbox:
        again = partial(_again, ModelState(sandbox), model, call_arguments(example, model), budget)
        execution = run(
            sandbox, example, loss=objective, backward=True, prepare=prepare, observers=[capturer]
        )
    assert execution.loss is not None
    store = capturer.store
    return CapturedPass(
        {path: [each.record() for each in row] for path, row in store.recorders.items()},
        {
            path: Record(parameter.detach(), parameter.grad)
            for path, parameter in execution.parameters.items()
            if not nn.parameter.is_lazy(parameter)
        },
        capturer.input.record(),
        execution.loss.item(),
        objective.name,
        modules,
        capturer.listener.found,
        objective.aim,
        again,
        budget,
        tuple(path for path in modules if path in store.left_out),
    )


def require_values(model: nn.Module) -> None:
    if model_placement(model).device == torch.device("meta"):
        raise TableError("The model is on the meta device, so it has shapes but no values.")


def _require_memory(model: nn.Module) -> None:
    parameters = list(model.parameters())
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    for device in {parameter.device for parameter in parameters}:
        size = size_of(p for p in (*parameters, *trainable) if p.device == device)
        what = "The pass's own copy of the weights, with their gradients, needs"
        require_memory(size, device, what, "Freeze some rows, or look at a part of the model.")


def _again(
    state: ModelState, model: nn.Module, arguments: tuple[Any, Any], budget: Budget, loss: Loss
) -> CapturedPass:
    """Capture the same batch with another loss, on the model as it was at the first capture."""
    with state.restored():
        return run_batch(model, example_of(*arguments), None, loss, budget)


def _without_model(loss: Loss) -> CapturedPass:
    raise TableError("A copy of a capture has no model to run for a class's gradient.")


def _objective_info(
    value: Tensor, execution: Execution, target: Any, loss: Loss | None
) -> ObjectiveInfo:
    if target is not None or loss is None:
        is_loss = target is not None or own_loss(execution.output, execution.kwargs) is not None
        return ObjectiveInfo(target, False, -1 if is_loss else 0)
    # A function is a score, unless it ends in one of torch's losses.
    node = value.grad_fn
    while node and node.name().startswith(("Mean", "Sum")):
        node = node.next_functions[0][0]
    is_loss = node is not None and any(word in node.name() for word in ("Loss", "CrossEntropy"))
    return ObjectiveInfo(None, True, -1 if is_loss else 1)


def _as_array(target: Any) -> Any:
    """Labels are often a list, a list of lists or a column of a DataFrame."""
    if isinstance(target, pd.Series) or _is_numbers(target):
        with suppress(ValueError):  # Lists of different lengths are for the user's own loss.
            return np.asarray(target)
    return target


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(v, Number) or _is_numbers(v) for v in value)
