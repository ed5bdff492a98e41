"""The part of a model's output that narrowing tries to keep, and how a change in it is measured."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workbench.analysis.drift import drift
from workbench.conventions import LOGITS_OUTPUT
from workbench.execution.losses import main_part
from workbench.model.nested import is_real_or_complex, tensors_in
from workbench.model.overlap import Overlap

# Outputs are compared on at most so many values of a batch. A language model has far more.
_MAX_COMPARED = 2**22


class CalibrationBatch(NamedTuple):
    """A batch of the bench's data, as the model takes it."""

    example: Any
    # It only shows whether the outputs are scores of classes. The labels are never used.
    target: Any
    size: int
    # For a batch of sequences, the positions that are not padding.
    positions: Tensor | None


# Draws a bounded sample of the data for a model, in batches of at most so many samples.
DrawBatches = Callable[[nn.Module, int], list[CalibrationBatch]]


class Outputs(NamedTuple):
    """A model's predictions without their padding."""

    tensors: list[Tensor]
    # Whether they are one tensor with the classes' scores along its last axis.
    are_scores: bool

    @classmethod
    def of(cls, output: Any, batch: CalibrationBatch) -> "Outputs":
        floats = [t for t in tensors_in(main_part(output)) if t.is_floating_point()]
        tensors = [t for t in floats if t.ndim] or [t[None] for t in floats]
        are_scores = len(tensors) == 1 and _are_scores(tensors[0], output, batch.target)
        if (real := batch.positions) is not None:
            is_padded = [t.ndim > 2 and t.shape[:2] == real.shape for t in tensors]
            pairs = zip(tensors, is_padded, strict=True)
            tensors = [t[real.to(t.device)] if padded else t for t, padded in pairs]
        return cls([t.flatten(0, -2) for t in tensors] if are_scores else tensors, are_scores)

    def probe(self, generator: torch.Generator) -> Tensor:
        """A random projection. Its squared change is, on average, the outputs' squared error.

        For scores it is the margin of a class that is drawn from the model's own prediction, so
        unlikely classes count little, as in the Fisher information.
        """
        total = torch.zeros((), device="cpu")
        for tensor in self.tensors:
            values = _margins(tensor.float(), generator) if self.are_scores else tensor.float()
            total = total + (values * random_signs(values.shape, generator).to(values.device)).sum()
        return total

    def sample(self) -> "Outputs":
        """Few enough of the rows to keep and to compare."""
        steps = (t.numel() // _MAX_COMPARED + 1 for t in self.tensors)
        kept = [t.detach()[::step].clone() for t, step in zip(self.tensors, steps, strict=True)]
        return self._replace(tensors=kept)


def distance(old: Sequence[Outputs], new: Sequence[Outputs], overlaps: Sequence[Overlap]) -> float:
    """The relative error of the outputs or, for scores, the Hellinger distance of the classes."""

    def compared(batches: Sequence[Outputs]) -> list[Tensor]:
        pairs = ((t, each.are_scores) for each in batches for t in each.tensors)
        return [t.float().softmax(-1).sqrt() if are_scores else t for t, are_scores in pairs]

    return drift(compared(old), compared(new), overlaps).relative


def random_signs(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    return torch.randint(2, tuple(shape), generator=generator, device="cpu").float() * 2 - 1


def _are_scores(tensor: Tensor, output: Any, target: Any) -> bool:
    if tensor.ndim not in (2, 3) or tensor.shape[-1] < 2:
        return False
    if isinstance(target, Tensor):
        return not is_real_or_complex(target) and target.shape == tensor.shape[:-1]
    return isinstance(output, Mapping) and output.get(LOGITS_OUTPUT) is tensor


def _margins(scores: Tensor, generator: torch.Generator) -> Tensor:
    """For each row, the log-odds of one class against all the others."""
    chance = torch.rand(len(scores), 1, generator=generator, device="cpu").to(scores.device)
    cumulative = scores.detach().softmax(-1).cumsum(-1)
    drawn = torch.searchsorted(cumulative, chance).clamp_max(scores.shape[-1] - 1)
    others = scores.scatter(-1, drawn, torch.finfo(scores.dtype).min)
    return scores.gather(-1, drawn)[:, 0] - others.logsumexp(-1)
