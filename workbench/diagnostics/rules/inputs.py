"""`input_scale`: inputs far from unit scale, which reach the first layer like that."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from workbench.diagnostics import fixes
from workbench.diagnostics.activations import Site
from workbench.diagnostics.finding import Finding
from workbench.diagnostics.magnitudes import MASKED
from workbench.diagnostics.pass_analysis import PassAnalysis, has_weights
from workbench.diagnostics.trial import Trial, forward
from workbench.execution import autograd_graph as graph
from workbench.execution.observers import ModuleCall, Observer
from workbench.model.devices import as_tensors
from workbench.model.nested import map_tensors, tensors_in

# The root mean square above which an input is large, and the first layer's answer to it.
_LARGE, _LARGE_ANSWER = 15.0, 8.0
# The most that a small input differs between samples, and the answer.
_SMALL, _SMALL_ANSWER = 0.02, 0.02
# A norm behind these still takes the scale out.
_KEEP_SCALE = re.compile("Relu|Pool")


def input_scale(exam: PassAnalysis, sites: Sequence[Site]) -> Finding | None:
    trial = exam.trial
    given = [x for x in tensors_in(as_tensors(trial.batches[0][0])) if _is_off(x)]
    if not given or exam.is_trained or not (entry := _entry(trial)):
        return None
    path, x, answer = entry
    node = next(seen.node for seen in exam.calls if seen.path == path)
    users = exam.users.of(
        node, lambda n: graph.is_data_movement(n) or bool(_KEEP_SCALE.search(n.name()))
    )
    is_large = _rms(x) > _LARGE
    if users and all(("Norm" if is_large else "BatchNorm") in user.name() for user in users):
        return None
    said = f"The input has a mean of {x.mean():.3g} and a deviation of {x.std():.3g}, so "
    if is_large:
        size = max([_rms(answer), *(site.rms for site in sites if site.path == path)])
        said += f"this row's units get values of about {size:.3g}, where about 1 suits them."
        is_hurt = size > _LARGE_ANSWER
    else:
        said += f"this row's output differs by at most {_spread(answer):.2g} between samples."
        is_hurt = _spread(answer) < _SMALL_ANSWER
    if not is_hurt:
        return None
    mean, std = (_rounded(values) for values in _statistics(x))
    fix = fixes.put_beside(trial.modules, "before", [path], "zscore", {"mean": mean, "std": std})
    is_simple = exam.counts[path] == 1 and not trial.modules[path]._modules
    return Finding(path, "input_scale", "warning", said, fix if is_simple else None)


def standardised(trial: Trial) -> Trial:
    """The trial as it would be with that fault mended, so that others can be seen by themselves."""
    first = tensors_in(as_tensors(trial.batches[0][0]))
    known = [_statistics(x) if _is_off(x) else None for x in first]

    def mended(example: Any) -> Any:
        each = iter(known)
        return map_tensors(
            lambda x: (x - s[0]) / s[1] if (s := next(each, None)) else x, as_tensors(example)
        )

    return replace(trial, batches=[(mended(x), target) for x, target in trial.batches])


def _entry(trial: Trial) -> tuple[str, Tensor, Tensor] | None:
    with trial.copy() as sandbox:
        forward(sandbox, trial.batches[0][0], entry := _Entry())
    return entry.found


class _Entry(Observer):
    """Finds the first row with weights that gets an input far from unit scale."""

    def __init__(self) -> None:
        # Its path, that input and its output.
        self.found: tuple[str, Tensor, Tensor] | None = None
        self._inputs: dict[str, list[Tensor]] = {}

    def enter(self, call: ModuleCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        is_candidate = has_weights(call.module) and not self.found
        inputs = tensors_in((args, kwargs))[:1] if is_candidate else []
        self._inputs[call.path] = [x.detach().float().clone() for x in inputs if _is_off(x)]

    def leave(self, call: ModuleCall, output: Any) -> None:
        for x, answer in zip(self._inputs[call.path], tensors_in(output), strict=False):
            self.found = self.found or (call.path, x, answer.detach().float().clone())


def _is_off(x: Tensor) -> bool:
    if not (x.is_floating_point() and x.ndim and x.numel() > 1 and x.abs().amax() < MASKED):
        return False
    return _rms(x) > _LARGE or 0 < _spread(x) < _SMALL


def _rms(x: Tensor) -> float:
    return x.float().square().mean().sqrt().item()


def _spread(x: Tensor) -> float:
    return (x - x.mean(0)).abs().amax().item()


def _statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    """One mean and deviation for all or, if a table's columns are unlike, one for each."""
    if x.ndim == 2 and len(x) > 1:
        std, mean = torch.std_mean(x, 0, keepdim=True)
        if std.median() > 0 and x.std() > 2 * std.median():
            return mean, std.where(std > 0, 1)
    return x.mean(), x.std() + torch.finfo(x.dtype).tiny


def _rounded(values: Tensor) -> Any:
    return tuple(map(_rounded, values)) if values.ndim else float(f"{values:.6g}")
