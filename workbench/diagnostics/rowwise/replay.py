"""Runs a row's own code as a function of tensors, so that no row is blamed for another's fault.

The rows that it calls do not run. What they returned when they were recorded is among its inputs,
and what it passes to them is among its outputs.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workbench.catalog.onnx.operator import Operator
from workbench.diagnostics.rowwise.recording import OBJECT_DEPTH, RecordedCall
from workbench.errors import describe_row
from workbench.execution.observers import ModuleCall, Observer
from workbench.execution.run import backpropagate, call_part
from workbench.execution.seeds import seeded
from workbench.model.nested import is_real_or_complex, map_tensors

# By the recorded tensor that each stands for.
Values = Mapping[Tensor, Tensor]
# Gives the weights of the outputs in the sum that is differentiated.
OutputWeights = Callable[[list[Tensor]], Sequence[Tensor]]


class NotSeparable(Exception):
    """The row's own code cannot run without the rows that it calls."""


class Result(NamedTuple):
    """The outputs and gradients of one replay, and its side effects."""

    outputs: list[Tensor]
    # Zeros where none arrived.
    gradients: dict[Tensor, Tensor]
    is_random: bool
    writes_weights: bool


class Replay:
    """One recorded call of a row, which can be run again with other values for its tensors."""

    def __init__(self, recorded: RecordedCall, *, whole: bool = False) -> None:
        """With `whole`, the rows that it calls run too."""
        self.recorded, self._callees = recorded, [] if whole else recorded.callees
        self._parts = [recorded, *recorded.descendants()] if whole else [recorded]
        self._own_tensors = {
            tensor: name for part in self._parts for tensor, name in part.own_tensors.items()
        }
        # All that it reads, with words for each.
        self.names = dict.fromkeys(_tensors(recorded.arguments), "its input")
        for callee in self._callees:
            name = f"the output of {describe_row(callee.path)}"
            self.names = dict.fromkeys(_tensors(callee.output), name) | self.names
        self.names |= self._own_tensors
        self.values = {tensor: tensor.detach() for tensor in self.names}
        row, args = recorded.module, recorded.arguments[0]
        fixed = set(_tensors(row.settings_among(args) if isinstance(row, Operator) else ()))
        self.variables = [t for t in self.names if t.requires_grad and t not in fixed]

    @property
    def modules(self) -> list[nn.Module]:
        return [part.module for part in self._parts]

    def is_from_callee(self, tensor: Tensor) -> bool:
        return any(t is tensor for callee in self._callees for t in _tensors(callee.output))

    def run(
        self, values: Values, weigh: OutputWeights | None = None, *, deterministic: bool = False
    ) -> Result:
        """Run with the same random draws each time or, if `deterministic`, without dropout."""
        devices = {value.device for value in values.values()}
        with self._with_values(values, deterministic), seeded(0, devices):
            leaves = {
                t: t if t in self._own_tensors else value.detach().requires_grad_(t.requires_grad)
                for t, value in values.items()
            }
            state = torch.get_rng_state()
            outputs = self._forward(leaves)
            is_random = not torch.equal(state, torch.get_rng_state())
            weights = (t for t in self._own_tensors if isinstance(t, nn.Parameter))
            writes = any(not t.isclose(values[t], 0, 0, equal_nan=True).all() for t in weights)
            found = [output.detach() for output in outputs]
            gradients = self._backward(outputs, weigh(found), leaves) if weigh else {}
        return Result(found, gradients, is_random, writes)

    @contextmanager
    def _with_values(self, values: Values, deterministic: bool) -> Iterator[None]:
        try:
            for part in reversed(self._parts):
                part.snapshot.restore()
                _fix_randomness(part.module, deterministic)
            for tensor in self._own_tensors:
                tensor.data = values[tensor].clone()
            yield
        finally:
            for tensor in self._own_tensors:
                tensor.grad, tensor.data = None, self.values[tensor]

    def _forward(self, leaves: Values) -> list[Tensor]:
        # The clones are no leaves, so the code may change them in place.
        given = {tensor: leaf.clone() for tensor, leaf in leaves.items() if tensor is not leaf}
        rows = {part.module: part.path for part in (self.recorded, *self._callees)}
        output = call_part(
            [(path, module) for module, path in rows.items()],
            map_tensors(given.__getitem__, self.recorded.arguments, OBJECT_DEPTH),
            [callees := _RecordedCallees(self._callees, given)],
        )
        if self._callees and len(_tensors(output)) != len(_tensors(self.recorded.output)):
            raise NotSeparable("It gathers its output with hooks.")
        return callees.inputs + _copies(output)

    def _backward(
        self, outputs: list[Tensor], weights: Sequence[Tensor], leaves: Values
    ) -> dict[Tensor, Tensor]:
        pairs = zip(outputs, weights, strict=True)
        terms = [(output * weight).sum().cpu() for output, weight in pairs if output.requires_grad]
        with ExitStack() as stack:
            for callee in self._callees:
                stack.enter_context(callee.module.register_forward_pre_hook(_refuse_call))
            total = sum(terms, torch.zeros((), device="cpu"))
            backpropagate(total, self.recorded.sandbox, *leaves.values())
        found = {tensor: leaves[tensor].grad for tensor in self.variables}
        return {
            tensor: torch.zeros_like(leaves[tensor]) if gradient is None else gradient.to_dense()
            for tensor, gradient in found.items()
        }


class _RecordedCallees(Observer):
    """Gives what the called rows once returned without running them, and keeps their inputs."""

    def __init__(self, callees: Sequence[RecordedCall], given: Values) -> None:
        self.inputs: list[Tensor] = []
        self._waiting, self._given = list(reversed(callees)), given

    def enter(self, call: ModuleCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if call.caller is None:
            return None
        if not self._waiting or (callee := self._waiting.pop()).module is not call.module:
            raise NotSeparable("It calls other rows each time.")
        if torch.is_grad_enabled():
            self.inputs += _copies((args, kwargs))
        return map_tensors(lambda tensor: self._given[tensor].clone(), callee.output, OBJECT_DEPTH)


def _refuse_call(*_: Any) -> None:
    raise NotSeparable("It calls its rows again on the way back, as a checkpoint does.")


def _fix_randomness(module: nn.Module, deterministic: bool) -> None:
    if deterministic and isinstance(module, nn.RNNBase):
        module.dropout = 0.0  # cuDNN has no backward in eval mode.
    # A spectral norm's power iteration is meant to stay out of the gradient.
    elif deterministic or module._buffers.keys() & {"_u", "weight_u"}:
        module.training = False


def _tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, value, OBJECT_DEPTH)
    return found


def _copies(value: Any) -> list[Tensor]:
    return [real(t.to_dense()).clone() for t in _tensors(value) if is_real_or_complex(t)]


def real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
