"""The kinds that turn indices into vectors: embeddings and one-hot encoding."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from workbench.catalog.holders import as_tensor
from workbench.catalog.layer import Layer
from workbench.catalog.registry import register
from workbench.errors import TableError
from workbench.rows.row import Row


class EmbedPos(Layer):
    """A learned vector for each position on the input's last axis. It ignores the values."""

    def __init__(self, max_length: int, embedding_dim: int) -> None:
        super().__init__()
        self.max_length, self.embedding_dim = max_length, embedding_dim
        self.pos = nn.Parameter(torch.zeros(1, max_length, embedding_dim))

    def forward(self, x: Tensor) -> Tensor:
        return self.pos[:, : x.shape[-1]]


class EmbedSeq(Layer):
    """`tok(x) + pos(x)`: token and position embeddings."""

    def __init__(self, num_embeddings: int, embedding_dim: int, max_length: int):
        super().__init__()
        self.tok = nn.Embedding(num_embeddings, embedding_dim)
        self.pos = EmbedPos(max_length, embedding_dim)

    def forward(self, x: Tensor) -> Any:
        return self.tok(x) + self.pos(x)


class OneHot(Layer):
    """Appends an axis of classes. The result is float32 unless `dtype` says otherwise."""

    def __init__(self, num_classes: int = -1, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.num_classes, self.dtype = num_classes, dtype

    def forward(self, x: Tensor) -> Tensor:
        codes = nn.functional.one_hot(x, self.num_classes)
        return codes.to(self.dtype or torch.float32)


def _given_weight(row: Row) -> Row:
    """Move a `weight` option into the row's parameters. Its shape may give the two sizes."""
    options, args = dict(row.options), row.args
    keys = [key for key in options if key.lstrip("_") in ("weight", "freeze")]
    given = {key.lstrip("_"): options.pop(key) for key in keys}
    if args and isinstance(args[0], list | tuple | np.ndarray | Tensor):
        given, args = given | dict(zip(("weight", "freeze"), args, strict=False)), ()
    if given.get("freeze"):
        options["@frozen"] = ["weight"]
    if given.get("weight") is None:
        return replace(row, options=options)
    weight = as_tensor("weight", given["weight"], real=True)
    if weight.ndim != 2:
        raise TableError(f"weight must have two axes, not {weight.ndim}.")
    sized = args or options.keys() & {"num_embeddings", "rows"}
    args = args if sized else tuple(weight.shape)
    return replace(row, options=options, args=args, parms={"weight": weight})


_TOKENS: dict[str, Any] = {"inputs": [(2, 5)], "index_inputs": (0,)}
_TABLE = {"num_embeddings": 10, "embedding_dim": 4}

register("embed", nn.Embedding, "embedding", example=_TABLE, to_columns=_given_weight, **_TOKENS)
register(
    "embedbag",
    nn.EmbeddingBag,
    "embedding",
    example=_TABLE,
    choices={"mode": ("sum", "mean", "max")},
    to_columns=_given_weight,
    **_TOKENS,
)
register(
    "embedpos", EmbedPos, "embedding", example={"max_length": 8, "embedding_dim": 4}, **_TOKENS
)
register(
    "embedseq",
    EmbedSeq,
    "embedding",
    example=_TABLE | {"max_length": 8},
    implied=True,
    read={
        "num_embeddings": lambda module: module.tok.num_embeddings,
        "embedding_dim": lambda module: module.tok.embedding_dim,
        "max_length": lambda module: module.pos.max_length,
    },
    **_TOKENS,
)
register(
    "onehot",
    OneHot,
    "embedding",
    differentiable=False,
    equivalent="torch.nn.functional.one_hot",
    example={"num_classes": 5},
    **_TOKENS,
)
