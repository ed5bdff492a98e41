"""The loss and the accuracy of a batch."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from workbench.engine.devices import call_arguments, follow
from workbench.engine.nested import tensors_in
from workbench.probe.losses import Loss, compute_loss, loss_name, own_loss, prediction, usual_loss
from workbench.rows.errors import TableError
from workbench.training.data import Batch


class Score(NamedTuple):
    loss: Tensor
    # None unless the targets are classes.
    accuracy: Tensor | None
    # How many targets both are means over.
    weight: int


class Objective:
    def __init__(self, loss: Loss | None) -> None:
        self._given = self._loss = loss

    def forget(self) -> None:
        """An edit may have changed which loss suits the model's output."""
        self._loss = self._given

    def score(self, model: nn.Module, batch: Batch) -> Score:
        args, kwargs = call_arguments(batch[0], model)
        output, target = model(*args, **kwargs), follow(batch[1], model)
        if self._loss is None and target is None:
            if (loss := own_loss(output)) is None:
                raise TableError(
                    "The data has no targets, and the model returns no loss of its own. Give data "
                    "as (x, y), or pass a function of the output as loss=."
                )
            # Only a classifier's labels line up with its output; a language model shifts them.
            labels, count = kwargs.get("labels"), len(tensors_in((args, kwargs))[0])
            if isinstance(labels, Tensor) and labels.ndim == 1:
                return Score(loss, _accuracy(output, labels, ""), count)
            return Score(loss, None, count)
        if self._loss is None:
            # Once, since a later batch may look different, and validation has no graph to tell by.
            self._loss = usual_loss(prediction(output), target)
        loss, _ = compute_loss(output, target, self._loss)
        if not isinstance(target, Tensor):
            return Score(loss, None, len(tensors_in((args, kwargs))[0]))
        weight = target.numel() if target.is_floating_point() else int((target != -100).sum())
        return Score(loss, _accuracy(output, target, loss_name(self._loss)), weight)


def _accuracy(output: Any, target: Tensor, loss: str) -> Tensor | None:
    floats = [tensor for tensor in tensors_in(output) if tensor.is_floating_point() and tensor.ndim]
    if not floats or loss in ("mse", "l1", "huber", "smoothl1", "poissonnll"):
        return None
    scores = floats[0].detach()
    if loss in ("bce", "bcelogits") and scores.numel() == target.numel():
        guesses = scores.reshape(target.shape) > (0.5 if loss == "bce" else 0)
        return (guesses == (target > 0.5)).float().mean()
    if target.is_floating_point() and loss not in ("ce", "nll"):
        return None
    if target.is_floating_point() and target.shape == scores.shape and scores.ndim > 1:
        target = target.argmax(1)
    if scores.ndim == target.ndim == 2 and target.shape[1] == 1 < scores.shape[1]:
        target = target[:, 0]
    if scores.ndim != target.ndim + 1:
        return None
    guesses = scores.argmax(-1 if scores.shape[:-1] == target.shape else 1)
    if guesses.shape != target.shape:
        return None
    # torch's losses pass over negative labels too.
    return (guesses == target).sum() / (target >= 0).sum()
