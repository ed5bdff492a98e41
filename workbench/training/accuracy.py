"""The accuracy of a batch, over the labels that its loss counts."""

import inspect
import math
from functools import partial
from operator import is_not
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from workbench.execution.autograd_graph import walk
from workbench.execution.bounds import IGNORE_INDEX
from workbench.execution.losses import BINARY_LOSSES, Loss, loss_name, main_part
from workbench.model.nested import differentiable, map_tensors, tensors_in

_REGRESSION_LOSSES = ("mse", "l1", "huber", "smoothl1", "poissonnll")
# From this far above the cross-entropy of chance, a loss may have clamped the probability.
_CLAMPED_LOSS = 8
_SIGNATURES = {function: inspect.signature(function) for function in (F.cross_entropy, F.nll_loss)}


class Accuracy(NamedTuple):
    """The share of correct predictions, and the number of labels that were counted."""

    value: Tensor
    labels: int
    # The sum of those labels' class weights, if the loss has any. It divides by that.
    weight: float | None = None
    # The class scores, which are on the second axis, the labels, and which of them count.
    judged: tuple[Tensor, Tensor, Tensor] | None = None

    def cross_entropy(self) -> Tensor | None:
        """The mean over the counted labels, without any smoothing, weights or other terms."""
        if self.judged is None:
            return None
        scores, labels, counted = self.judged
        scores = scores.movedim(1, -1).flatten(0, -2)
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        return F.cross_entropy(scores, labels.long().where(counted, IGNORE_INDEX).flatten())


class _LossCall(NamedTuple):
    """One call of a classification loss. `losses` is its result, if that was not reduced."""

    predicted: Tensor
    labels: Tensor
    counted: Tensor
    losses: Tensor | None
    class_weights: Tensor | None


class ClassLossRecorder(TorchFunctionMode):
    """Records the calls of `cross_entropy` and `nll_loss` in a custom loss or a model's own.

    Their arguments show which scores belong to which labels, after any shifting or masking.
    """

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[_LossCall] = []
        # Only the first call's are kept, since a loss may go in chunks to save their memory.
        self._scores = torch.empty(0, device="cpu")
        # In training, a loss without a graph must stay so: nothing would learn from it.
        self._may_start_graph = not torch.is_grad_enabled()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling() and func in _SIGNATURES:
            (given := _SIGNATURES[func].bind(*args, **(kwargs or {}))).apply_defaults()
            return self._record(given.arguments, result)
        return result

    def _record(self, given: dict[str, Any], result: Tensor) -> Tensor:
        scores, labels = given["input"].detach(), given["target"]
        is_vmapped = torch.func.debug_unwrap(result) is not result
        if labels.is_floating_point() or scores.ndim < 2 or is_vmapped:
            return result
        counted = labels != given["ignore_index"]
        if given["weight"] is not None:
            counted &= given["weight"][labels.long() * counted] != 0
        has_graph = result.requires_grad or self._may_start_graph
        losses = result.requires_grad_() if result.ndim and has_graph else None
        self._scores = self._scores if self._calls else scores
        self._calls.append(_LossCall(scores.argmax(1), labels, counted, losses, given["weight"]))
        if losses is None:
            return result
        if self._may_start_graph:
            # The mask that follows must show in the graph. The caller's `no_grad` ends this.
            torch.set_grad_enabled(True)
        return result.clone()  # The caller may mask it in place.

    def accuracy(self, loss: Tensor) -> Accuracy | None:
        """The accuracy of the only call. With several, the model's prediction is not known."""
        if len(self._calls) != 1:
            return None
        call = self._calls[0]
        judged = self._scores, call.labels, _counted(call, loss)
        # Losses that were not reduced are averaged by the caller, as a rule over their number.
        return _accuracy(
            call.predicted, judged, call.class_weights if call.losses is None else None
        )

    def counted_labels(self, loss: Tensor) -> Tensor | None:
        """The labels that any call counted, or None if there was no call."""
        labels = [call.labels[_counted(call, loss)] for call in self._calls]
        return torch.cat(labels).unique() if labels else None


def _counted(call: _LossCall, loss: Tensor) -> Tensor:
    """Leaves out a label that was masked after the call, as in `(losses * (y != pad)).sum()`."""
    if call.losses is None or not loss.requires_grad:
        return call.counted
    (weights,) = torch.autograd.grad(loss, call.losses, retain_graph=True, allow_unused=True)
    if weights is None or not (is_used := (weights != 0) & call.counted).any():
        return call.counted
    # Mining for hard examples drops the smallest losses too, but those labels still count.
    is_hard = call.losses > call.losses[is_used].min()
    return call.counted & ~_masked(call.labels, is_used, is_hard)


def _masked(labels: Tensor, is_used: Tensor, is_hard: Tensor) -> Tensor:
    """The positions of the labels that the loss uses nowhere, not even where their loss is high."""
    is_unused = ~torch.isin(labels, labels[is_used].unique())
    return torch.isin(labels, labels[is_hard & is_unused].unique())


def with_aliased_scores(output: Any, target: Any) -> Any:
    """The output with an alias of its class scores, for `labels_with_gradient`.

    The gradient of the alias can be taken in validation too, and calls none of the scores' hooks.
    """
    scores = scores_in(output)
    if scores is None or not isinstance(target, Tensor) or scores.ndim != target.ndim + 1:
        return output
    if torch.is_grad_enabled():
        alias = scores.view_as(scores)
    else:
        with torch.enable_grad():
            alias = differentiable(scores.detach())
    return map_tensors(lambda tensor: alias if tensor is scores else tensor, output)


def labels_with_gradient(loss: Tensor, output: Any, labels: Tensor, axis: int) -> Tensor | None:
    """The labels that a loss written by hand counts, or None if its gradient does not tell."""
    scores = scores_in(output)
    if scores is None or scores.ndim != labels.ndim + 1 or labels.is_floating_point():
        return None
    if scores.movedim(axis, -1).shape[:-1] != labels.shape or scores.grad_fn is None:
        return None
    # A custom function's backward may overwrite what it saved, and so can run only once.
    nodes = walk(loss.grad_fn, partial(is_not, scores.grad_fn))
    if not loss.requires_grad or any(isinstance(node, BackwardCFunction) for node in nodes):
        return None
    (gradient,) = torch.autograd.grad(loss, scores, retain_graph=True, allow_unused=True)
    if gradient is None or not (is_used := (gradient != 0).any(axis)).any():
        return None
    scores, labels = scores.detach().movedim(axis, -1), labels.long()
    own = scores.gather(-1, labels.clamp(0, scores.shape[-1] - 1)[..., None])[..., 0]
    losses = scores.float().logsumexp(-1) - own
    # A hinge or mining passes no gradient for an easy label, nor a clamp for a very wrong one.
    is_hard = (scores.argmax(-1) != labels) & (losses > losses[is_used].min())
    is_hard &= losses < math.log(scores.shape[-1]) + _CLAMPED_LOSS
    counted: Tensor = labels[~_masked(labels, is_used, is_hard)].unique()
    return counted


def scores_in(output: Any) -> Tensor | None:
    tensors = tensors_in(main_part(output))
    return next((tensor for tensor in tensors if tensor.is_floating_point() and tensor.ndim), None)


def accuracy_of(
    output: Any, target: Tensor, loss: Loss | None, axis: int, counted_labels: Tensor | None = None
) -> Accuracy | None:
    """The accuracy, or None unless the targets are classes. `axis` has the output's classes."""
    name = "" if loss is None else loss_name(loss)
    if (scores := scores_in(output)) is None or name in _REGRESSION_LOSSES:
        return None
    scores = scores.detach()
    if name in BINARY_LOSSES and scores.numel() == target.numel():
        predicted = scores.reshape(target.shape) > (0.5 if name == "bce" else 0)
        return Accuracy((predicted == (target > 0.5)).float().mean(), target.numel())
    if target.is_floating_point() and name not in ("ce", "nll"):
        return None
    is_soft = target.is_floating_point() and target.shape == scores.shape and scores.ndim > 1
    target = target.argmax(1) if is_soft else target
    if scores.ndim == target.ndim == 2 and target.shape[1] == 1 < scores.shape[1]:
        target = target[:, 0]
    if scores.ndim != target.ndim + 1 or scores.ndim < 2 or scores.shape[axis] == 1:
        return None
    if (predicted := scores.argmax(axis)).shape != target.shape:
        return None
    # A loss that took a label which is no class, such as -1 or 255, must have ignored it.
    target = target.long()
    counted = (target >= 0) & (target < scores.shape[axis])
    if isinstance(ignored := getattr(loss, "ignore_index", IGNORE_INDEX), int):
        counted &= target != ignored
    weights = loss.weight if isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss) else None
    if weights is not None:
        counted &= weights[target * counted] != 0
    if counted_labels is not None:
        counted &= torch.isin(target, counted_labels)
    judged = scores.movedim(axis, 1), target, counted
    found = _accuracy(predicted, judged, None if is_soft else weights)
    # Under another loss, the scores need not be logits.
    return found if name in ("ce", "nll") else found._replace(judged=None)


def _accuracy(
    predicted: Tensor, judged: tuple[Tensor, Tensor, Tensor], class_weights: Tensor | None
) -> Accuracy:
    _, labels, counted = judged
    count = counted.sum()
    weight = None if class_weights is None else class_weights[labels[counted].long()].sum().item()
    return Accuracy(((predicted == labels) & counted).sum() / count, int(count), weight, judged)
