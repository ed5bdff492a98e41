"""The loss and the accuracy of a batch."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from workbench.engine.devices import call_arguments, follow
from workbench.engine.nested import tensors_in
from workbench.probe.feeding import is_annotations, suited
from workbench.probe.losses import (
    Loss,
    class_axis,
    compute_loss,
    is_binary,
    loss_name,
    main_part,
    own_loss,
    prediction,
    usual_loss,
)
from workbench.rows.errors import TableError
from workbench.training.data import Batch

_BINARY = ("bce", "bcelogits")
# The label that torch's losses pass over, unless they are told another.
_IGNORED = -100


class NoLoss(TableError):
    pass


class Score(NamedTuple):
    loss: Tensor
    # None unless the targets are classes.
    accuracy: Tensor | None
    # How many targets both are means over.
    weight: int


class Objective:
    def __init__(self, loss: Loss | None, targets: Any) -> None:
        """`targets` are all of the data's, if they are known."""
        self._given, self._targets = loss, targets
        self.forget()

    def forget(self) -> None:
        """An edit may have changed which loss suits the model's output."""
        self._loss = self._given
        self._axis: int | None = None

    @property
    def name(self) -> str:
        """The short name of the loss, if it has one and has been chosen."""
        return loss_name(self._loss) if self._loss else ""

    def score(self, model: nn.Module, batch: Batch) -> Score:
        example, target = suited(model, *batch, self._given)
        args, kwargs = call_arguments(example, model)
        return self.judge(model(*args, **kwargs), follow(target, model), args, kwargs)

    def judge(self, output: Any, target: Any, args: Any, kwargs: dict[str, Any]) -> Score:
        """`args` and `kwargs` are what the model made the output from."""
        if self._loss is None and target is None:
            if (loss := own_loss(output)) is None:
                raise NoLoss(
                    "The data has no targets, and the model returns no loss of its own. Give data "
                    "as (x, y), name a dict's target with target_column=, or pass a function of "
                    "the output as loss=."
                )
            # Only a classifier's labels line up with its output; a language model shifts them.
            labels, count = kwargs.get("labels"), _samples(args, kwargs)
            if isinstance(labels, Tensor) and labels.ndim == 1:
                return Score(loss, _accuracy(output, labels, "", 1, _IGNORED), count)
            return Score(loss, None, count)
        chosen = self._choose(output, target)
        loss, _ = compute_loss(output, target, chosen, self._axis)
        if not isinstance(target, Tensor):
            return Score(loss, None, _samples(args, kwargs))
        ignored = getattr(chosen, "ignore_index", _IGNORED)
        weight = target.numel() if target.is_floating_point() else int((target != ignored).sum())
        accuracy = _accuracy(output, target, loss_name(chosen), self._axis or 1, ignored)
        return Score(loss, accuracy, weight)

    def _choose(self, output: Any, target: Any) -> Loss:
        """Once, since a later batch may look different, and validation has no graph to tell by."""
        if self._loss is None:
            self._loss = usual_loss(prediction(output), target)
            known = self._targets
            if self._loss in _BINARY and isinstance(known, Tensor) and not is_binary(known):
                self._loss = "mse"
        if self._given is None and self._loss in _BINARY and not is_binary(target):
            raise TableError(
                "The first targets were all 0 or 1, and so taken for labels, but later ones are "
                'not. For counts, pass loss="mse" or "poissonnll".'
            )
        if self._axis is None and isinstance(target, Tensor) and (scores := _scores(output)):
            is_torchs = not isinstance(self._loss, str) and loss_name(self._loss)
            self._axis = 1 if is_torchs else class_axis(scores[0], target)
        return self._loss


def _samples(args: Any, kwargs: dict[str, Any]) -> int:
    given = [*args, *kwargs.values()]
    return len(next(filter(is_annotations, given), None) or tensors_in(given)[0])


def _scores(output: Any) -> list[Tensor]:
    return [
        tensor
        for tensor in tensors_in(main_part(output))
        if tensor.is_floating_point() and tensor.ndim
    ]


def _accuracy(output: Any, target: Tensor, loss: str, axis: int, ignored: int) -> Tensor | None:
    if not (floats := _scores(output)) or loss in ("mse", "l1", "huber", "smoothl1", "poissonnll"):
        return None
    scores = floats[0].detach()
    if loss in _BINARY and scores.numel() == target.numel():
        guesses = scores.reshape(target.shape) > (0.5 if loss == "bce" else 0)
        return (guesses == (target > 0.5)).float().mean()
    if target.is_floating_point() and loss not in ("ce", "nll"):
        return None
    if target.is_floating_point() and target.shape == scores.shape and scores.ndim > 1:
        target = target.argmax(1)
    if scores.ndim == target.ndim == 2 and target.shape[1] == 1 < scores.shape[1]:
        target = target[:, 0]
    if scores.ndim != target.ndim + 1 or scores.ndim < 2:
        return None
    guesses, counted = scores.argmax(axis), target != ignored
    if guesses.shape != target.shape:
        return None
    return ((guesses == target) & counted).sum() / counted.sum()
