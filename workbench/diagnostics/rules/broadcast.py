"""The rule `loss_broadcast`: the shapes of an output and its target broadcast by accident."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from workbench.diagnostics import fixes
from workbench.diagnostics.evidence import Evidence
from workbench.diagnostics.finding import Finding, Fix
from workbench.diagnostics.pass_analysis import PassAnalysis
from workbench.diagnostics.registry import rule
from workbench.model.nested import map_tensors, tensors_in

Shape = tuple[int, ...]

_TORCH_WARNING = re.compile(
    r"target size \(torch.Size\(\[(.*?)\]\)\).*input size \(torch.Size\(\[(.*?)\]"
)
_RESHAPING_LOSSES = ("mse", "l1", "huber", "smoothl1")


@rule()
def loss_broadcast(evidence: Evidence) -> Finding | None:
    analysis = evidence.first_pass
    outputs = [t for t in tensors_in(analysis.output) if t.ndim and t.grad_fn is not None]
    for output in outputs:
        for target in tensors_in(analysis.target):
            if _broadcast_shape(output.shape, target.shape) and _ignores_order(
                analysis, output, target
            ):
                return _finding(analysis, output, output.shape, target.shape)
    for given, wanted in _shapes_in_warnings(analysis):
        if _broadcast_shape(given, wanted):
            return _finding(
                analysis, next((t for t in outputs if t.shape == given), None), given, wanted
            )
    is_by_name = isinstance(analysis.trial.settings.loss, str | None)
    values, target = analysis.prediction, analysis.target
    if not (
        is_by_name and analysis.trial.objective.name in _RESHAPING_LOSSES and values is not None
    ):
        return None
    if not (both := _broadcast_shape(values.shape, target.shape)):
        return None
    message = (
        f"{_shapes(values.shape, target.shape)}. wb.fit lines them up, but in a loop of your own "
        f"torch's loss would broadcast them to {both}."
    )
    return _finding(analysis, values, values.shape, target.shape)._replace(
        severity="note", message=message
    )


def _broadcast_shape(given: Shape, wanted: Shape) -> Shape | None:
    """The shape that they broadcast to, if that repeats any values."""
    with suppress(RuntimeError):
        both = torch.broadcast_shapes(given, wanted)
        return tuple(both) if both.numel() > min(math.prod(given), math.prod(wanted)) else None
    return None


def _shapes_in_warnings(analysis: PassAnalysis) -> Iterator[tuple[Shape, Shape]]:
    for match in filter(None, map(_TORCH_WARNING.search, analysis.warnings_given)):
        given, wanted = (tuple(map(int, re.findall(r"\d+", match[at]))) for at in (2, 1))
        yield given, wanted


def _ignores_order(analysis: PassAnalysis, output: Tensor, target: Tensor) -> bool:
    """Whether the output's gradient depends on the targets, but not on their order."""

    def gradient_for(instead: Tensor) -> Any:
        targets = map_tensors(lambda t: instead if t is target else t, analysis.target)
        return analysis.loss_at(output, targets, of=output)

    if not target.ndim:
        return False
    own, shuffled, same = map(
        gradient_for, (target, target.roll(1, 0), target[:1].expand_as(target))
    )
    if not (own and shuffled and same):
        return False
    return bool((shuffled[1] - own[1]).norm() < 1e-3 * (same[1] - own[1]).norm())


def _shapes(given: Shape, wanted: Shape) -> str:
    return f"The output has the shape {tuple(given)} and the target {tuple(wanted)}"


def _finding(analysis: PassAnalysis, output: Tensor | None, given: Shape, wanted: Shape) -> Finding:
    is_square = math.prod(given) == math.prod(wanted)
    both = _broadcast_shape(given, wanted)
    message = f"{_shapes(given, wanted)}, so the loss broadcasts them to {both}"
    message += " and compares each output with every target." if is_square else "."
    if output is None:
        return Finding("", "loss_broadcast", "error", message)
    path = analysis.producing_row(output)
    return Finding(
        path, "loss_broadcast", "error", message, _reshape_fix(analysis, path, output, wanted)
    )


def _reshape_fix(analysis: PassAnalysis, path: str, output: Tensor, wanted: Shape) -> Fix | None:
    calls = [stats for stats in analysis.outputs if stats.path == path]
    if not path or len(calls) != 1 or calls[0].node is not output.grad_fn:
        return None
    longer, shorter = sorted((tuple(output.shape), tuple(wanted)), key=len, reverse=True)
    axes = [
        at
        for at, size in enumerate(longer)
        if size == 1 and longer[:at] + longer[at + 1 :] == shorter
    ]
    kind = "squeeze" if output.ndim > len(wanted) else "unsqueeze"
    return (
        fixes.insert_beside(analysis.trial.modules, "after", [path], kind, {"dim": axes[-1]})
        if axes
        else None
    )
