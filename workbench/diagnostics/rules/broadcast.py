"""`loss_broadcast`: an output and a target whose shapes broadcast by accident."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from workbench.diagnostics import fixes
from workbench.diagnostics.finding import Finding, Fix
from workbench.diagnostics.pass_analysis import PassAnalysis
from workbench.model.nested import map_tensors, tensors_in

Shape = tuple[int, ...]

_WARNED = re.compile(r"target size \(torch.Size\(\[(.*?)\]\)\).*input size \(torch.Size\(\[(.*?)\]")
_LINED_UP = ("mse", "l1", "huber", "smoothl1")


def loss_broadcast(exam: PassAnalysis) -> Finding | None:
    outputs = [t for t in tensors_in(exam.output) if t.ndim and t.grad_fn is not None]
    for output in outputs:
        for target in tensors_in(exam.target):
            if _spread(output.shape, target.shape) and _ignores_order(exam, output, target):
                return _finding(exam, output, output.shape, target.shape)
    for given, wanted in _warned_of(exam):
        if _spread(given, wanted):
            return _finding(
                exam, next((t for t in outputs if t.shape == given), None), given, wanted
            )
    is_ours = isinstance(exam.trial.settings.loss, str | None)
    values, target = exam.prediction, exam.target
    if not (is_ours and exam.trial.objective.name in _LINED_UP and values is not None):
        return None
    if not (both := _spread(values.shape, target.shape)):
        return None
    said = (
        f"{_shapes(values.shape, target.shape)}. wb.fit lines them up, but in a loop of your own "
        f"torch's loss would broadcast them to {both}."
    )
    return _finding(exam, values, values.shape, target.shape)._replace(
        severity="note", message=said
    )


def _spread(given: Shape, wanted: Shape) -> Shape | None:
    """The shape that they broadcast to, if that repeats any values."""
    with suppress(RuntimeError):
        both = torch.broadcast_shapes(given, wanted)
        return tuple(both) if both.numel() > min(math.prod(given), math.prod(wanted)) else None
    return None


def _warned_of(exam: PassAnalysis) -> Iterator[tuple[Shape, Shape]]:
    for match in filter(None, map(_WARNED.search, exam.warned)):
        given, wanted = (tuple(map(int, re.findall(r"\d+", match[at]))) for at in (2, 1))
        yield given, wanted


def _ignores_order(exam: PassAnalysis, output: Tensor, target: Tensor) -> bool:
    """Whether the output's gradient heeds the target, but not which sample each belongs to."""

    def pull(instead: Tensor) -> Any:
        targets = map_tensors(lambda t: instead if t is target else t, exam.target)
        return exam.loss_at(output, targets, of=output)

    if not target.ndim:
        return False
    own, shuffled, same = map(pull, (target, target.roll(1, 0), target[:1].expand_as(target)))
    if not (own and shuffled and same):
        return False
    return bool((shuffled[1] - own[1]).norm() < 1e-3 * (same[1] - own[1]).norm())


def _shapes(given: Shape, wanted: Shape) -> str:
    return f"The output has the shape {tuple(given)} and the target {tuple(wanted)}"


def _finding(exam: PassAnalysis, output: Tensor | None, given: Shape, wanted: Shape) -> Finding:
    is_square = math.prod(given) == math.prod(wanted)
    said = f"{_shapes(given, wanted)}, so the loss broadcasts them to {_spread(given, wanted)}"
    said += " and holds each output against every target." if is_square else "."
    if output is None:
        return Finding("", "loss_broadcast", "error", said)
    path = exam.row_behind(output)
    return Finding(path, "loss_broadcast", "error", said, _line_up(exam, path, output, wanted))


def _line_up(exam: PassAnalysis, path: str, output: Tensor, wanted: Shape) -> Fix | None:
    calls = [seen for seen in exam.calls if seen.path == path]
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
        fixes.put_beside(exam.trial.modules, "after", [path], kind, {"dim": axes[-1]})
        if axes
        else None
    )
