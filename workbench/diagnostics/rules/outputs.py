"""`softmax_twice` and `output_range`: an output that does not suit its loss."""

import math
from contextlib import suppress

import torch
from torch import Tensor, nn

from workbench.diagnostics import fixes
from workbench.diagnostics.finding import Finding, Severity
from workbench.diagnostics.pass_analysis import PassAnalysis
from workbench.diagnostics.trial import forward
from workbench.errors import TableError
from workbench.execution import autograd_graph as graph
from workbench.execution.losses import prediction
from workbench.rows.row import parent_path

_TAKE_LOGITS = ("log_softmax", "softmax", "logsumexp", "binary_cross_entropy_with_logits")
_TAKE_LOGARITHMS = ("nll_loss", "nll_loss2d")
# The share of the targets' variance that may lie out of reach.
_OUT_OF_REACH = 0.02
# Logits within this of each other, or of 0 for a single one, cannot be sure of any class.
_LEAST_SPAN, _LEAST_LOGIT = 2.5, 1.25


def softmax_twice(exam: PassAnalysis) -> Finding | None:
    for node in graph.nodes_after_last_weights(exam.loss.grad_fn):
        taker = graph.name_of(node)
        if taker not in (*_TAKE_LOGITS, *_TAKE_LOGARITHMS, "sigmoid") or not graph.sources(node):
            continue
        maker = exam.maker(graph.sources(node)[0])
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
        return _twice(exam, exam.maker(values.grad_fn), "softmax", taker)
    return None


def _twice(exam: PassAnalysis, maker: graph.Node, made: str, taker: str) -> Finding:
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


def logits_for_logarithms(exam: PassAnalysis) -> Finding | None:
    """A negative log-likelihood of what is no log-probability falls without end."""
    values = exam.prediction
    if values is None or values.ndim < 2 or values.grad_fn is None:
        return None
    takers = set(map(graph.name_of, exam.users.of(values.grad_fn)))
    sums = [values.detach().float().exp().sum(axis) for axis in (1, -1)]
    if not takers or not takers <= {*_TAKE_LOGARITHMS} or any(s.amax() < 1.05 for s in sums):
        return None
    said = (
        "The loss expects log-probabilities, but the exponentials of the output add up to "
        f"{sums[0].mean():.3g}, not 1. It will fall below 0 without end. Use cross-entropy, or a "
        "log-softmax."
    )
    path = exam.row_behind(values)
    is_last = path and exam.counts[path] == 1 and values.ndim == 2
    fix = fixes.put_beside(exam.trial.modules, "after", [path], "logsoftmax", {"dim": 1})
    return Finding(path, "output_range", "error", said, fix if is_last else None)


def output_range(exam: PassAnalysis) -> Finding | None:
    values, target = exam.prediction, exam.target
    if values is None or values.grad_fn is None or not isinstance(target, Tensor):
        return None
    is_distance = _is_distance(exam, values, target)
    if not (reach := _reach(exam, values, target, is_exact=is_distance)):
        return None
    (low, high), takers = reach, set(map(graph.name_of, exam.users.of(values.grad_fn)))
    span = f"from {_end(low)} to {_end(high)}"
    severity: Severity = "error"
    if is_distance:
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
        said += " Take the last activation out, or scale its output up."
    elif (
        "log_softmax" in takers
        and graph.name_of(exam.maker(values.grad_fn)) == "relu"
        and not exam.is_trained
    ):
        severity, share = "warning", (values == 0).float().mean().item()
        said = f"The logits can only go {span}. {share:.0%} of them are 0 and get no gradient."
    else:
        return None
    path = exam.row_behind(values)
    fix = fixes.take_out(exam.trial.modules, path) if exam.is_plain_step(path) else None
    return Finding(path, "output_range", severity, said, fix)


def _end(value: float) -> str:
    return f"{value + 0:.3g}" if abs(value) < 1e3 else f"{math.copysign(math.inf, value)}"


def _reach(
    exam: PassAnalysis, values: Tensor, target: Tensor, *, is_exact: bool
) -> tuple[float, float] | None:
    """The least and the most that comes out, when the last weights are driven to extremes."""
    trial, paths = exam.trial, {id(parameter): path for path, parameter in exam.weights.items()}
    final = {
        paths.get(id(p))
        for n in graph.nodes_after_last_weights(values.grad_fn)
        for p in graph.weights_of(n)
    }
    rows = {exam.last_layer, *(parent_path(path) for path in final if path)}
    scale = 1e4 * max(target.float().abs().nan_to_num(0, 0).amax().item(), 1)
    ends, (low, high) = [], values.detach().aminmax()
    with trial.copy() as sandbox, suppress(TableError):
        driven = [p for path, p in trial.model.named_parameters() if parent_path(path) in rows]
        for sign, is_random in ((1, True), (-1, True), (1, False), (-1, False)):
            for parameter in driven:
                pattern = torch.randn_like(parameter) if is_random else float(parameter.ndim < 2)
                parameter.data = torch.zeros_like(parameter) + sign * scale * pattern
            ends.append(prediction(forward(sandbox, trial.batches[0][0])).float().flatten())
    if len(ends) < 4 or (found := torch.cat(ends)).isnan().any():
        return None
    least, most = found.aminmax()
    # At a true limit the outputs pile up, and none of those that it makes now is beyond it.
    limits = [end for end in (least, most) if is_exact and end.abs() < scale / 1e3]
    if any((found - end).abs().le(1e-3 * end.abs() + 1e-6).float().mean() < 0.01 for end in limits):
        return None
    is_inside = least < most and least - 0.3 <= low and high <= most + (1e-3 if is_exact else 0.3)
    return (least.item(), most.item()) if is_inside else None


def _is_distance(exam: PassAnalysis, values: Tensor, target: Tensor) -> bool:
    """Whether the loss wants the output to be the target itself."""
    if values.numel() != target.numel():
        return False
    ideal = target.to(values).reshape(values.shape)
    there, smaller = exam.loss_at(ideal, target), exam.loss_at(ideal / 2, target)
    if not (there and smaller):
        return False
    return bool(there[1].norm() <= 1e-3 * smaller[1].norm()) and there[0] + 1e-6 < smaller[0]
