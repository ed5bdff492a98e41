"""Turns text into a model's example, with the user's tokenizer."""

from collections.abc import Sequence
from reprlib import repr as brief
from typing import Any, Protocol

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from workbench import conventions
from workbench.conventions import PADDING_INPUT, TOKEN_INPUT
from workbench.errors import TableError
from workbench.execution.bounds import IGNORE_INDEX
from workbench.execution.tokens import generates, input_names, is_seq2seq
from workbench.model.read import unwrap


class Tokenizer(Protocol):
    """What the tokenizers of transformers, tokenizers, tiktoken and SentencePiece all have."""

    def encode(self, text: str, /) -> Any: ...

    def decode(self, ids: list[int], /) -> Any: ...


def require_tokenizer(tokenizer: Any) -> None:
    has_methods = all(callable(getattr(tokenizer, name, None)) for name in ("encode", "decode"))
    if not (tokenizer is None or has_methods):
        raise TableError(
            "tokenizer is an object with the methods encode and decode, such as "
            f'AutoTokenizer.from_pretrained("gpt2"), not {brief(tokenizer)}.'
        )


def encode_text(
    model: nn.Module, example: Any, target: Any, tokenizer: Tokenizer | None
) -> tuple[Any, Any]:
    """The example, and a language model's target, as tokens where they are text."""
    require_tokenizer(tokenizer)
    texts = texts_in(example)
    if tokenizer is None:
        if texts and TOKEN_INPUT in input_names(model)[:1]:
            raise TableError("The model takes tokens, not text.", hint="Pass tokenizer= too.")
        return example, target
    if (answers := texts_in(target)) and any(map(generates, model.modules())):
        labels, is_token = _padded(answers, tokenizer, is_left=_pads_left(model, tokenizer))
        target = labels.masked_fill(is_token == 0, IGNORE_INDEX)
    if not texts:
        return example, target
    ids, mask = _padded(texts, tokenizer, is_left=_pads_left(model, tokenizer))
    is_causal = answers and isinstance(target, Tensor) and not is_seq2seq(model)
    if is_causal and target.shape != ids.shape:
        raise TableError("A causal language model's target is the same text as its example.")
    names = input_names(model)
    if TOKEN_INPUT not in names and PADDING_INPUT not in names:
        return ids, target
    inputs = {TOKEN_INPUT if TOKEN_INPUT in names else names[0]: ids}
    if PADDING_INPUT in names:
        inputs[PADDING_INPUT] = mask
    if target is None and is_seq2seq(model):  # The first step of generating an answer.
        inputs[conventions.DECODER_TOKENS] = torch.full((len(ids), 1), decoder_start(model))
    return inputs, target


def padding_mask(model: nn.Module, example: Any, tokenizer: Tokenizer) -> Tensor | None:
    """Which of a text's positions have tokens. Not every model is given this."""
    texts = texts_in(example)
    return _padded(texts, tokenizer, is_left=_pads_left(model, tokenizer))[1] if texts else None


def decoder_start(model: nn.Module) -> int:
    """The token with which an encoder-decoder model begins its answer."""
    config = getattr(unwrap(model), conventions.CONFIG, None)
    return getattr(config, conventions.DECODER_START, None) or 0


def texts_in(value: Any) -> list[str]:
    """The strings of a batch of text, and none for any other value."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, pd.Series) or (isinstance(value, np.ndarray) and value.ndim == 1):
        value = value.tolist() if value.dtype.kind in "OUT" else ()
    if not (isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)):
        return []
    return list(value)


def _pads_left(model: nn.Module, tokenizer: Tokenizer) -> bool:
    return getattr(tokenizer, conventions.PADDING_SIDE, "") == "left" and not is_seq2seq(model)


def _padded(texts: Sequence[str], tokenizer: Tokenizer, *, is_left: bool) -> tuple[Tensor, Tensor]:
    """The ids and their mask. GPT-2's tokenizer would refuse to pad, as it has no token for it."""
    fillers = (getattr(tokenizer, name, None) for name in conventions.PADDING_TOKENS)
    filler = next((each for each in fillers if isinstance(each, int)), 0)
    encoded = [tokenizer.encode(text) for text in texts]
    rows = [torch.as_tensor(getattr(each, conventions.ENCODED_IDS, each)) for each in encoded]
    ids = torch.full((len(rows), max(map(torch.numel, rows))), filler)
    mask = torch.zeros_like(ids)
    for at, (text, row) in enumerate(zip(texts, rows, strict=True)):
        if not (count := row.numel()):
            raise TableError(f"The text {brief(text)} has no tokens.")
        places = slice(-count, None) if is_left else slice(count)
        ids[at, places], mask[at, places] = row.flatten(), 1
    return ids, mask
