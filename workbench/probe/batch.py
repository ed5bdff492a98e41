"""One forward and backward pass, with every row's output and its gradient."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from numbers import Number
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from workbench.catalog.memory import require_room, size_of
from workbench.engine.arguments import example_of
from workbench.engine.calls import CallTracker, module_paths
from workbench.engine.devices import call_arguments, follow, model_placement
from workbench.engine.mismatch import run_or_refuse
from workbench.engine.nested import differentiable, map_tensors
from workbench.engine.read import read, unwrap
from workbench.engine.sandbox import sandbox
from workbench.probe import graph
from workbench.probe.attention import Attention
from workbench.probe.feeding import with_target
from workbench.probe.keeper import Budget, Keeper, Record, Tap
from workbench.probe.listener import AttentionListener
from workbench.probe.losses import Loss, compute_loss, own_loss, require_loss
from workbench.probe.moment import Moment
from workbench.probe.stats import Summary
from workbench.rows.errors import TableError, first_line
from workbench.rows.row import walk

Result = TypeVar("Result")


class Aim(NamedTuple):
    """What the objective of a pass was meant to do."""

    target: Any
    # Whether it was a function of the output alone.
    is_function: bool
    # 1 for a score, where higher is better, -1 for a loss, and 0 for a random weighting.
    sign: int


@dataclass(frozen=True)
class Pass:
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
    aim: Aim
    # The same pass, on the model as it was then, with a function of the output as its loss.
    again: Callable[[Loss], "Pass"]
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


def with_input_gradients(work: Callable[[Callable[[Tensor], Tensor]], Result]) -> Result:
    """Gives `work` what makes an input differentiable or, if the model objects, what does not."""
    try:
        return work(differentiable)
    except TableError as error:
        if "requires_grad" not in error.cause.replace(" ", "_"):
            raise
    return work(lambda tensor: tensor)


def run_batch(
    model: nn.Module, example: Any, target: Any, loss: Loss | None, budget: Budget | None = None
) -> Pass:
    example, target = with_target(model, example, target, loss)
    return with_input_gradients(
        partial(_run_batch, model, example, target, loss, budget or Budget())
    )


def _run_batch(
    model: nn.Module,
    example: Any,
    target: Any,
    loss: Loss | None,
    budget: Budget,
    free: Callable[[Tensor], Tensor],
) -> Pass:
    modules = {path: row.module for path, _, row in walk(read(model))}
    model = unwrap(model)
    require_loss(loss)
    require_values(model)
    budget.require_rows(modules)
    _require_room(model)
    keeper = Keeper(budget)
    owners = [model, loss] if isinstance(loss, nn.Module) else [model]

    with (
        sandbox([part for owner in owners for part in owner.modules()], "copy"),
        torch.enable_grad(),
    ):
        again = partial(
            _again, Moment([*model.modules()]), model, call_arguments(example, model), budget
        )
        args, kwargs = map_tensors(free, call_arguments(example, model))
        source = Tap(args[0] if len(args) == 1 and not kwargs else example_of(args, kwargs))
        tracker = CallTracker(
            module_paths(model), lambda call, output: keeper.add(call.path, output, listener.found)
        )
        with AttentionListener(tracker.stack) as listener:
            output = run_or_refuse(tracker, args, kwargs)
        target = follow(_as_array(target), model)
        value, objective = compute_loss(output, target, loss)
        aim = _aim(value, output, target, loss)
        backward(value, {id(parameter) for parameter in model.parameters()})
        weights = {
            path: Record(parameter.detach(), parameter.grad)
            for path, parameter in model.named_parameters()
            if not nn.parameter.is_lazy(parameter)
        }
    calls = {path: [tap.record() for tap in row] for path, row in keeper.taps.items()}
    return Pass(
        calls,
        weights,
        source.record(),
        value.item(),
        objective,
        modules,
        listener.found,
        aim,
        again,
        budget,
        tuple(path for path in modules if path in keeper.left_out),
    )


def require_values(model: nn.Module) -> None:
    if model_placement(model).device == torch.device("meta"):
        raise TableError("The model is on the meta device, so it has shapes but no values.")


def _require_room(model: nn.Module) -> None:
    parameters = list(model.parameters())
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    for device in {parameter.device for parameter in parameters}:
        size = size_of(p for p in (*parameters, *trainable) if p.device == device)
        what = "The pass's own copy of the weights, with their gradients, needs"
        require_room(size, device, what, "Freeze some rows, or look at a part of the model.")


def _again(
    moment: Moment, model: nn.Module, arguments: tuple[Any, Any], budget: Budget, loss: Loss
) -> Pass:
    with moment.revisited():
        return run_batch(model, example_of(*arguments), None, loss, budget)


def _without_model(loss: Loss) -> Pass:
    raise TableError("A copy of a capture has no model to run for a class's gradient.")


def _aim(value: Tensor, output: Any, target: Any, loss: Loss | None) -> Aim:
    if target is not None or loss is None:
        is_loss = target is not None or own_loss(output) is not None
        return Aim(target, False, -1 if is_loss else 0)
    # A function is a score, unless it ends in one of torch's losses.
    node = value.grad_fn
    while node and node.name().startswith(("Mean", "Sum")):
        node = node.next_functions[0][0]
    is_loss = node is not None and any(word in node.name() for word in ("Loss", "CrossEntropy"))
    return Aim(None, True, -1 if is_loss else 1)


def backward(loss: Tensor, own: set[int]) -> None:
    """Fill in the `.grad` of the parameters whose ids are `own`, and of no other tensor.

    `backward(inputs=...)` would do that, but reentrant checkpoints refuse it.
    """
    if not loss.requires_grad:
        return
    before = [(leaf, leaf.grad) for leaf in _leaves(loss) if id(leaf) not in own]
    for leaf, _ in before:
        leaf.grad = None
    try:
        loss.backward()
    except RuntimeError as error:
        raise TableError(f"The backward pass fails: {first_line(error)}") from error
    finally:
        for leaf, gradient in before:
            leaf.grad = gradient


def _leaves(loss: Tensor) -> Iterator[Tensor]:
    return (node.variable for node in graph.walk(loss.grad_fn) if hasattr(node, "variable"))


def _as_array(target: Any) -> Any:
    """Labels are often a list or a column of a DataFrame."""
    numbers = isinstance(target, list) and all(isinstance(item, Number) for item in target)
    return np.asarray(target) if numbers or isinstance(target, pd.Series) else target
