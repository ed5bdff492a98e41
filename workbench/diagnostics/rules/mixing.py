"""The rule `batch_mixing`: in eval mode, one sample's output depends on another's input.

Two passes each change one half of the batch. A value that changes in both depends on two samples.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workbench.conventions import QUANTIZER_CLASS
from workbench.diagnostics import fixes
from workbench.diagnostics.evidence import Evidence
from workbench.diagnostics.finding import Finding, Fix
from workbench.diagnostics.masks import ordinary_magnitudes
from workbench.diagnostics.registry import rule
from workbench.diagnostics.trial import Trial, forward
from workbench.errors import TableError
from workbench.execution.observers import ModuleCall, Observer, Site
from workbench.model.nested import map_tensors, tensors_in


class _CallValues(NamedTuple):
    """The first floating-point input and output of one call of a row."""

    path: str
    caller: str
    input: Tensor | None
    output: Tensor | None


class _CallObserver(Observer):
    """Records every call or, without `keep`, only the model's output."""

    def __init__(self, keep: bool) -> None:
        self.calls: list[_CallValues] = []
        self._keep = keep
        self._inputs: dict[Site, Tensor | None] = {}

    def enter(self, call: ModuleCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._inputs[call.site] = _first_floats((args, kwargs)) if self._keep else None

    def leave(self, call: ModuleCall, output: Any) -> None:
        if self._keep or call.caller is None:
            caller = call.caller.path if call.caller else ""
            self.calls.append(
                _CallValues(call.path, caller, self._inputs[call.site], _first_floats(output))
            )


@rule()
def batch_mixing(evidence: Evidence) -> Finding | None:
    trial = evidence.first_pass.trial
    example = trial.batches[0][0]
    try:
        tried = [
            _Experiment(trial, example, *batch_axis) for batch_axis in _batch_axes(trial, example)
        ]
        decisive = [experiment for experiment in tried if experiment.has_samples]
        is_mixed = decisive and all(experiment.is_mixed() for experiment in decisive)
        return decisive[0].finding() if is_mixed else None
    except TableError:  # The samples are not interchangeable, as with the nodes of a graph.
        return None


def _batch_axes(trial: Trial, example: Any) -> Iterator[tuple[int, int]]:
    """The axes that may hold the samples, with their sizes. A loader may put time first."""
    inputs = [tensor for tensor in tensors_in(example) if tensor.ndim]
    if not inputs or isinstance(example, list):
        return
    is_sure = trial.loader_size is None and not trial.is_example_only
    for axis, size in enumerate(inputs[0].shape[: 1 if is_sure else 2]):
        is_features = axis == inputs[0].ndim - 1 > 0 and inputs[0].is_floating_point()
        if size > 1 and size == (trial.loader_size or size) and not is_features:
            yield axis, size


class _Experiment:
    """Runs a batch as it is, and with each half of the samples along one axis replaced."""

    def __init__(self, trial: Trial, example: Any, axis: int, size: int) -> None:
        self._trial, self._example, self._axis, self._size = trial, example, axis, size
        # A sample is replaced by its neighbour, which keeps masks valid and lengths sorted.
        indices, generator = torch.arange(size, device="cpu"), torch.Generator().manual_seed(0)
        flips = torch.randint(2, (size,), generator=generator, device="cpu")[indices // 2]
        self._half = (indices % 2 == flips) & (indices ^ 1 < size)
        neighbours = (indices ^ 1).clamp(max=size - 1)
        self._orders = (
            indices,
            neighbours.where(self._half, indices),
            indices.where(self._half, neighbours),
        )

        self._outputs = [self._run(order, keep=False)[-1].output for order in self._orders]
        self._changes = _changes(self._outputs) or []

    @property
    def has_samples(self) -> bool:
        """Whether the output has an axis for the samples."""
        shape = self._changes[0].shape if self._changes else ()
        return self._size in shape[:2] or bool(shape and shape[0] % self._size == 0)

    def is_mixed(self) -> bool:
        first, second = self._changes
        if self._size not in first.shape[:2]:
            return bool((first & second).any())
        return not (self._keeps_samples_apart(self._changes) or self._is_pairwise(first.shape))

    def finding(self) -> Finding:
        size = max(_largest_change(self._outputs[0], other) for other in self._outputs[1:])
        share = (self._changes[0] & self._changes[1]).float().mean().item()
        message = "In eval mode one sample's output depends on other samples: "
        if share:
            message += (
                f"{share:.0%} of the outputs move, by up to {size:.2g}, whichever half of the "
            )
            message += "batch changes."
        else:
            message += f"outputs move by up to {size:.2g} when only other samples change."
        runs = [self._run(order, keep=True) for order in self._orders]
        for calls in zip(*runs, strict=False):
            made, given = _changes([s.output for s in calls]), _changes([s.input for s in calls])
            if made is None or not (made[0] & made[1]).any():
                continue
            call = calls[0]
            if given is None or self._keeps_samples_apart(given):
                if QUANTIZER_CLASS.fullmatch(type(self._trial.modules[call.path]).__name__):
                    message = (
                        "It takes one scale from the whole batch, so samples affect each other."
                    )
                    return Finding(call.path, "batch_mixing", "note", message)
                return Finding(
                    call.path, "batch_mixing", "error", message, self._fix(call, runs[0])
                )
            message += f' They are mixed up before "{call.path}": look for a view or a wrong axis.'
            return Finding(call.caller, "batch_mixing", "error", message)
        return Finding(
            "", "batch_mixing", "error", f"{message} Look for a view that should transpose."
        )

    def _run(self, order: Tensor, *, keep: bool) -> list[_CallValues]:
        def pick(tensor: Tensor) -> Tensor:
            axes = [a for a in (self._axis, 0) if tensor.shape[a : a + 1] == (self._size,)]
            return tensor.index_select(axes[0], order.to(tensor.device)) if axes else tensor

        with self._trial.copy(training=False) as sandbox:
            forward(sandbox, map_tensors(pick, self._example), recorder := _CallObserver(keep))
        return recorder.calls

    def _keeps_samples_apart(self, changes: Sequence[Tensor]) -> bool:
        """Whether, along some axis, each sample changed only when its own half was replaced."""
        half = self._half.to(changes[0].device)
        for axis, length in enumerate(changes[0].shape):
            if length % self._size:
                continue
            along = [change.movedim(axis, 0).reshape(length, -1).any(1) for change in changes]
            for own in (
                half.repeat_interleave(length // self._size),
                half.repeat(length // self._size),
            ):
                if not ((along[0] & ~own).any() or (along[1] & own).any()):
                    return True
        return False

    def _is_pairwise(self, shape: torch.Size) -> bool:
        """Whether it scores every sample against every other, as a contrastive model does."""
        if shape[:2] != (self._size, self._size):
            return False
        output = self._run(self._orders[0][:-1], keep=False)[-1].output
        return output is not None and output.shape[1] != self._size

    def _fix(self, call: _CallValues, calls: Sequence[_CallValues]) -> Fix | None:
        modules = self._trial.modules
        module = modules[call.path]
        if type(module) in (nn.Softmax, nn.LogSoftmax, nn.Softmin):
            return fixes.set_options(
                [call.path], dim=1 if call.output is not None and call.output.ndim > 3 else -1
            )
        if getattr(module, "track_running_stats", True) is False:
            return fixes.set_options([call.path], track_running_stats=True)
        if not isinstance(module, nn.RNNBase | nn.MultiheadAttention) or call.input is None:
            return None
        alike = (
            each.path
            for each in calls
            if type(other := modules[each.path]) is type(module)
            and other.batch_first == module.batch_first
            and each.input is not None
            and each.input.shape[:2] == call.input.shape[:2]
        )
        return fixes.set_options(list(dict.fromkeys(alike)), batch_first=not module.batch_first)


def _first_floats(value: Any) -> Tensor | None:
    found = (t for t in tensors_in(value) if t.is_floating_point() and t.ndim and t.numel())
    return next((t.detach().clone() for t in found if not (t.is_nested or t.is_sparse)), None)


def _changes(values: Sequence[Tensor | None]) -> list[Tensor] | None:
    """For each tensor after the first, where it differs from the first by more than rounding."""
    base, *others = values
    if base is None or any(other is None or other.shape != base.shape for other in others):
        return None
    size, _ = ordinary_magnitudes(base)
    rounding = 64 * torch.finfo(base.dtype).eps * (size + size.mean())
    return [(other - base).abs() > rounding for other in others if other is not None]


def _largest_change(base: Tensor | None, other: Tensor | None) -> float:
    assert base is not None
    assert other is not None
    return (other - base).abs().nan_to_num(0, 0).amax().item()
