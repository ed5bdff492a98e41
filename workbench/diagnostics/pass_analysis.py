"""One forward and backward pass of a trial's first batch, with its autograd graph."""

import math
import warnings
from collections import Counter
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from workbench.diagnostics.evidence import OutputStats
from workbench.diagnostics.finding import Finding
from workbench.diagnostics.torch_calls import LossCall, TorchCalls
from workbench.diagnostics.trial import Trial
from workbench.errors import TableError
from workbench.execution import autograd_graph as graph
from workbench.execution.feeding import with_rolled_targets
from workbench.execution.gradient_hooks import on_gradient
from workbench.execution.isolation import Sandbox
from workbench.execution.losses import prediction
from workbench.execution.observers import Observer, RowCall, Site
from workbench.execution.operations import Operation
from workbench.execution.run import Prepare, run, with_input_gradients
from workbench.execution.statistics import norm, rms
from workbench.execution.supervision import Supervision, target_in
from workbench.library_errors import broadcast_shapes_in
from workbench.memory import is_out_of_memory
from workbench.model.devices import to_model_device
from workbench.model.nested import map_tensors, tensors_in


class PassAnalysis:
    """Runs the pass, and answers the questions that rules ask about it."""

    def __init__(self, trial: Trial, sandbox: Sandbox, prepare: Prepare) -> None:
        self.trial, self.modules, self.owners = trial, trial.modules, graph.NodeOwners()
        (example, target), measured = trial.batches[0], _OutputObserver()
        self.calls = TorchCalls()
        self.training_rows = {path for path, module in trial.rows if module.training}
        loss, observers = trial.loss_on(target), [self.owners, measured, self.calls]
        trial.model.zero_grad()
        trial.seed(0)
        with warnings.catch_warnings(record=True, action="always") as caught:
            done = run(
                sandbox,
                example,
                loss=loss,
                backward=True,
                prepare=prepare,
                observers=observers,
                operations=trial.operations,
            )
        assert done.loss is not None
        self.arguments, self.output, self.loss = (done.args, done.kwargs), done.output, done.loss
        self._given = to_model_device(target, trial.model)
        self.target = target_in(self._given)
        # The input, and an output for each call of a row, in the order in which they returned.
        self.input, self.outputs = measured.input, measured.outputs
        # Each operation that cuts the graph, with the autograd nodes of what it was given.
        self.cuts = measured.cuts
        self.call_counts = Counter(stats.path for stats in self.outputs) + measured.operations
        # The last row with weights that ran.
        self.last_layer = next((s.path for s in reversed(self.outputs) if s.has_weights), None)
        # The copy's parameters by path, with their gradients.
        self.weights = done.parameters
        # The shapes of an output and a target, for each time that torch warned of broadcasting.
        self.broadcasts = [*filter(None, (broadcast_shapes_in(each.message) for each in caught))]

    @cached_property
    def prediction(self) -> Tensor | None:
        floats = [t for t in tensors_in(self.output) if t.is_floating_point() and t.ndim]
        return prediction(self.output) if floats else None

    @cached_property
    def consumers(self) -> graph.Consumers:
        return graph.Consumers(self.loss.grad_fn)

    def is_removable(self, path: str) -> bool:
        """Whether a row has no weights or children and runs once, so a fix can remove it."""
        if not path or (module := self.modules.get(path)) is None:
            return False
        return self.call_counts[path] == 1 and not (module._modules or list(module.parameters()))

    @cached_property
    def nodes(self) -> set[graph.Node]:
        """The autograd nodes that the loss depends on."""
        return set(graph.walk(self.loss.grad_fn))

    @cached_property
    def last_nodes(self) -> list[graph.Node]:
        """Those from the loss back to the last weights."""
        return list(graph.nodes_after_last_weights(self.loss.grad_fn))

    @cached_property
    def losses(self) -> list[LossCall]:
        """The calls of torch's losses that the loss is made of, in the model or after it."""
        return [loss for loss in self.calls.losses if loss.call.node in self.nodes]

    def has_weights(self, node: graph.Node) -> bool:
        """Whether a node's values depend on a trainable parameter."""
        return any(map(graph.weights_of, graph.walk(node)))

    def is_learned(self, tensor: Tensor) -> bool:
        return self.has_weights(tensor.grad_fn)

    def is_transparent(self, node: graph.Node) -> bool:
        """Whether a node only moves values about, or drops some."""
        if graph.is_data_movement(node):
            return True
        call = self.calls.call_of(node) if graph.sources(node) else None
        return call is not None and "dropout" in call.name

    def producer(self, node: graph.Node) -> graph.Node:
        """The node that computed this node's values, looking past reshaping and dropout."""
        return graph.producer_of(node, self.is_transparent)

    def located(self, finding: Finding, node: graph.Node) -> Finding:
        """The finding with the operation, or else the user's line, that made a node."""
        if node is not None and (operation := self.owners.operation_of(node)):
            return finding.at(operation)
        call = None if node is None else self.calls.call_of(node)
        # A row of torch's has no line of the user's, but the loss that it does not suit has.
        if self.losses and not (call and call.caller and call.row is None):
            call = self.losses[0].call
        return finding.see(call.place if call else None)

    def producing_row(self, output: Tensor) -> str:
        """The path of the row that computed a tensor's values."""
        return (output.grad_fn and self.owners.row_of(self.producer(output.grad_fn))) or ""

    def producing_operation(self, output: Tensor | None) -> Operation | None:
        node = None if output is None else output.grad_fn
        return self.owners.operation_of(self.producer(node)) if node else None

    def loss_at(
        self, values: Tensor, target: Any, of: Tensor | None = None
    ) -> tuple[float, Tensor] | None:
        """The loss and its gradient with `values` in place of the prediction or of `of`.

        It returns None if the loss rejects them.
        """
        leaf, of = values.detach().clone().requires_grad_(), self.prediction if of is None else of
        output = map_tensors(lambda t: leaf * 1 if t is of else t.detach(), self.output)
        if isinstance(self._given, Supervision):
            target = replace(self._given, target=target)
        try:
            with self.trial.copy(), warnings.catch_warnings(action="ignore"):
                loss = self.trial.objective.judge(output, target, *self.arguments).loss
                return loss.item(), torch.autograd.grad(loss, leaf)[0]
        except (TableError, RuntimeError, AssertionError) as error:
            if is_out_of_memory(error):
                raise
            return None

    @cached_property
    def is_trained(self) -> bool:
        """Whether the outputs suit their own targets far better than other samples' targets."""
        loss, values, target = self.loss.item(), self.prediction, self.target
        if target is None:
            return 0 <= loss < 0.5 * self._own_loss_with_others_targets()
        if values is None or not (isinstance(target, Tensor) and target.ndim):
            return False
        if not ((other := self.loss_at(values, target.roll(1, 0))) and 0 <= loss < 0.5 * other[0]):
            return False
        # Huge outputs that happen to follow the targets are still worse than none.
        with_zeros = self.loss_at(torch.zeros_like(values), target)
        return not (with_zeros and with_zeros[0] < loss)

    def _own_loss_with_others_targets(self) -> float:
        trial = self.trial
        if (inputs := with_rolled_targets(trial.model, *self.arguments)) is None:
            return math.nan
        try:
            with trial.copy() as sandbox:
                return trial.loss_on(None)(run(sandbox, inputs)).item()
        except Exception as error:  # A target may fit only its own sample, as a mask does.
            if is_out_of_memory(error):
                raise
            return math.nan


def analyse_pass(trial: Trial, sandbox: Sandbox) -> PassAnalysis:
    """Run the first batch in a sandbox from `trial.copy()`."""
    return with_input_gradients(partial(PassAnalysis, trial, sandbox))


class _OutputObserver(Observer):
    """Measures the input and each call's output, and notes where a row cuts the graph."""

    def __init__(self) -> None:
        self.input, self.outputs = OutputStats(""), list[OutputStats]()
        self.cuts: list[tuple[Operation, list[graph.Node]]] = []
        self.operations: Counter[str] = Counter()
        self._inputs: dict[Site, list[Tensor]] = {}

    def enter(self, call: RowCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if call.caller is None:
            _measure(self.input, (args, kwargs))
        self._inputs[call.site] = [t for t in tensors_in((args, kwargs)) if t.requires_grad]

    def leave(self, call: RowCall, output: Any) -> None:
        if call.operation:
            self.operations[call.path] += 1
            nodes = [tensor.grad_fn for tensor in self._inputs.pop(call.site) if tensor.grad_fn]
            is_shaped_only = call.operation.name.endswith("_like") or "new_" in call.operation.name
            if nodes and not (is_shaped_only or any(t.requires_grad for t in tensors_in(output))):
                self.cuts.append((call.operation, nodes))
            return
        self.outputs.append(stats := OutputStats(call.path, has_weights(call.module)))
        outputs, inputs = _measure(stats, output), self._inputs.pop(call.site)
        if inputs and outputs and not any(tensor.requires_grad for tensor in outputs):
            stats.cuts_graph = True
            stats.only_cuts_graph = torch.equal(inputs[0], outputs[0].to(inputs[0]))


def has_weights(module: nn.Module) -> bool:
    own = any(parameter is not None for parameter in module._parameters.values())
    return own or "parametrizations" in module._modules


def copy_of_first_floats(value: Any) -> Tensor | None:
    """A copy of the value's first dense floating-point tensor that has an axis and some values."""
    found = (t for t in tensors_in(value) if t.is_floating_point() and t.ndim and t.numel())
    return next((t.detach().clone() for t in found if not (t.is_nested or t.is_sparse)), None)


def _measure(stats: OutputStats, value: Any) -> list[Tensor]:
    def add(gradient: Tensor) -> None:
        stats.gradient_norm = math.hypot(stats.gradient_norm, norm(gradient))

    floats = [t for t in tensors_in(value) if t.is_floating_point() and t.numel()]
    if floats:
        stats.node, stats.rms = floats[0].grad_fn, rms(floats[0])
    for tensor in floats:
        if tensor.grad_fn is not None:
            on_gradient(tensor, add)
    return floats
