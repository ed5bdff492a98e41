"""Finds an input that is far from unit scale when it reaches the first layer."""

import math
import re
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.diagnostics.activations import measure_activations
from workbench.diagnostics.masks import MASKED
from workbench.diagnostics.pass_analysis import PassAnalysis, has_weights
from workbench.diagnostics.trial import Trial, forward
from workbench.execution import autograd_graph as graph
from workbench.execution.observers import ModuleCall, Observer
from workbench.execution.statistics import norm
from workbench.model.devices import as_tensors
from workbench.model.nested import map_tensors, tensors_in

# The root mean square above which an input is large, and above which the first layer's output is.
_LARGE, _LARGE_OUTPUT = 15.0, 8.0
# An input, or the first layer's output, is small if no value differs more between samples.
_SMALL = 0.02
# A norm that comes after these operations still removes the scale.
_KEEP_SCALE = re.compile("Relu|Pool")


class BadInput(NamedTuple):
    """An input far from unit scale, and the first row with weights that gets it."""

    path: str
    values: Tensor
    is_large: bool
    # The size of the row's output or, for a small input, how much that differs between samples.
    response: float


def find_bad_input(analysis: PassAnalysis) -> BadInput | None:
    """The input that harms the first layer by its scale, unless a norm makes up for that."""
    trial, observer = analysis.trial, _FirstLayerObserver()
    example = trial.batches[0][0]
    if not any(map(_is_off_scale, tensors_in(as_tensors(example)))) or analysis.is_trained:
        return None
    with trial.copy() as sandbox:
        forward(sandbox, example, observer)
    if observer.found is None:
        return None
    path, x, output = observer.found
    node = next(stats.node for stats in analysis.outputs if stats.path == path)
    users = analysis.users.of(
        node, lambda user: graph.is_data_movement(user) or bool(_KEEP_SCALE.search(user.name()))
    )
    is_large = _rms(x) > _LARGE
    if users and all(("Norm" if is_large else "BatchNorm") in user.name() for user in users):
        return None
    if not is_large:
        return BadInput(path, x, False, _variation(output)) if _variation(output) < _SMALL else None
    # A recurrent layer's output is bounded, so the scale shows only at its gates.
    gates = (inputs.rms for inputs in measure_activations(trial) if inputs.path == path)
    size = max([_rms(output), *gates])
    return BadInput(path, x, True, size) if size > _LARGE_OUTPUT else None


def standardised(trial: Trial) -> Trial:
    """The trial with such inputs standardised, so that other faults show by themselves."""
    first = tensors_in(as_tensors(trial.batches[0][0]))
    known = [mean_and_std(x) if _is_off_scale(x) else None for x in first]

    def standardise(example: Any) -> Any:
        each = iter(known)
        return map_tensors(
            lambda x: (x - s[0]) / s[1] if (s := next(each, None)) else x, as_tensors(example)
        )

    return replace(trial, batches=[(standardise(x), target) for x, target in trial.batches])


class _FirstLayerObserver(Observer):
    """Finds the first row with weights that gets an input far from unit scale."""

    def __init__(self) -> None:
        # Its path, that input and its output.
        self.found: tuple[str, Tensor, Tensor] | None = None
        self._inputs: dict[str, list[Tensor]] = {}

    def enter(self, call: ModuleCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        is_candidate = has_weights(call.module) and not self.found
        inputs = tensors_in((args, kwargs))[:1] if is_candidate else []
        self._inputs[call.path] = [x.detach().float().clone() for x in inputs if _is_off_scale(x)]

    def leave(self, call: ModuleCall, output: Any) -> None:
        for x, result in zip(self._inputs[call.path], tensors_in(output), strict=False):
            self.found = self.found or (call.path, x, result.detach().float().clone())


def _is_off_scale(x: Tensor) -> bool:
    if not (x.is_floating_point() and x.ndim and x.numel() > 1 and x.abs().amax() < MASKED):
        return False
    return _rms(x) > _LARGE or 0 < _variation(x) < _SMALL


def _rms(x: Tensor) -> float:
    return norm(x) / math.sqrt(x.numel())


def _variation(x: Tensor) -> float:
    return (x - x.mean(0)).abs().amax().item()


def mean_and_std(x: Tensor) -> tuple[Tensor, Tensor]:
    """One mean and deviation for all values or, if a table's columns differ, one per column."""
    if x.ndim == 2 and len(x) > 1:
        std, mean = torch.std_mean(x, 0, keepdim=True)
        if std.median() > 0 and x.std() > 2 * std.median():
            return mean, std.where(std > 0, 1)
    return x.mean(), x.std() + torch.finfo(x.dtype).tiny
