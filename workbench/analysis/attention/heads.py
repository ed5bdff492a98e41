"""Switches attention heads off in a pass, whichever way the attention is computed."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from workbench.analysis.attention.listener import MULTI_HEAD, SOFTMAXES
from workbench.analysis.attention.weights import (
    Attention,
    ExplicitWeights,
    FusedWeights,
    require_index,
)
from workbench.execution.observers import Execution, Observer


class HeadMask(TorchFunctionMode, Observer):
    """Gives some heads an output of zero, in attentions that an earlier pass has found.

    The heads are numbered as in the attention maps. `batch` is the shape of the model's input.
    """

    def __init__(
        self, attentions: Sequence[Attention], batch: Sequence[int], heads: Sequence[int]
    ) -> None:
        super().__init__()
        # By the row whose own code runs it, and what tells the call from that row's others.
        self._masks: dict[tuple[str, str, Any], Tensor] = {}
        for found in attentions:
            weights, row = found.weights, found.callers[-1]
            mask = torch.zeros(weights.shape[:-2], dtype=torch.bool, device="cpu")
            by_head = mask.view(math.prod(found.counts(batch)), -1)
            for head in heads:
                require_index("head", head, by_head.shape[1], found.row)
                by_head[:, head] = True
            if isinstance(weights, ExplicitWeights):
                order = sorted(range(len(weights.order)), key=weights.order.__getitem__)
                whole = mask[..., None, None].expand(weights.shape).reshape(weights.sizes)
                self._masks[row, "softmax", weights.made] = whole.permute(order)
            elif isinstance(weights, FusedWeights):
                self._masks[row, "fused", mask.numel()] = mask
            else:
                self._masks[row, "multi_head", None] = by_head[0]

    def around_forward(self, execution: Execution) -> Self:
        self._stack = execution.stack
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").strip("_")
        if name == "multi_head_attention_forward":
            return func(**self._without_heads(MULTI_HEAD.bind(*args, **kwargs).arguments))
        result, mask = func(*args, **kwargs), None
        if name in SOFTMAXES:
            mask = self._mask("softmax", tuple(result.shape))
        elif name == "scaled_dot_product_attention":
            mask = self._mask("fused", result.shape[:-2].numel())
            mask = None if mask is None else mask.reshape(*result.shape[:-2], 1, 1)
        return result if mask is None else result.masked_fill(mask.to(result.device), 0)

    def _without_heads(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The heads' outputs never leave this function, so its projection ignores them."""
        if (mask := self._mask("multi_head", None)) is None:
            return arguments
        weight = arguments["out_proj_weight"]
        columns = mask.repeat_interleave(weight.shape[1] // len(mask)).to(weight.device)
        return arguments | {"out_proj_weight": weight.masked_fill(columns, 0)}

    def _mask(self, way: str, size: Any) -> Tensor | None:
        row = self._stack[-1].row if self._stack else ""
        return self._masks.get((row, way, size))
