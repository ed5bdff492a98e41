"""The text of an example's tokens, for the axes of charts."""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal, Self

from torch import Tensor, nn
from torch.nn import functional as F

from workbench import conventions
from workbench.execution.bounds import IGNORE_INDEX
from workbench.execution.losses import is_tokens
from workbench.execution.text import Tokenizer, decoder_start
from workbench.execution.tokens import input_names, is_seq2seq
from workbench.model.arguments import arguments_of
from workbench.model.devices import as_tensors

# One sample's tokens, with None for padding.
Labels = list[str | None]


@dataclass(frozen=True)
class TokenLabels:
    """By sample, the tokens of the model's input, and those of its decoder if it has one."""

    inputs: list[Labels]
    decoder: list[Labels]

    @classmethod
    def of(
        cls, model: nn.Module, example: Any, tokenizer: Tokenizer, padding: Tensor | None
    ) -> Self:
        """`padding` is the mask to use if the example has none."""
        args, kwargs = arguments_of(as_tensors(example), model)
        named = dict(zip(input_names(model), args, strict=False)) | kwargs
        ids = named.get(conventions.TOKEN_INPUT, next(iter((*args, *kwargs.values())), None))
        answer, mask = named.get(conventions.DECODER_TOKENS), named.get(conventions.DECODER_MASK)
        labels = named.get(conventions.LABELS_INPUT)
        if answer is None and is_tokens(labels) and is_seq2seq(model):
            answer = F.pad(labels[:, :-1], (1, 0), value=decoder_start(model))
            mask = labels != IGNORE_INDEX
        text = cache(partial(token_text, tokenizer))

        def decoded(ids: Any, mask: Any) -> list[Labels]:
            if not is_tokens(ids):
                return []
            if isinstance(mask, Tensor) and mask.shape == ids.shape:
                ids = ids.cpu().long().masked_fill(mask.cpu() == 0, -1)
            return [[text(token) if token >= 0 else None for token in row] for row in ids.tolist()]

        return cls(
            decoded(ids, named.get(conventions.PADDING_INPUT, padding)), decoded(answer, mask)
        )

    def along(
        self, path: str, sample: int, length: int, role: Literal["queries", "keys", ""] = ""
    ) -> Labels | None:
        """The labels for an axis of a row's attention or output, if it has one for each token."""
        sides = [side[sample] for side in (self.inputs, self.decoder) if sample < len(side)]
        fitting = [labels for labels in sides if len(labels) == length]
        if len(fitting) < 2:
            return fitting[0] if fitting else None
        names = path.partition(":")[0].split(".")
        if any(map(conventions.CROSS_ATTENTION.fullmatch, names)):
            return {"queries": fitting[1], "keys": fitting[0]}.get(role)
        return fitting[conventions.ENCODER not in names]


def token_text(tokenizer: Tokenizer, token: int) -> str:
    """A token as it reads, with white space and control characters made visible."""
    try:
        text = str(tokenizer.decode([token]))
    except (LookupError, ValueError):  # A model's vocabulary may be padded beyond the tokenizer's.
        text = ""
    if not text or "\N{REPLACEMENT CHARACTER}" in text:  # It is only a part of a character.
        return f"[{token}]"
    text = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    return text if text.strip() else "\N{OPEN BOX}" * len(text)
