"""One forward and backward pass of a trial's first batch, and all that the rules ask about it."""

import math
import warnings
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from workbench.diagnostics.magnitudes import norm
from workbench.diagnostics.trial import Trial
from workbench.errors import TableError
from workbench.execution.autograd_graph import (
    Consumers,
    Node,
    NodeOwners,
    is_data_movement,
    producer_of,
)
from workbench.execution.feeding import with_others_targets
from workbench.execution.gradient_hooks import on_gradient
from workbench.execution.isolation import Sandbox
from workbench.execution.losses import prediction
from workbench.execution.observers import ModuleCall, Observer, Site
from workbench.execution.run import Prepare, run, with_input_gradients
from workbench.model.devices import follow
from workbench.model.nested import map_tensors, tensors_in


@dataclass(eq=False)
class Seen:
    """One call of a row, or the input."""

    path: str
    has_weights: bool = False
    # What made its first output, if that has a gradient.
    node: Node = None
    # The root mean square of that output, and the norm of all its outputs' gradients.
    size: float = math.nan
    gradient: float = 0.0
    # Whether it takes a tensor that has a gradient and returns none; and the very same values.
    cuts: bool = False
    only_cuts: bool = False


@dataclass
class PassAnalysis:
    trial: Trial
    clock: NodeOwners = field(default_factory=NodeOwners)
    input: Seen = field(default_factory=lambda: Seen(""))
    # In the order in which they returned.
    calls: list[Seen] = field(default_factory=list)
    # The copy's parameters by path, with their gradients.
    weights: dict[str, nn.Parameter] = field(default_factory=dict)
    # What the model and the loss warned of.
    warned: list[str] = field(default_factory=list)
    arguments: tuple[Any, dict[str, Any]] = field(init=False)
    output: Any = None
    target: Any = None
    loss: Tensor = field(init=False)

    @cached_property
    def prediction(self) -> Tensor | None:
        floats = [t for t in tensors_in(self.output) if t.is_floating_point() and t.ndim]
        return prediction(self.output) if floats else None

    @cached_property
    def users(self) -> Consumers:
        return Consumers(self.loss.grad_fn)

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(seen.path for seen in self.calls)

    @property
    def last_layer(self) -> str | None:
        """The last row with weights that ran."""
        return next((seen.path for seen in reversed(self.calls) if seen.has_weights), None)

    def is_plain_step(self, path: str) -> bool:
        """Whether it is a row that has no weights or children and runs once, so it can go."""
        if not path or (module := self.trial.modules.get(path)) is None:
            return False
        return self.counts[path] == 1 and not (module._modules or list(module.parameters()))

    def maker(self, node: Node) -> Node:
        """The node that made this one's values, before any reshaping and dropout."""

        def is_passed(node: Node) -> bool:
            module = self.trial.modules.get(self.clock.row_of(node) or "")
            return is_data_movement(node) or isinstance(module, nn.Dropout)

        return producer_of(node, is_passed)

    def row_behind(self, output: Tensor) -> str:
        return (output.grad_fn and self.clock.row_of(self.maker(output.grad_fn))) or ""

    def loss_at(
        self, values: Tensor, target: Any, of: Tensor | None = None
    ) -> tuple[float, Tensor] | None:
        """The loss and its gradient, had the prediction, or the output `of`, had these values."""
        leaf, of = values.detach().clone().requires_grad_(), self.prediction if of is None else of
        output = map_tensors(lambda t: leaf * 1 if t is of else t.detach(), self.output)
        try:
            with self.trial.copy(), warnings.catch_warnings(action="ignore"):
                loss = self.trial.objective.judge(output, target, *self.arguments).loss
                return loss.item(), torch.autograd.grad(loss, leaf)[0]
        except (TableError, RuntimeError, AssertionError):
            return None

    @cached_property
    def shuffled_target(self) -> Tensor | None:
        if not (isinstance(self.target, Tensor) and self.target.ndim):
            return None
        shuffled = self.target.roll(1, 0)
        return None if torch.equal(shuffled, self.target) else shuffled

    @cached_property
    def is_trained(self) -> bool:
        """Whether its outputs suit their own targets far better than other samples'."""
        if self.target is None:
            return 0 <= self.loss.item() < 0.5 * self._own_loss_with_others_targets()
        if self.prediction is None or self.shuffled_target is None:
            return False
        loss, other = self.loss.item(), self.loss_at(self.prediction, self.shuffled_target)
        # Huge outputs that happen to follow the targets are still worse than none.
        blank = other and self.loss_at(torch.zeros_like(self.prediction), self.target)
        return other is not None and 0 <= loss < 0.5 * other[0] and not (blank and blank[0] < loss)

    def _own_loss_with_others_targets(self) -> float:
        trial = self.trial
        if (inputs := with_others_targets(trial.model, *self.arguments)) is None:
            return math.nan
        try:
            with trial.copy() as sandbox:
                return trial.loss_on(None)(run(sandbox, inputs)).item()
        except Exception:  # A target may fit only its own sample, as a picture's mask does.
            return math.nan


def examine(trial: Trial, sandbox: Sandbox) -> PassAnalysis:
    """`sandbox` is from `trial.copy()`."""
    return with_input_gradients(partial(_examine, trial, sandbox))


def _examine(trial: Trial, sandbox: Sandbox, prepare: Prepare) -> PassAnalysis:
    found, (example, target) = PassAnalysis(trial), trial.batches[0]
    trial.model.zero_grad()
    with warnings.catch_warnings(record=True, action="always") as caught, trial.seeded(0):
        done = run(
            sandbox,
            example,
            loss=trial.loss_on(target),
            backward=True,
            prepare=prepare,
            observers=[found.clock, _Examiner(found)],
        )
    assert done.loss is not None
    found.arguments, found.output, found.loss = (done.args, done.kwargs), done.output, done.loss
    found.target, found.weights = follow(target, trial.model), done.parameters
    found.warned = [str(warning.message) for warning in caught]
    return found


class _Examiner(Observer):
    """Measures the input and each call's output, and notes where a row cuts the graph."""

    def __init__(self, found: PassAnalysis) -> None:
        self._found = found
        self._inputs: dict[Site, list[Tensor]] = {}

    def enter(self, call: ModuleCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if call.caller is None:
            _measure(self._found.input, (args, kwargs))
        self._inputs[call.site] = [t for t in tensors_in((args, kwargs)) if t.requires_grad]

    def leave(self, call: ModuleCall, output: Any) -> None:
        seen = Seen(call.path, has_weights(call.module))
        self._found.calls.append(seen)
        outputs, inputs = _measure(seen, output), self._inputs.pop(call.site)
        if inputs and outputs and not any(tensor.requires_grad for tensor in outputs):
            seen.cuts, seen.only_cuts = True, torch.equal(inputs[0], outputs[0].to(inputs[0]))


def has_weights(module: nn.Module) -> bool:
    own = any(parameter is not None for parameter in module._parameters.values())
    return own or "parametrizations" in module._modules


def _measure(seen: Seen, value: Any) -> list[Tensor]:
    def add(gradient: Tensor) -> None:
        seen.gradient = math.hypot(seen.gradient, norm(gradient))

    floats = [t for t in tensors_in(value) if t.is_floating_point() and t.numel()]
    if floats:
        seen.node, seen.size = floats[0].grad_fn, norm(floats[0]) / math.sqrt(floats[0].numel())
    for tensor in floats:
        if tensor.grad_fn is not None:
            on_gradient(tensor, add)
    return floats
