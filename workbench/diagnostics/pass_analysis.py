"""One forward and backward pass of a trial's first batch, with its autograd graph."""

import math
import warnings
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from workbench.diagnostics.evidence import OutputStats
from workbench.diagnostics.trial import Trial
from workbench.errors import TableError
from workbench.execution.autograd_graph import (
    Consumers,
    Node,
    NodeOwners,
    is_data_movement,
    producer_of,
)
from workbench.execution.feeding import with_rolled_targets
from workbench.execution.gradient_hooks import on_gradient
from workbench.execution.isolation import Sandbox
from workbench.execution.losses import prediction
from workbench.execution.observers import ModuleCall, Observer, Site
from workbench.execution.run import Prepare, run, with_input_gradients
from workbench.execution.statistics import norm
from workbench.model.devices import to_model_device
from workbench.model.nested import map_tensors, tensors_in


@dataclass
class PassAnalysis:
    """What one pass computed, and the questions that rules ask about it."""

    trial: Trial
    owners: NodeOwners = field(default_factory=NodeOwners)
    input: OutputStats = field(default_factory=lambda: OutputStats(""))
    # One for each call of a row, in the order in which the calls returned.
    outputs: list[OutputStats] = field(default_factory=list)
    # The copy's parameters by path, with their gradients.
    weights: dict[str, nn.Parameter] = field(default_factory=dict)
    # The warnings that the model and the loss gave.
    warnings_given: list[str] = field(default_factory=list)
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
    def call_counts(self) -> Counter[str]:
        return Counter(stats.path for stats in self.outputs)

    @property
    def last_layer(self) -> str | None:
        """The last row with weights that ran."""
        return next((stats.path for stats in reversed(self.outputs) if stats.has_weights), None)

    def is_removable(self, path: str) -> bool:
        """Whether a row has no weights or children and runs once, so a fix can remove it."""
        if not path or (module := self.trial.modules.get(path)) is None:
            return False
        return self.call_counts[path] == 1 and not (module._modules or list(module.parameters()))

    def producer(self, node: Node) -> Node:
        """The node that computed this node's values, looking past reshaping and dropout."""

        def is_transparent(node: Node) -> bool:
            module = self.trial.modules.get(self.owners.row_of(node) or "")
            return is_data_movement(node) or isinstance(module, nn.Dropout)

        return producer_of(node, is_transparent)

    def producing_row(self, output: Tensor) -> str:
        """The path of the row that computed a tensor's values."""
        return (output.grad_fn and self.owners.row_of(self.producer(output.grad_fn))) or ""

    def loss_at(
        self, values: Tensor, target: Any, of: Tensor | None = None
    ) -> tuple[float, Tensor] | None:
        """The loss and its gradient with `values` in place of the prediction or of `of`.

        It returns None if the loss rejects them.
        """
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
        """Whether the outputs suit their own targets far better than other samples' targets."""
        if self.target is None:
            return 0 <= self.loss.item() < 0.5 * self._own_loss_with_others_targets()
        if self.prediction is None or self.shuffled_target is None:
            return False
        loss, other = self.loss.item(), self.loss_at(self.prediction, self.shuffled_target)
        # Huge outputs that happen to follow the targets are still worse than none.
        with_zeros = other and self.loss_at(torch.zeros_like(self.prediction), self.target)
        return (
            other is not None
            and 0 <= loss < 0.5 * other[0]
            and not (with_zeros and with_zeros[0] < loss)
        )

    def _own_loss_with_others_targets(self) -> float:
        trial = self.trial
        if (inputs := with_rolled_targets(trial.model, *self.arguments)) is None:
            return math.nan
        try:
            with trial.copy() as sandbox:
                return trial.loss_on(None)(run(sandbox, inputs)).item()
        except Exception:  # A target may fit only its own sample, as a picture's mask does.
            return math.nan


def analyse_pass(trial: Trial, sandbox: Sandbox) -> PassAnalysis:
    """Run the first batch in a sandbox from `trial.copy()`."""
    return with_input_gradients(partial(_analyse_pass, trial, sandbox))


def _analyse_pass(trial: Trial, sandbox: Sandbox, prepare: Prepare) -> PassAnalysis:
    found, (example, target) = PassAnalysis(trial), trial.batches[0]
    trial.model.zero_grad()
    with warnings.catch_warnings(record=True, action="always") as caught, trial.seeded(0):
        execution = run(
            sandbox,
            example,
            loss=trial.loss_on(target),
            backward=True,
            prepare=prepare,
            observers=[found.owners, _OutputObserver(found)],
        )
    assert execution.loss is not None
    found.arguments, found.output, found.loss = (
        (execution.args, execution.kwargs),
        execution.output,
        execution.loss,
    )
    found.target, found.weights = to_model_device(target, trial.model), execution.parameters
    found.warnings_given = [str(warning.message) for warning in caught]
    return found


class _OutputObserver(Observer):
    """Measures the input and each call's output, and notes where a row cuts the graph."""

    def __init__(self, found: PassAnalysis) -> None:
        self._found = found
        self._inputs: dict[Site, list[Tensor]] = {}

    def enter(self, call: ModuleCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if call.caller is None:
            _measure(self._found.input, (args, kwargs))
        self._inputs[call.site] = [t for t in tensors_in((args, kwargs)) if t.requires_grad]

    def leave(self, call: ModuleCall, output: Any) -> None:
        stats = OutputStats(call.path, has_weights(call.module))
        self._found.outputs.append(stats)
        outputs, inputs = _measure(stats, output), self._inputs.pop(call.site)
        if inputs and outputs and not any(tensor.requires_grad for tensor in outputs):
            stats.cuts_graph, stats.only_cuts_graph = (
                True,
                torch.equal(inputs[0], outputs[0].to(inputs[0])),
            )


def has_weights(module: nn.Module) -> bool:
    own = any(parameter is not None for parameter in module._parameters.values())
    return own or "parametrizations" in module._modules


def _measure(stats: OutputStats, value: Any) -> list[Tensor]:
    def add(gradient: Tensor) -> None:
        stats.gradient_norm = math.hypot(stats.gradient_norm, norm(gradient))

    floats = [t for t in tensors_in(value) if t.is_floating_point() and t.numel()]
    if floats:
        stats.node, stats.rms = floats[0].grad_fn, norm(floats[0]) / math.sqrt(floats[0].numel())
    for tensor in floats:
        if tensor.grad_fn is not None:
            on_gradient(tensor, add)
    return floats
