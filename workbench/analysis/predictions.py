"""The classes or next tokens that a model finds likeliest for a batch's first sample."""

from typing import Any

import torch
from torch import Tensor

from workbench import conventions
from workbench.analysis.token_labels import token_text
from workbench.execution.losses import is_tokens
from workbench.execution.observers import Execution
from workbench.execution.text import Tokenizer
from workbench.execution.tokens import is_vocabulary
from workbench.model.nested import tensors_in

# Each label with its probability, the likeliest first.
Predictions = list[tuple[str, float]]
_COUNT = 5


def predictions(
    done: Execution, scores: Tensor, target: Any, tokenizer: Tokenizer | None
) -> Predictions | None:
    """None unless the scores are a classifier's or a language model's."""
    if not (scores.is_floating_point() and scores.ndim in (2, 3) and scores.shape[-1] > 1):
        return None
    if scores.ndim == 2:
        is_regression = isinstance(target, Tensor) and target.shape == scores.shape
        config = getattr(done.model, conventions.CONFIG, None)
        names = getattr(config, conventions.LABEL_NAMES, None) or {}
        top = [] if is_regression else _top(scores[0])
        return [(str(names.get(at, at)), share) for at, share in top] or None
    takes_tokens = any(map(is_tokens, tensors_in((done.args, done.kwargs))))
    if not (takes_tokens and is_vocabulary(done.model, scores.shape[-1])):
        return None
    mask, last = done.kwargs.get(conventions.PADDING_INPUT), -1
    if isinstance(mask, Tensor) and mask.shape == scores.shape[:2] and mask[0].any():
        last = int(mask[0].nonzero()[-1])
    return [
        (str(at) if tokenizer is None else token_text(tokenizer, at), share)
        for at, share in _top(scores[0, last])
    ]


def _top(scores: Tensor) -> list[tuple[int, float]]:
    scores = scores.to(torch.float32)
    are_shares = bool(scores.min() >= 0 and (scores.sum() - 1).abs() < 1e-2)
    shares, places = (scores if are_shares else scores.softmax(0)).topk(min(_COUNT, len(scores)))
    return list(zip(places.tolist(), shares.tolist(), strict=True))
