"""One forward and backward pass, with every row's output and its gradient."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from numbers import Number
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from workbench.analysis.activation_store import ActivationStore, Budget, Record, TensorRecorder
from workbench.analysis.attention.listener import AttentionListener
from workbench.analysis.attention.weights import Attention
from workbench.analysis.checkpointing import non_reentrant_checkpoints
from workbench.analysis.model_state import ModelState
from workbench.analysis.trace import paths_in, trace
from workbench.errors import TableError
from workbench.execution.autograd_graph import named, producer_of
from workbench.execution.feeding import with_target
from workbench.execution.isolation import isolate
from workbench.execution.losses import Loss, compute_loss, own_loss, require_loss
from workbench.execution.observers import Execution, Observer, RowCall
from workbench.execution.operations import OperationNames
from workbench.execution.run import Prepare, run, with_input_gradients
from workbench.execution.statistics import Summary
from workbench.execution.tokens import with_labels
from workbench.memory import require_memory, size_of
from workbench.model.arguments import example_of
from workbench.model.devices import call_arguments, model_placement, to_model_device
from workbench.model.read import read, unwrap
from workbench.rows.patterns import names_operations
from workbench.rows.row import walk

# What the differentiated scalar is, which tells Grad-CAM what a map is evidence for: a loss against
# targets, a function of the output alone that is a loss or a score, or a random weighting.
Meaning = Literal["loss", "loss of the output", "score", "random"]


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
    # What the table's module column said of each row, and the name of each operation.
    modules: dict[str, str]
    attentions: list[Attention]
    target: Any
    meaning: Meaning
    # The same pass, on the model as it was then, with a function of the output as its loss.
    rerun: Callable[[Loss], "CapturedPass"]
    budget: Budget
    # The rows whose records have only figures.
    left_out: tuple[str, ...]
    # Grad-CAM's maps before their ReLU, by sample and class, and then by row and call.
    class_maps: dict[tuple[int, int], dict[Any, Tensor | None]] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle or a copy does not take the model along."""
        return vars(self) | {"rerun": _without_model}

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
    # What to call the loss, and what it means.
    objective: str
    meaning: Meaning

    def __init__(self, target: Any, loss: Loss | None, budget: Budget) -> None:
        self.target, self._loss, self.store = target, loss, ActivationStore(budget)
        self.operations: dict[str, str] = {}

    @contextmanager
    def around_forward(self, execution: Execution) -> Iterator[None]:
        args, kwargs = execution.args, execution.kwargs
        is_single = len(args) == 1 and not kwargs
        self.input = TensorRecorder(args[0] if is_single else example_of(args, kwargs))
        self.listener = AttentionListener(execution.stack)
        with non_reentrant_checkpoints(), self.listener:
            yield

    def enter(self, call: RowCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.store.hook_late_gradients()

    def leave(self, call: RowCall, output: Any) -> None:
        self.store.hook_late_gradients()
        if call.operation:
            self.operations[call.path] = call.operation.name
        self.store.add(call.path, output, self.listener.found)

    def loss(self, execution: Execution) -> Tensor:
        if isinstance(self._loss, nn.Module):
            self._loss.to(model_placement(execution.model).device)
        self.target = to_model_device(self.target, execution.model)
        output, inputs = execution.output, execution.kwargs
        value, self.objective = compute_loss(output, self.target, self._loss, inputs=inputs)
        if self.target is None and self._loss is not None:
            self.meaning = "loss of the output" if _ends_in_a_loss(value) else "score"
        else:
            is_loss = self.target is not None or own_loss(output, inputs) is not None
            self.meaning = "loss" if is_loss else "random"
        return value


def run_batch(
    model: nn.Module,
    example: Any,
    target: Any,
    loss: Loss | None,
    budget: Budget | None = None,
    operations: OperationNames | None = None,
) -> CapturedPass:
    """Capture one forward and backward pass. The model does not change. See `run` for the rest."""
    modules = {path: row.module for path, _, row in walk(read(model))}
    example, target = with_target(model, example, _as_array(target), loss)
    example, target = with_labels(model, example, target, loss)
    model, budget = unwrap(model), budget or Budget()
    require_loss(loss)
    require_values(model)
    if operations is None and names_operations(budget.keep, modules):
        operations = OperationNames()
    with_operations = cache(partial(trace, model, example, operations=operations))
    if operations is not None and not operations.by_path:
        with_operations()  # A forward may branch on autograd, and the paths must be `shapes`' own.
    budget = replace(budget, keep=frozenset(paths_in(model, budget.keep, with_operations)))
    _require_memory(model)
    loss_module = loss if isinstance(loss, nn.Module) else None

    def capture(prepare: Prepare) -> CapturedPass:
        seen = _Capturer(target, loss, budget)
        with isolate(model, "all", example, loss_module) as sandbox:
            state, arguments = ModelState(sandbox), call_arguments(example, model)
            done = run(
                sandbox,
                example,
                loss=seen.loss,
                backward=True,
                prepare=prepare,
                observers=[seen],
                operations=operations,
            )
        assert done.loss is not None
        rows = modules | seen.operations
        weights = {path: p for path, p in done.parameters.items() if not nn.parameter.is_lazy(p)}
        return CapturedPass(
            {path: [each.record() for each in row] for path, row in seen.store.recorders.items()},
            {path: Record(weight.detach(), weight.grad) for path, weight in weights.items()},
            seen.input.record(),
            done.loss.item(),
            seen.objective,
            rows,
            seen.listener.found,
            seen.target,
            seen.meaning,
            partial(_rerun, state, model, example_of(*arguments), budget, operations),
            budget,
            tuple(path for path in rows if path in seen.store.left_out),
        )

    return with_input_gradients(capture)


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


def _rerun(
    state: ModelState,
    model: nn.Module,
    batch: Any,
    budget: Budget,
    operations: OperationNames | None,
    loss: Loss,
) -> CapturedPass:
    """Capture the same batch with another loss, on the model as it was at the first capture."""
    with state.restored():
        return run_batch(model, batch, None, loss, budget, operations)


def _without_model(loss: Loss) -> CapturedPass:
    raise TableError("A copy of a capture has no model to run for a class's gradient.")


def _ends_in_a_loss(value: Tensor) -> bool:
    node = producer_of(value.grad_fn, named("Mean", "Sum"))
    return node is not None and any(word in node.name() for word in ("Loss", "CrossEntropy"))


def _as_array(target: Any) -> Any:
    """Labels are often a list, a list of lists or a column of a DataFrame."""
    if isinstance(target, pd.Series) or _is_numbers(target):
        with suppress(ValueError):  # Lists of different lengths are for the user's own loss.
            return np.asarray(target)
    return target


def _is_numbers(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(v, Number) or _is_numbers(v) for v in value)
