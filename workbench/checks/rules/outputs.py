"""`softmax_twice`, `loss_broadcast` and `output_range`: an output that does not suit its loss."""

import math
import re
from contextlib import suppress

import torch
from torch import Tensor, nn

from workbench.checks import fixes, graph
from workbench.checks.examination import Examination
from workbench.checks.finding import Finding, Fix
from workbench.probe.losses import prediction
from workbench.rows.errors import TableError
from workbench.rows.options import format_shape
from workbench.rows.row import parent_path

_TAKE_LOGITS = ("log_softmax", "softmax", "logsumexp", "binary_cross_entropy_with_logits")
_TAKE_LOGARITHMS = ("nll_loss", "nll_loss2d")
_WARNED = re.compile(r"target size \(torch.Size\(\[(.*?)\]\)\).*input size \(torch.Size\(\[(.*?)\]")
# The share of the targets' variance that may lie out of reach.
_OUT_OF_REACH = 0.02
# Logits within this of each other, or of 0 for a single one, cannot be sure of any class.
_LEAST_SPAN, _LEAST_LOGIT = 2.5, 1.25


def softmax_twice(exam: Examination) -> Finding | None:
    for node in graph.last_stretch(exam.loss.grad_fn):
        taker = graph.name_of(node)
        if taker not in (*_TAKE_LOGITS, *_TAKE_LOGARITHMS, "sigmoid") or not graph.sources(node):
            continue
        maker = _maker(exam, graph.sources(node)[0])
        if (made := graph.name_of(maker)) in ("softmax", "sigmoid"):
            return _twice(exam, maker, made, taker)
    # Written out by hand, a softmax shows in its values, and a cross-entropy ignores a shift.
    values = exam.prediction
    if values is None or values.ndim < 2 or values.grad_fn is None or (values < 0).any():
        return None
    axes = [axis for axis in (1, -1) if values.shape[axis] > 1]
    if not any(((values.sum(axis) - 1).abs() < 1e-2).all() for axis in axes):
        return None
    here, shifted = (exam.loss_at(values + shift, exam.target) for shift in (0, 1))
    is_shiftless = (
        here and shifted and here[1].any() and math.isclose(here[0], shifted[0], rel_tol=1e-4)
    )
    if is_shiftless or exam.trial.objective.name in ("nll", "kl"):
        taker = "log_softmax" if is_shiftless else "nll_loss"
        return _twice(exam, _maker(exam, values.grad_fn), "softmax", taker)
    return None


def _twice(exam: Examination, maker: graph.Node, made: str, taker: str) -> Finding:
    path, wants_logs = exam.clock.row_of(maker), taker in _TAKE_LOGARITHMS
    wanted = "their logarithms" if wants_logs else "logits, and squashes them again"
    where = "in the loss" if path is None else "here"
    said = f"A {made} {where} makes probabilities, but what follows expects {wanted}."
    if exam.prediction is not None:
        low, high = exam.prediction.detach().aminmax()
        said += f" The output lies between {low:.2g} and {high:.2g}."
    fix = None
    if path and exam.is_plain_step(path):
        module = exam.trial.modules[path]
        if not wants_logs:
            fix = fixes.take_out(exam.trial.modules, path)
        elif type(module) is nn.Softmax:
            fix = fixes.replace([path], "logsoftmax", {"dim": module.dim})
    return Finding(path or "", "softmax_twice", "error", said, fix)


def _maker(exam: Examination, node: graph.Node) -> graph.Node:
    def is_passed(node: graph.Node) -> bool:
        module = exam.trial.modules.get(exam.clock.row_of(node) or "")
        return graph.is_move(node) or isinstance(module, nn.Dropout)

    return graph.behind(node, is_passed)


def loss_broadcast(exam: Examination) -> Finding | None:
    values, target = exam.prediction, exam.target
    warned = next(filter(None, map(_WARNED.search, exam.warned)), None)
    if warned:
        given, wanted = ([int(size) for size in re.findall(r"\d+", warned[at])] for at in (2, 1))
    elif values is not None and isinstance(target, Tensor):
        given, wanted = list(values.shape), list(target.shape)
    else:
        return None
    try:
        both = torch.broadcast_shapes(given, wanted)
    except RuntimeError:
        return None
    sizes = math.prod(given), math.prod(wanted)
    if both.numel() == min(sizes):
        return None
    path = (
        exam.clock.row_of(_maker(exam, values.grad_fn))
        if values is not None and values.grad_fn
        else None
    )
    path = path or ""
    shapes = f"output is {format_shape(given)} and the target {format_shape(wanted)}"
    fix = _line_up(exam, path, given, wanted) if sizes[0] == sizes[1] else None
    if warned or _ignores_order(exam):
        said = f"The {shapes}, so the loss broadcasts them to {format_shape(both)}"
        said += " and holds each output against every target." if sizes[0] == sizes[1] else "."
        return Finding(path, "loss_broadcast", "error", said, fix)
    is_ours = isinstance(exam.trial.settings.loss, str | None)
    if is_ours and exam.trial.objective.name in ("mse", "l1", "huber", "smoothl1"):
        said = f"The {shapes}. wb.fit lines them up, but in a loop of your own torch's loss "
        said += f"would broadcast them to {format_shape(both)}."
        return Finding(path, "loss_broadcast", "note", said, fix)
    return None


def _ignores_order(exam: Examination) -> bool:
    """Whether the loss heeds the targets, but not which sample each belongs to."""
    if exam.prediction is None or exam.shuffled_target is None:
        return False
    targets = exam.target, exam.shuffled_target, exam.target[:1].expand_as(exam.target)
    own, shuffled, same = (exam.loss_at(exam.prediction, target) for target in targets)
    if not (own and shuffled and same):
        return False
    return bool((shuffled[1] - own[1]).norm() < 1e-3 * (same[1] - own[1]).norm())


def _line_up(exam: Examination, path: str, given: list[int], wanted: list[int]) -> Fix | None:
    seen = next((seen for seen in reversed(exam.calls) if seen.path == path), None)
    if not (path and seen and exam.prediction is not None and seen.node is exam.prediction.grad_fn):
        return None
    longer, shorter = sorted((given, wanted), key=len, reverse=True)
    axes = [at for at in range(len(longer)) if [*longer[:at], *longer[at + 1 :]] == shorter]
    if not axes or exam.counts[path] > 1:
        return None
    kind = "squeeze" if longer is given else "unsqueeze"
    return fixes.put_beside(exam.trial.modules, "after", [path], kind, {"dim": axes[-1]})


def output_range(exam: Examination) -> Finding | None:
    values, target = exam.prediction, exam.target
    if values is None or values.grad_fn is None or not isinstance(target, Tensor):
        return None
    if not (reach := _reach(exam, values, target)):
        return None
    (low, high), takers = reach, set(map(graph.name_of, exam.users.of(values.grad_fn)))
    span = f"from {_end(low)} to {_end(high)}"
    if _is_distance(exam, values, target):
        known = exam.trial.targets if isinstance(exam.trial.targets, Tensor) else target
        known = known.float()[known.isfinite()]
        excess = known - known.clamp(low, high)
        share = (excess != 0).float().mean().item()
        if share < 0.01 or not excess.square().mean() > _OUT_OF_REACH * known.var():
            return None
        said = f"The output can only go {span}, but {share:.0%} of the targets lie outside that: "
        said += f"they go from {known.min():.3g} to {known.max():.3g}."
    elif ("log_softmax" in takers and high - low < _LEAST_SPAN) or (
        "binary_cross_entropy_with_logits" in takers and min(high, -low) < _LEAST_LOGIT
    ):
        said = f"The logits can only go {span}, so the model cannot become sure of its targets."
    else:
        return None
    path = exam.clock.row_of(_maker(exam, values.grad_fn)) or ""
    fix = fixes.take_out(exam.trial.modules, path) if exam.is_plain_step(path) else None
    return Finding(path, "output_range", "error", said, fix)


def _end(value: float) -> str:
    return f"{value + 0:.3g}" if abs(value) < 1e3 else f"{math.copysign(math.inf, value)}"


def _reach(exam: Examination, values: Tensor, target: Tensor) -> tuple[float, float] | None:
    """The least and the most that comes out, when the last weights are driven to extremes."""
    trial, paths = exam.trial, {id(parameter): path for path, parameter in exam.weights.items()}
    last = next((seen.path for seen in reversed(exam.calls) if seen.has_weights), None)
    final = {
        paths.get(id(p)) for n in graph.last_stretch(values.grad_fn) for p in graph.weights_of(n)
    }
    rows = {last, *(parent_path(path) for path in final if path)}
    scale = 1e4 * max(target.float().abs().nan_to_num(0, 0).amax().item(), 1)
    ends = []
    with trial.copy(), suppress(TableError):
        driven = [p for path, p in trial.model.named_parameters() if parent_path(path) in rows]
        for sign, is_random in ((1, True), (-1, True), (1, False), (-1, False)):
            for parameter in driven:
                pattern = torch.randn_like(parameter) if is_random else float(parameter.ndim < 2)
                parameter.data = torch.zeros_like(parameter) + sign * scale * pattern
            found = prediction(trial.forward(trial.batches[0][0])).float()
            if found.isnan().any():
                return None
            ends += [end.item() for end in found.aminmax()]
        return (min(ends), max(ends)) if min(ends) < max(ends) else None
    return None


def _is_distance(exam: Examination, values: Tensor, target: Tensor) -> bool:
    """Whether the loss wants the output to be the target itself."""
    if values.numel() != target.numel():
        return False
    ideal = target.to(values).reshape(values.shape)
    there, smaller = exam.loss_at(ideal, target), exam.loss_at(ideal / 2, target)
    if not (there and smaller):
        return False
    return bool(there[1].norm() <= 1e-3 * smaller[1].norm()) and there[0] + 1e-6 < smaller[0]
