"""The weights of one attention, worked out from its queries and keys when they are asked for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from workbench.analysis.attention.recompute import Recipe
from workbench.errors import TableError, describe_row
from workbench.model.nested import map_tensors
from workbench.rows.row import is_within

_LISTED = 12


class Weights(Protocol):
    """Attention weights that are computed a slice at a time, since all of them may not fit."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Any leading axes, then queries and keys."""

    def part(self, start: int, stop: int) -> Tensor:
        """A slice of the first axis."""


@dataclass(frozen=True)
class Attention:
    """One attention that a pass computed, with the row that it belongs to."""

    row: str
    # The rows that were under way. A shared row's path is no prefix of its children's.
    callers: tuple[str, ...]
    # The shape of the row's first input, which tells heads from samples where one axis has both.
    given: tuple[int, ...]
    weights: Weights

    def counts(self, batch: Sequence[int]) -> tuple[int, int]:
        """The number of samples, and of windows in each, for a model input of the shape `batch`."""
        groups = self._groups(batch)
        # A sequence may have its batch axis second.
        if not batch or groups in batch[: 1 if len(batch) > 3 else 2] or groups % batch[0]:
            return groups, 1
        return batch[0], groups // batch[0]

    def heads(self, batch: Sequence[int], sample: int, window: int) -> Tensor:
        """The weights of one sample and window, as heads × queries × keys."""
        samples, windows = self.counts(batch)
        require_index("sample", sample, samples, self.row)
        require_index("window", window, windows, self.row)
        shape = self.weights.shape
        step, group = shape[0] // (samples * windows), sample % samples * windows + window % windows
        with torch.no_grad():
            return self.weights.part(group * step, (group + 1) * step).reshape(-1, *shape[-2:])

    def _groups(self, batch: Sequence[int]) -> int:
        """How many sets of heads there are."""
        first, queries, given = self.weights.shape[0], self.weights.shape[-2], self.given
        if len(self.weights.shape) > 3:
            return first
        if len(given) == 2 and given[0] == queries != first:  # One sequence, with no batch axis.
            return 1
        sizes = [*batch[:1]]
        if len(given) == 3 and queries in given[:2]:
            sizes.insert(0, given[0] * given[1] // queries)
        return next((size for size in sizes if size and first % size == 0), first)


def attention_of(found: Sequence[Attention], path: str, call: int) -> tuple[Attention, int]:
    """The row's own attention, or that of the one row inside it, and its number of calls."""
    inside = [a for a in found if path in a.callers or is_within(a.row, path)]
    calls = [a for a in inside if a.row == path] or inside
    if len({a.row for a in calls}) == 1:
        require_index("call", call, len(calls), path)
        return calls[call], len(calls)
    rows = list(dict.fromkeys(a.row for a in inside or found))
    names = ", ".join(f'"{row}"' if row else describe_row(row) for row in rows[:_LISTED])
    names += f" and {len(rows) - _LISTED} more" * (len(rows) > _LISTED)
    if inside:
        raise TableError(f"It has several attentions. Choose one of {names}.", row=path)
    others = f"These rows do: {names}." if rows else "No row did in this pass."
    raise TableError(f"It computes no attention. {others}", row=path)


def require_index(name: str, index: int, count: int, row: str) -> None:
    if not hasattr(index, "__index__") or not -count <= index < count:
        known = f"They are numbered 0 to {count - 1}." if count > 1 else f"It has only {name} 0."
        raise TableError(f"It has no {name} {index!r}. {known}", row=row)


@dataclass(frozen=True)
class FusedWeights:
    """A call of `scaled_dot_product_attention`, which never shows its weights."""

    query: Tensor
    key: Tensor
    mask: Tensor | None
    causal: bool
    scale: float | None
    grouped: bool

    @property
    def shape(self) -> tuple[int, ...]:
        keys = (*self.key.shape[:-3], 1) if self.grouped else self.key.shape[:-2]
        leading = torch.broadcast_shapes(self.query.shape[:-2], keys) or (1,)
        return (*leading, self.query.shape[-2], self.key.shape[-2])

    def part(self, start: int, stop: int) -> Tensor:
        shape, key = self.shape, self.key
        if self.grouped:
            key = key.repeat_interleave(shape[-3] // key.shape[-3], -3)
        query, key = (t.expand(*shape[:-2], -1, -1)[start:stop] for t in (self.query, key))
        dtype = torch.promote_types(query.dtype, torch.float32)
        scale = query.shape[-1] ** -0.5 if self.scale is None else self.scale
        scores = query.to(dtype) @ key.to(dtype).mT * scale
        if self.mask is not None:
            mask = self.mask.expand(shape)[start:stop]
            scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
        if self.causal:
            scores = scores + _causal(scores, *shape[-2:])
        # The kernel gives a query that may see no key zeros, where a softmax gives NaN.
        return scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)


@dataclass(frozen=True)
class MultiHeadWeights:
    """A call of `multi_head_attention_forward`, by the names of its arguments."""

    arguments: dict[str, Any]

    @property
    def shape(self) -> tuple[int, ...]:
        given = self.arguments
        query, static = given["query"], given["static_k"]
        keys = len(given["key"]) if static is None else static.shape[1]
        keys += (given["bias_k"] is not None) + given["add_zero_attn"]
        return query.shape[1] if query.ndim == 3 else 1, given["num_heads"], len(query), keys

    def part(self, start: int, stop: int) -> Tensor:
        # Under autocast, inputs and masks may be narrower than the weights.
        dtype = self.arguments["out_proj_weight"].dtype
        given = map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, self.arguments)
        heads, padding, asked = given["num_heads"], given["key_padding_mask"], given["need_weights"]
        for name in ("query", "key", "value"):
            if given[name].ndim == 3:
                given[name] = given[name][:, start:stop]
        for name in ("attn_mask", "static_k", "static_v"):
            if given[name] is not None and given[name].ndim == 3:
                given[name] = given[name][start * heads : stop * heads]
        if padding is not None and padding.ndim == 2:
            given["key_padding_mask"] = padding[start:stop]
        if given["is_causal"] and padding is None and not asked:  # Torch then ignores the mask.
            given["attn_mask"] = _causal(given["query"], len(given["query"]), len(given["key"]))
        given |= {"need_weights": True, "average_attn_weights": False, "training": False}
        weights = F.multi_head_attention_forward(**given)[1]
        assert weights is not None
        sound = given["query"].isfinite().all() and given["key"].isfinite().all()
        # As in `FusedWeights`, which is what ran.
        return weights.nan_to_num(0) if sound and not asked else weights


@dataclass(frozen=True)
class ExplicitWeights:
    """The output of a softmax that the model wrote out, or the recipe to compute it again."""

    source: Tensor | Recipe
    # Its axes, in the order that puts queries and keys last, and their sizes.
    order: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return (1,) * (3 - len(self.sizes)) + self.sizes

    @property
    def made(self) -> tuple[int, ...]:
        """The shape that the softmax gave it."""
        return tuple(size for _, size in sorted(zip(self.order, self.sizes, strict=True)))

    def part(self, start: int, stop: int) -> Tensor:
        weights = self.source.make() if isinstance(self.source, Recipe) else self.source
        return weights.permute(self.order).reshape(self.shape)[start:stop]


def _causal(like: Tensor, queries: int, keys: int) -> Tensor:
    return like.new_full((queries, keys), -math.inf).triu(1)
