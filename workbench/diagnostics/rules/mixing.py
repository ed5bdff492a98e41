"""`batch_mixing`: one sample's output depends on another's input, in eval mode.

Two passes change one half of the batch each. A value that moves in both depends on two samples.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workbench.diagnostics import fixes
from workbench.diagnostics.finding import Finding, Fix
from workbench.diagnostics.magnitudes import usual_sizes
from workbench.diagnostics.trial import Trial, forward
from workbench.errors import TableError
from workbench.execution.observers import ModuleCall, Observer, Site
from workbench.model.nested import map_tensors, tensors_in


class _Step(NamedTuple):
    """A call, with the first of its inputs and of its outputs that has values for the samples."""

    path: str
    caller: str
    input: Tensor | None
    output: Tensor | None


class _Steps(Observer):
    """Records every call or, without `keep`, only the model's output."""

    def __init__(self, keep: bool) -> None:
        self.steps: list[_Step] = []
        self._keep = keep
        self._inputs: dict[Site, Tensor | None] = {}

    def enter(self, call: ModuleCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._inputs[call.site] = _first((args, kwargs)) if self._keep else None

    def leave(self, call: ModuleCall, output: Any) -> None:
        if self._keep or call.caller is None:
            caller = call.caller.path if call.caller else ""
            self.steps.append(_Step(call.path, caller, self._inputs[call.site], _first(output)))


def batch_mixing(trial: Trial) -> Finding | None:
    example = trial.batches[0][0]
    try:
        tried = [_Experiment(trial, example, *way) for way in _batch_axes(trial, example)]
        telling = [experiment for experiment in tried if experiment.has_samples]
        is_mixed = telling and all(experiment.is_mixed() for experiment in telling)
        return telling[0].finding() if is_mixed else None
    except TableError:  # Its samples cannot stand in for each other, as a graph's nodes cannot.
        return None


def _batch_axes(trial: Trial, example: Any) -> Iterator[tuple[int, int]]:
    """A loader may put time first. It is healthy if it is so along any axis that may be meant."""
    inputs = [tensor for tensor in tensors_in(example) if tensor.ndim]
    if not inputs or isinstance(example, list):
        return
    is_sure = trial.loader_size is None and not trial.is_aimless
    for axis, size in enumerate(inputs[0].shape[: 1 if is_sure else 2]):
        is_features = axis == inputs[0].ndim - 1 > 0 and inputs[0].is_floating_point()
        if size > 1 and size == (trial.loader_size or size) and not is_features:
            yield axis, size


class _Experiment:
    def __init__(self, trial: Trial, example: Any, axis: int, size: int) -> None:
        self._trial, self._example, self._axis, self._size = trial, example, axis, size
        # Each takes the place of a neighbour, which keeps masks valid and lengths sorted.
        places, generator = torch.arange(size, device="cpu"), torch.Generator().manual_seed(0)
        flips = torch.randint(2, (size,), generator=generator, device="cpu")[places // 2]
        self._half = (places % 2 == flips) & (places ^ 1 < size)
        neighbours = (places ^ 1).clamp(max=size - 1)
        self._picks = (
            places,
            neighbours.where(self._half, places),
            places.where(self._half, neighbours),
        )

        self._outputs = [self._run(picks, keep=False)[-1].output for picks in self._picks]
        self._moves = _moves(self._outputs) or []

    @property
    def has_samples(self) -> bool:
        """Whether the output has an axis for them."""
        shape = self._moves[0].shape if self._moves else ()
        return self._size in shape[:2] or bool(shape and shape[0] % self._size == 0)

    def is_mixed(self) -> bool:
        first, second = self._moves
        if self._size not in first.shape[:2]:
            return bool((first & second).any())
        return not (self._is_apart(self._moves) or self._is_by_pairs(first.shape))

    def finding(self) -> Finding:
        size = max(_change(self._outputs[0], other) for other in self._outputs[1:])
        share = (self._moves[0] & self._moves[1]).float().mean().item()
        said = "In eval mode one sample's output depends on other samples: "
        if share:
            said += f"{share:.0%} of the outputs move, by up to {size:.2g}, whichever half of the "
            said += "batch changes."
        else:
            said += f"outputs move by up to {size:.2g} when only other samples change."
        runs = [self._run(picks, keep=True) for picks in self._picks]
        for steps in zip(*runs, strict=False):
            made, given = _moves([s.output for s in steps]), _moves([s.input for s in steps])
            if made is None or not (made[0] & made[1]).any():
                continue
            step = steps[0]
            if given is None or self._is_apart(given):
                if "Quantize" in type(self._trial.modules[step.path]).__name__:
                    said = "It takes one scale from the whole batch, so samples sway each other."
                    return Finding(step.path, "batch_mixing", "note", said)
                return Finding(step.path, "batch_mixing", "error", said, self._fix(step, runs[0]))
            said += f' They are mixed up before "{step.path}": look for a view or a wrong axis.'
            return Finding(step.caller, "batch_mixing", "error", said)
        return Finding(
            "", "batch_mixing", "error", f"{said} Look for a view that should transpose."
        )

    def _run(self, picks: Tensor, *, keep: bool) -> list[_Step]:
        def pick(tensor: Tensor) -> Tensor:
            axes = [a for a in (self._axis, 0) if tensor.shape[a : a + 1] == (self._size,)]
            return tensor.index_select(axes[0], picks.to(tensor.device)) if axes else tensor

        with self._trial.copy(training=False) as sandbox:
            forward(sandbox, map_tensors(pick, self._example), recorder := _Steps(keep))
        return recorder.steps

    def _is_apart(self, moves: Sequence[Tensor]) -> bool:
        """Whether some axis has the samples, each of which moved only with its own half."""
        half = self._half.to(moves[0].device)
        for axis, length in enumerate(moves[0].shape):
            if length % self._size:
                continue
            along = [move.movedim(axis, 0).reshape(length, -1).any(1) for move in moves]
            for own in (
                half.repeat_interleave(length // self._size),
                half.repeat(length // self._size),
            ):
                if not ((along[0] & ~own).any() or (along[1] & own).any()):
                    return True
        return False

    def _is_by_pairs(self, shape: torch.Size) -> bool:
        """Whether it scores every sample against every other, as a contrastive model does."""
        if shape[:2] != (self._size, self._size):
            return False
        output = self._run(self._picks[0][:-1], keep=False)[-1].output
        return output is not None and output.shape[1] != self._size

    def _fix(self, step: _Step, steps: Sequence[_Step]) -> Fix | None:
        modules = self._trial.modules
        module = modules[step.path]
        if type(module) in (nn.Softmax, nn.LogSoftmax, nn.Softmin):
            return fixes.set_options(
                [step.path], dim=1 if step.output is not None and step.output.ndim > 3 else -1
            )
        if getattr(module, "track_running_stats", True) is False:
            return fixes.set_options([step.path], track_running_stats=True)
        if not isinstance(module, nn.RNNBase | nn.MultiheadAttention) or step.input is None:
            return None
        alike = (
            each.path
            for each in steps
            if type(other := modules[each.path]) is type(module)
            and other.batch_first == module.batch_first
            and each.input is not None
            and each.input.shape[:2] == step.input.shape[:2]
        )
        return fixes.set_options(list(dict.fromkeys(alike)), batch_first=not module.batch_first)


def _first(value: Any) -> Tensor | None:
    found = (t for t in tensors_in(value) if t.is_floating_point() and t.ndim and t.numel())
    return next((t.detach().clone() for t in found if not (t.is_nested or t.is_sparse)), None)


def _moves(values: Sequence[Tensor | None]) -> list[Tensor] | None:
    """Where each of the others differs from the first, by more than rounding."""
    base, *others = values
    if base is None or any(other is None or other.shape != base.shape for other in others):
        return None
    size, _ = usual_sizes(base)
    rounding = 64 * torch.finfo(base.dtype).eps * (size + size.mean())
    return [(other - base).abs() > rounding for other in others if other is not None]


def _change(base: Tensor | None, other: Tensor | None) -> float:
    assert base is not None
    assert other is not None
    return (other - base).abs().nan_to_num(0, 0).amax().item()
