"""The fused operators that onnxruntime's optimisers write, which often run before quantising."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from workbench.catalog.onnx.arithmetic import gelu, gemm
from workbench.catalog.onnx.indexing import gather
from workbench.catalog.onnx.operator import operator
from workbench.catalog.onnx.quantisation import dequantize_linear, matmul_integer
from workbench.catalog.onnx.recurrent import ACTIVATIONS
from workbench.catalog.onnx.types import (
    Fixed,
    Float,
    Floats,
    Integer,
    Ints,
    required,
    unsupported,
    wrong_shape,
)
from workbench.catalog.onnx.windows import AutoPad, conv

_MICROSOFT: Any = {"domain": "com.microsoft"}


def _plus(x: Tensor, other: Tensor | None) -> Tensor:
    return x if other is None else x + other


@operator("Gelu", **_MICROSOFT)
def microsoft_gelu(X: Float) -> Tensor:
    return gelu(X)


@operator("BiasGelu", **_MICROSOFT)
def bias_gelu(A: Float, B: Float) -> Tensor:
    return gelu(A + B)


@operator("FastGelu", **_MICROSOFT)
def fast_gelu(X: Float, bias: Float | None = None) -> Tensor:
    return gelu(_plus(X, bias), approximate="tanh")


@operator("QuickGelu", **_MICROSOFT)
def quick_gelu(X: Float, *, alpha: float = 1.702) -> Tensor:
    return X * (alpha * X).sigmoid()


def _activated(x: Tensor, name: str | None, values: tuple[float | None, ...]) -> Tensor:
    if not name:
        return x
    others: dict[str, Any] = {"clip": (torch.clamp, None, None), "hardswish": (F.hardswish,)}
    if not (found := (ACTIVATIONS | others).get(name.lower())):
        raise unsupported("activation", f"it is {name}")
    function, *defaults = found
    pairs = zip((*values, None, None), defaults, strict=False)
    result: Tensor = function(x, *(usual if value is None else value for value, usual in pairs))
    return result


@operator("FusedConv", **_MICROSOFT)
def fused_conv(
    X: Float,
    W: Float,
    B: Float | None = None,
    Z: Float | None = None,
    *,
    kernel_shape: Ints | None = None,
    strides: Ints | None = None,
    pads: Ints | None = None,
    dilations: Ints | None = None,
    group: int = 1,
    auto_pad: AutoPad = "NOTSET",
    activation: str | None = None,
    activation_params: Floats | None = None,
) -> Tensor:
    """`activation(Conv(X, W, B) + Z)`."""
    window: Any = {"strides": strides, "pads": pads, "dilations": dilations, "auto_pad": auto_pad}
    Y = conv(X, W, B, kernel_shape=kernel_shape, group=group, **window)
    return _activated(_plus(Y, Z), activation, activation_params or ())


@operator("FusedGemm", **_MICROSOFT)
def fused_gemm(
    A: Float,
    B: Float,
    C: Float | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str | None = None,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
) -> Tensor:
    """`activation(Gemm(A, B, C))`."""
    Y = gemm(A, B, C, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(Y, activation, (activation_alpha, activation_beta))


def _with_statistics(
    Y: Tensor, total: Tensor, epsilon: float, results: int, *, is_centred: bool
) -> tuple[Tensor, ...]:
    if results == 1:
        return (Y,)
    mean = total.float().mean(-1, keepdim=True) * is_centred
    return Y, mean, ((total - mean).square().mean(-1, keepdim=True) + epsilon).rsqrt(), total


@operator("SkipLayerNormalization", outputs=4, **_MICROSOFT)
def skip_layer_normalization(
    input: Float,
    skip: Float,
    gamma: Float,
    beta: Float | None = None,
    bias: Float | None = None,
    *,
    epsilon: float = 1e-12,
    results: int = 1,
) -> tuple[Tensor, ...]:
    """The layer norm of `input + skip + bias`. The fourth output is that sum."""
    total = _plus(input + skip, bias)
    Y = F.layer_norm(total, total.shape[-1:], gamma, beta, epsilon)
    return _with_statistics(Y, total, epsilon, results, is_centred=True)


@operator("SkipSimplifiedLayerNormalization", outputs=4, **_MICROSOFT)
def skip_simplified_layer_normalization(
    input: Float,
    skip: Float,
    gamma: Float,
    bias: Float | None = None,
    *,
    epsilon: float = 1e-12,
    results: int = 1,
) -> tuple[Tensor, ...]:
    """The RMS norm of `input + skip + bias`. The fourth output is that sum."""
    total = _plus(input + skip, bias)
    Y = F.rms_norm(total, [total.shape[-1]], gamma, epsilon)
    return _with_statistics(Y, total, epsilon, results, is_centred=False)


@operator("EmbedLayerNormalization", outputs=3, **_MICROSOFT)
def embed_layer_normalization(
    input_ids: Integer,
    segment_ids: Integer | None = None,
    word_embedding: Float | None = None,
    position_embedding: Float | None = None,
    segment_embedding: Float | None = None,
    gamma: Float | None = None,
    beta: Float | None = None,
    mask: Integer | None = None,
    position_ids: Integer | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int | None = None,
    results: int = 1,
) -> tuple[Tensor, ...]:
    """The layer norm of BERT's embeddings, each sequence's length, and the embeddings' sum."""
    if position_ids is None:
        position_ids = torch.arange(input_ids.shape[-1], device=input_ids.device)
    total = gather(required("word_embedding", word_embedding), input_ids)
    total = total + gather(required("position_embedding", position_embedding), position_ids)
    if segment_ids is not None:
        total = total + gather(required("segment_embedding", segment_embedding), segment_ids)
    lengths = (torch.zeros_like(input_ids) if mask is None else mask == 1).sum(-1).int()
    return F.layer_norm(total, total.shape[-1:], gamma, beta, epsilon), lengths, total


@operator("QEmbedLayerNormalization", outputs=2, differentiable=False, **_MICROSOFT)
def quantised_embed_layer_normalization(
    input_ids: Integer,
    segment_ids: Integer | None = None,
    word: Integer | None = None,
    position: Integer | None = None,
    segment: Integer | None = None,
    gamma: Integer | None = None,
    beta: Integer | None = None,
    mask: Integer | None = None,
    word_scale: Fixed | None = None,
    position_scale: Fixed | None = None,
    segment_scale: Fixed | None = None,
    gamma_scale: Fixed | None = None,
    beta_scale: Fixed | None = None,
    word_zero_point: Integer | None = None,
    position_zero_point: Integer | None = None,
    segment_zero_point: Integer | None = None,
    gamma_zero_point: Integer | None = None,
    beta_zero_point: Integer | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int | None = None,
    results: int = 1,
) -> tuple[Tensor, ...]:
    """As EmbedLayerNormalization, with quantised weights."""
    weights: Any = [
        None if codes is None or scale is None else dequantize_linear(codes, scale, zero)
        for codes, scale, zero in (
            (word, word_scale, word_zero_point),
            (position, position_scale, position_zero_point),
            (segment, segment_scale, segment_zero_point),
            (gamma, gamma_scale, gamma_zero_point),
            (beta, beta_scale, beta_zero_point),
        )
    ]
    weights.append(mask)
    return embed_layer_normalization(input_ids, segment_ids, *weights, epsilon=epsilon)[:2]


def _allowed(mask: Tensor, batch: int, keys: int) -> Tensor:
    """Whether a query may see a key, from a mask, or from the sequences' ends and then starts."""
    if mask.ndim in (2, 3):
        return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0
    if mask.shape not in ((batch,), (2 * batch,)):
        raise unsupported("mask_index", "it takes a mask with 2 or 3 axes, or ends and starts")
    places, limits = torch.arange(keys, device=mask.device), mask[:, None, None, None]
    starts = limits[batch:] if len(mask) > batch else 0
    return (places < limits[:batch]) & (places >= starts)


def _attend(
    parts: tuple[Tensor, ...],
    mask: Tensor | None,
    past: Tensor | None,
    added: Tensor | None,
    heads: int,
    is_causal: int,
    scale: float | None,
    masked: float,
    results: int,
) -> tuple[Tensor, ...]:
    if len(parts) != 3 or parts[0].ndim != 3:
        raise wrong_shape("input", "it must have 3 axes, and give queries, keys and values")
    query, key, value = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in parts)
    if past is not None:
        key, value = torch.cat([past[0], key], 2), torch.cat([past[1], value], 2)
    scores = _plus(query @ key.mT * (scale or query.shape[3] ** -0.5), added)
    count, keys = scores.shape[2:]
    if mask is not None:
        scores = scores + (~_allowed(mask, len(scores), keys)).to(scores.dtype) * masked
    if is_causal:
        is_later = torch.ones(count, keys, device=key.device).triu(1 + keys - count) > 0
        scores = scores.masked_fill(is_later, torch.finfo(scores.dtype).min)
    output = (scores.softmax(-1) @ value).transpose(1, 2).flatten(2)
    return (output,) if results == 1 else (output, torch.stack([key, value]))


@operator("Attention", outputs=2, **_MICROSOFT)
def microsoft_attention(
    input: Float,
    weights: Float,
    bias: Float | None = None,
    mask_index: Integer | None = None,
    past: Fixed | None = None,
    attention_bias: Float | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    qkv_hidden_sizes: Ints | None = None,
    scale: float | None = None,
    mask_filter_value: float = -10000.0,
    results: int = 1,
) -> tuple[Tensor, ...]:
    """Self-attention with its fused projection of queries, keys and values."""
    fused = _plus(input @ weights, bias)
    parts = fused.split(qkv_hidden_sizes, -1) if qkv_hidden_sizes else fused.chunk(3, -1)
    options = num_heads, unidirectional, scale, mask_filter_value, results
    return _attend(tuple(parts), mask_index, past, attention_bias, *options)


@operator("QAttention", outputs=2, differentiable=False, **_MICROSOFT)
def quantised_attention(
    input: Integer,
    weight: Integer,
    bias: Float,
    input_scale: Fixed,
    weight_scale: Fixed,
    mask_index: Integer | None = None,
    input_zero_point: Integer | None = None,
    weight_zero_point: Integer | None = None,
    past: Fixed | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float | None = None,
    mask_filter_value: float = -10000.0,
    results: int = 1,
) -> tuple[Tensor, ...]:
    """As Attention, with a quantised projection."""
    sums = matmul_integer(input, weight, input_zero_point, weight_zero_point)
    fused = sums * (input_scale * weight_scale) + bias
    options = num_heads, unidirectional, scale, mask_filter_value, results
    return _attend(fused.chunk(3, -1), mask_index, past, None, *options)
