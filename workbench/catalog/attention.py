"""The kinds for attention: torch's multi-head attention, and a fused self-attention."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from workbench.catalog.layer import Layer
from workbench.catalog.registry import register


class SelfAttention(Layer):
    """Fused self-attention over (batch, time, features), with an optional additive mask."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        norm: bool = False,
        causal: bool = False,
    ) -> None:
        super().__init__()
        if not 0 < num_heads < embed_dim or embed_dim % num_heads:
            raise ValueError("num_heads must divide embed_dim, and be smaller")
        self.embed_dim, self.num_heads, self.causal = embed_dim, num_heads, causal
        if norm:
            self.norm = nn.LayerNorm(embed_dim)
        self.add_module("in", nn.Linear(embed_dim, 3 * embed_dim, bias=not norm))
        self.drop = nn.Dropout(dropout)
        self.out = nn.Linear(embed_dim, embed_dim)

    def forward(self, x: Tensor, mask: Any = None, padding_mask: None = None) -> Any:
        if padding_mask is not None:
            cause = "selfattention takes no padding mask. Add it to the mask instead."
            raise RuntimeError(cause)
        length = x.shape[-2]
        projected = getattr(self, "in")(self.norm(x) if hasattr(self, "norm") else x)
        by_head = projected.unflatten(-1, (3, self.num_heads, -1))
        q, k, v = by_head.transpose(-4, -2).unbind(-3)
        if mask is not None:
            mask = self._additive(mask[..., :length, :length], q)
        if type(self.drop) in (nn.Dropout, nn.Identity):
            # The fused kernel drops attention weights itself, so the child only holds the rate.
            rate = getattr(self.drop, "p", 0.0) * self.drop.training
            causal = self.causal and mask is None
            heads = F.scaled_dot_product_attention(q, k, v, mask, rate, causal)
        else:
            mask = self._additive(q.new_zeros(1), q) if mask is None else mask
            scores = q @ k.mT / math.sqrt(q.shape[-1]) + mask
            heads = self.drop(scores.softmax(-1)) @ v
        return self.out(heads.transpose(-3, -2).flatten(-2))

    def _additive(self, mask: Tensor, q: Tensor) -> Tensor:
        if mask.dtype == torch.bool:  # Torch's own layers disagree on what True means.
            raise RuntimeError("The mask is additive: 0 to attend, -inf not to.")
        if self.causal:
            mask = mask + q.new_full((q.shape[-2],) * 2, -math.inf).triu(1)
        return mask.to(q.dtype)


register(
    "attention",
    nn.MultiheadAttention,
    "attention",
    example={"embed_dim": 4, "num_heads": 2},
    inputs=[(3, 2, 4)] * 3,
    implied=True,
    read={
        "bias": lambda module: module.in_proj_bias is not None,
        "add_bias_kv": lambda module: module.bias_k is not None,
    },
    stacked={"in_proj": 3},
    reads=("embed_dim", -1),
    follows={"kdim": "embed_dim", "vdim": "embed_dim"},
)
register(
    "selfattention",
    SelfAttention,
    "attention",
    example={"embed_dim": 4, "num_heads": 2},
    inputs=[(2, 3, 4)],
    implied=True,
    read={
        "dropout": lambda module: getattr(module.drop, "p", 0.0),
        "norm": lambda module: hasattr(module, "norm"),
    },
    reads=("embed_dim", -1),
)
