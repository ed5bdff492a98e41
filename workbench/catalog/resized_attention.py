"""What torch's multi-head attention becomes when its heads no longer add up to its input."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class ResizedAttention(nn.Module):
    """Has the tensors and the call of `nn.MultiheadAttention`, and any number of heads.

    It has no constructor, since an edit makes it from such a module.
    """

    head_dim: int
    dropout: float
    batch_first: bool
    in_proj_weight: Tensor | None
    in_proj_bias: Tensor | None
    out_proj: nn.Linear

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if query.is_nested:  # That is how torch's encoder leaves out the padding.
            rows = [self.forward(x, x, x, need_weights=False)[0] for x in query.unbind()]
            return torch.nested.as_nested_tensor(rows), None
        time = 0 if not self.batch_first else -2
        q, k, v = (
            x.movedim(time, -2).unflatten(-1, (-1, self.head_dim)).transpose(-3, -2)
            for x in self._project(query, key, value)
        )
        mask = self._mask(attn_mask, key_padding_mask, q)
        rate, weights = self.dropout * self.training, None
        if need_weights:
            scores = q @ k.mT / math.sqrt(self.head_dim)
            weights = (scores if mask is None else scores + mask).softmax(-1)
            weights = F.dropout(weights, rate)
            heads = weights @ v
            weights = weights.mean(-3) if average_attn_weights else weights
        else:
            is_causal = is_causal and mask is None
            heads = F.scaled_dot_product_attention(q, k, v, mask, rate, is_causal)
        merged = heads.transpose(-3, -2).flatten(-2).movedim(-2, time)
        return self.out_proj(merged), weights

    def _project(self, *inputs: Tensor) -> list[Tensor]:
        if self.in_proj_weight is None:
            weights = [getattr(self, f"{name}_proj_weight") for name in "qkv"]
        else:
            weights = [*self.in_proj_weight.chunk(3)]
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return list(map(F.linear, inputs, weights, biases))

    def _mask(self, pairs: Tensor | None, keys: Tensor | None, q: Tensor) -> Tensor | None:
        """The sum of both masks, as numbers to add to the scores."""
        if pairs is not None and pairs.ndim == 3 and q.ndim == 4:
            pairs = pairs.unflatten(0, (len(q), -1))
        total = None
        for mask in (pairs, None if keys is None else keys[..., None, None, :]):
            if mask is not None:
                if mask.dtype == torch.bool:
                    mask = q.new_zeros(mask.shape).masked_fill(mask, -math.inf)
                total = mask if total is None else total + mask
        return total
