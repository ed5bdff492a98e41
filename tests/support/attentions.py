"""Tiny models with attention in each of its layouts, and a reference that masks their heads."""

import copy
import math
from collections.abc import Callable
from typing import NamedTuple

import timm
import torch
import transformers as hf
from diffusers.models.attention import BasicTransformerBlock
from torch import nn
from torch.nn import functional as F

HEAD_SIZE = 4
IDS = torch.randint(3, 20, (2, 5), generator=torch.Generator().manual_seed(0))


class Layout(NamedTuple):
    """A model with two layers. `attention` has {} for the layer, and the rest is below it."""

    make: Callable[[], tuple[nn.Module, dict]]
    attention: str
    query: str
    out: str
    # The library's name for the number of heads.
    count: str
    heads: int = 4
    key_heads: int = 4
    # Whether `query` makes the keys and values too.
    is_fused: bool = False

    def build(self, seed=0):
        torch.manual_seed(seed)
        model, inputs = self.make()
        for parameter in model.parameters():  # As initialised, all heads attend alike.
            nn.init.normal_(parameter, std=0.3)
        return model.eval(), inputs

    def row(self, layer, part=""):
        return f"{self.attention.format(layer)}.{part}".rstrip(".")


def size_option(layer, side):
    """`in_features` or `out_features`, under the name that the layer has for it."""
    return {"in": "nx", "out": "nf"}[side] if isinstance(layer, hf.Conv1D) else f"{side}_features"


def masked(original, edited, out):
    """The original, in which layers named `out` ignore the heads that the edited model lacks."""
    result = copy.deepcopy(original)
    for path, layer in result.named_modules():
        if (
            path.endswith(f".{out}")
            and layer.weight.shape != edited.get_submodule(path).weight.shape
        ):
            old, new = (_by_head(each) for each in (layer, edited.get_submodule(path)))
            is_kept = (old[:, None] == new).flatten(2).all(2).any(1)
            assert is_kept.sum() == len(new), "a part of a head was dropped"
            old[~is_kept] = 0
    return result


def _by_head(layer):
    weight = layer.weight.detach()
    return (weight if isinstance(layer, hf.Conv1D) else weight.T).unflatten(0, (-1, HEAD_SIZE))


def output(model, inputs):
    result = model(**inputs)
    return result if isinstance(result, torch.Tensor) else result[0]


def from_transformers(name, inputs=None, heads=4, **options):
    def make():
        cls = getattr(hf, name)
        sizes = {"hidden_size": heads * HEAD_SIZE, "num_attention_heads": heads, "vocab_size": 20}
        sizes |= {"num_hidden_layers": 2, "intermediate_size": 8, "pad_token_id": 0}
        config = cls.config_class(**sizes | {"bos_token_id": 1, "eos_token_id": 2} | options)
        return cls(config), inputs() if inputs else {"input_ids": IDS}

    return make


def decoder(name, query="q_proj", key_heads=2, heads=6, **options):
    make = from_transformers(
        f"{name}ForCausalLM", heads=heads, num_key_value_heads=key_heads, **options
    )
    attention, is_fused = "model.layers.{}.self_attn", query != "q_proj"
    return Layout(
        make, attention, query, "o_proj", "num_attention_heads", heads, key_heads, is_fused
    )


def interleaved(name, attention, count, heads=4, key_heads=4, **options):
    make = from_transformers(f"{name}ForCausalLM", heads=heads, **options)
    return Layout(make, attention, "query_key_value", "dense", count, heads, key_heads, True)


def pictures(make):
    return lambda: (make(), {"x": torch.randn(2, 3, 16, 16)})


class CausalSelfAttention(nn.Module):
    """As in nanoGPT, whose forward takes the heads' width from its input."""

    def __init__(self, n_embd=16, n_head=4):
        super().__init__()
        self.c_attn, self.c_proj = nn.Linear(n_embd, 3 * n_embd), nn.Linear(n_embd, n_embd)
        self.n_head, self.n_embd = n_head, n_embd

    def forward(self, x):
        B, T, C = x.size()
        q, k, v = self.c_attn(x).split(self.n_embd, dim=2)
        k = k.view(B, T, self.n_head, C // self.n_head).transpose(1, 2)
        q = q.view(B, T, self.n_head, C // self.n_head).transpose(1, 2)
        v = v.view(B, T, self.n_head, C // self.n_head).transpose(1, 2)
        y = F.softmax(q @ k.transpose(-2, -1) * (1.0 / math.sqrt(k.size(-1))), dim=-1) @ v
        return self.c_proj(y.transpose(1, 2).contiguous().view(B, T, C))


class EinsumAttention(nn.Module):
    """Names of its own, a head size that it leaves open, and no transposes."""

    def __init__(self):
        super().__init__()
        self.h, self.to_qkv, self.to_out = 4, nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        q, k, v = (part.unflatten(-1, (self.h, -1)) for part in self.to_qkv(x).chunk(3, -1))
        weights = torch.einsum("bihd,bjhd->bhij", q, k).softmax(-1)
        return self.to_out(torch.einsum("bhij,bjhd->bihd", weights, v).flatten(2))


class Stack(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.embed, self.head = nn.Linear(3, 16), nn.Linear(16, 2)
        self.layers = nn.ModuleList(attention() for _ in range(2))

    def forward(self, x):
        x = self.embed(x)
        for layer in self.layers:
            x = x + layer(x)
        return self.head(x)


def stack(attention):
    return lambda: (Stack(attention), {"x": torch.randn(2, 5, 3)})


FALCON = "transformer.h.{}.self_attention"
WHISPER = {"num_mel_bins": 3, "max_source_positions": 4, "max_target_positions": 8}
WHISPER |= {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_start_token_id": 1}
WHISPER |= {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
VIT = {"img_size": 16, "embed_dim": 16, "num_classes": 3}
LAYOUTS = {
    "gpt2": Layout(
        from_transformers("GPT2LMHeadModel", max_position_embeddings=12),
        *("transformer.h.{}.attn", "c_attn", "c_proj", "num_heads"),
        is_fused=True,
    ),
    "neox": interleaved("GPTNeoX", "gpt_neox.layers.{}.attention", "num_attention_heads"),
    "falcon": interleaved("Falcon", FALCON, "num_heads", multi_query=False),
    "falcon, multi-query": interleaved("Falcon", FALCON, "num_heads", key_heads=1),
    "falcon, grouped": interleaved(
        "Falcon", FALCON, "num_heads", 6, 2, new_decoder_architecture=True, num_kv_heads=2
    ),
    "bloom": interleaved("Bloom", FALCON, "num_heads"),
    "phi3": decoder("Phi3", "qkv_proj"),
    "llama": decoder("Llama"),
    "llama, eager": decoder("Llama", attn_implementation="eager"),
    "qwen2": decoder("Qwen2", heads=4, key_heads=4),
    "bert": Layout(
        from_transformers("BertModel", max_position_embeddings=8),
        *("encoder.layer.{}.attention", "self.query", "output.dense", "num_attention_heads"),
    ),
    "distilbert": Layout(
        from_transformers("DistilBertModel", hidden_dim=8, max_position_embeddings=8),
        *("transformer.layer.{}.attention", "q_lin", "out_lin", "n_heads"),
    ),
    "t5": Layout(
        from_transformers(
            "T5ForConditionalGeneration",
            lambda: {"input_ids": IDS, "decoder_input_ids": IDS[:, :3]},
            d_kv=4,
            d_ff=8,
            num_decoder_layers=2,
            decoder_start_token_id=0,
        ),
        *("decoder.block.{}.layer.0.SelfAttention", "q", "o", "n_heads"),
    ),
    "whisper": Layout(
        from_transformers(
            "WhisperForConditionalGeneration",
            lambda: {"input_features": torch.randn(2, 3, 8), "decoder_input_ids": IDS},
            **WHISPER,
        ),
        *("model.decoder.layers.{}.encoder_attn", "q_proj", "out_proj", "num_heads"),
    ),
    "timm vit": Layout(
        pictures(lambda: timm.models.VisionTransformer(patch_size=8, depth=2, num_heads=4, **VIT)),
        *("blocks.{}.attn", "qkv", "proj", "num_heads"),
        is_fused=True,
    ),
    "timm swin": Layout(
        pictures(
            lambda: timm.models.SwinTransformer(depths=(2,), num_heads=(4,), window_size=2, **VIT)
        ),
        *("layers.0.blocks.{}.attn", "qkv", "proj", "num_heads"),
        is_fused=True,
    ),
    "diffusers": Layout(
        stack(lambda: BasicTransformerBlock(16, 4, HEAD_SIZE)),
        *("layers.{}.attn1", "to_q", "to_out.0", "heads"),
    ),
    "nanogpt": Layout(
        stack(CausalSelfAttention), "layers.{}", "c_attn", "c_proj", "n_head", is_fused=True
    ),
    "einsum": Layout(
        stack(EinsumAttention), "layers.{}", "to_qkv", "to_out", "num_heads", is_fused=True
    ),
}
