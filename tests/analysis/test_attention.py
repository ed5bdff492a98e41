"""Attention maps, against plain PyTorch and the models' own weights."""

import math

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

import workbench as wb
from tests.support.zoo import TINY
from workbench.analysis.attention.recompute import Recipe
from workbench.widgets.charts import maps


class Forward(nn.Module):
    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def assert_heads(figure, expected):
    shown = torch.tensor(np.stack([trace.z for trace in figure.data]))
    torch.testing.assert_close(shown, expected.detach().float())


def outputs_of(model, path, *inputs):
    seen = []
    handle = model.get_submodule(path).register_forward_hook(lambda m, i, out: seen.append(out))
    result = model(*inputs)
    handle.remove()
    return seen[0], result


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"batch_first": True}, {"kdim": 6, "vdim": 6, "add_bias_kv": True, "add_zero_attn": True}],
)
def test_multihead_attention_with_masks_and_before_dropout(options, need_weights):
    layer = nn.MultiheadAttention(8, 2, dropout=0.5, **options)
    query, key = torch.randn(4, 3, 8), torch.randn(5, 3, layer.kdim)
    if layer.batch_first:
        query, key = query.transpose(0, 1), key.transpose(0, 1)
    padding = torch.zeros(3, 5).masked_fill(torch.eye(3, 5).bool(), -math.inf)
    inputs = {"query": query, "key": key, "value": key}
    inputs |= {"key_padding_mask": padding, "attn_mask": torch.randn(6, 4, 5)}
    capture = wb.capture(layer, inputs | {"need_weights": need_weights})
    expected = layer.eval()(**inputs, average_attn_weights=False)[1]
    for sample in (0, 1, -1):
        assert_heads(capture.attention("", sample), expected[sample])
    assert_heads(capture.attention("", 1, head=1), expected[1, 1:])


def test_a_decoder_layer_has_two_and_an_encoder_layer_serves_for_its_one():
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True).eval()
    x, y, mask = (
        torch.randn(2, 5, 8),
        torch.randn(2, 4, 8),
        model.generate_square_subsequent_mask(4),
    )
    capture = wb.capture(model, {"src": x, "tgt": y, "tgt_mask": mask})
    encoder, decoder = model.encoder.layers[0].self_attn, model.decoder.layers[0].self_attn

    assert_heads(
        capture.attention("encoder", 1), encoder(x, x, x, average_attn_weights=False)[1][1]
    )
    expected = decoder(y, y, y, attn_mask=mask, average_attn_weights=False)[1]
    assert_heads(capture.attention("decoder.layers.0.self_attn"), expected[0])
    with pytest.raises(wb.TableError, match=r'several.*0\.self_attn", ".*0\.multihead_attn"'):
        capture.attention("decoder.layers.0")
    with pytest.raises(wb.TableError, match=r'no attention.*"encoder\.layers\.0\.self_attn"'):
        capture.attention("encoder.norm")
    for settings in ({"sample": 2}, {"sample": 0.5}, {"head": 2}, {"call": 1}, {"window": 1}):
        with pytest.raises(wb.TableError, match=f"no {next(iter(settings))}"):
            capture.attention("encoder", **settings)
    with pytest.raises(wb.TableError, match="did you mean 'encoder'"):
        capture.attention("encodr")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"is_causal": True, "scale": 0.9},
        {"attn_mask": torch.ones(4, 5).bool().tril(-1)},
        {"attn_mask": torch.arange(15.0).reshape(3, 1, 1, 5).sin()},
        {"attn_mask": causal_lower_right(4, 5)},
        {"enable_gqa": True},
    ],
)
def test_scaled_dot_product_attention(settings):
    q, k = torch.randn(3, 4, 4, 6), torch.randn(3, 2 if "enable_gqa" in settings else 4, 5, 6)
    # With an identity for its values, attention returns its weights.
    identity = torch.eye(5).expand(*k.shape[:2], 5, 5)
    model = Forward(lambda _, q, k: F.scaled_dot_product_attention(q, k, identity, **settings))
    assert_heads(wb.capture(model, (q, k)).attention("", 2), model(q, k)[2])


def masked_in_place(q, k):
    scores = q @ k.mT
    scores /= 3
    return scores.masked_fill_(torch.ones_like(scores).triu(1).bool(), -math.inf).softmax(-1)


def written_through_a_view(q, k):
    scores = q @ k.mT
    scores[..., 0].add_(2)
    return scores.softmax(-1)


@pytest.mark.parametrize("length", [3, 40])
@pytest.mark.parametrize(
    "weigh",
    [
        lambda q, k: torch.softmax(q @ k.mT / 2, dim=-1),
        lambda q, k: F.softmax(torch.einsum("bhqd,bhkd->bhqk", q, k).tanh(), -1),
        lambda q, k: F.dropout(q @ k.mT).softmax(3),
        lambda q, k: torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).softmax(-1),
        masked_in_place,
        written_through_a_view,
    ],
)
def test_a_softmax_that_is_written_out(weigh, length):
    def attend(_, q, k):
        weights = weigh(q, k).view(2, 3, length, length)
        return weights @ k, weights

    capture = wb.capture(Forward(attend), tuple(torch.randn(2, 2, 3, length, 2)))
    assert_heads(capture.attention("", 1), capture.activations[""][1][1])


def test_heads_last_no_batch_axis_and_a_softmax_row():
    def heads_last(self, x):
        weights = self.soft(torch.einsum("bqhd,bkhd->bqkh", x, x))
        return torch.einsum("bqkh,bkhd->bqhd", weights, x)

    capture = wb.capture(Forward(heads_last, soft=nn.Softmax(2)), torch.randn(2, 5, 3, 4))
    for path in ("", "soft"):
        assert_heads(capture.attention(path, 1), capture.activations["soft"][1].permute(2, 0, 1))
    x = torch.randn(5, 4)
    capture = wb.capture(Forward(lambda _, x: (x @ x.T).softmax(-1) @ x), x)
    assert_heads(capture.attention(""), (x @ x.T).softmax(-1)[None])


def test_other_softmaxes_are_not_attention():
    def route(self, x):
        shares = (x @ self.router.weight.T).softmax(-1)
        return shares @ x.mT, (x @ x.mT).softmax(-1)

    with pytest.raises(wb.TableError, match="No row did"):
        wb.capture(Forward(route, router=nn.Linear(4, 4)), torch.randn(2, 3, 4)).attention("")


def test_long_sequences_keep_queries_and_keys_and_only_huge_maps_shrink(monkeypatch):
    x = torch.randn(1, 1, 600, 2)
    capture = wb.capture(Forward(lambda _, x: (x @ x.mT * 2).softmax(-1) @ x), x)
    recipe = capture._pass.attentions[0].weights.source
    assert isinstance(recipe, Recipe)
    assert recipe.size() == 2 * x.nbytes
    expected = (x @ x.mT * 2).softmax(-1)[0]
    assert_heads(capture.attention(""), expected)
    monkeypatch.setattr(maps, "_VALUES", 100**2)
    assert_heads(capture.attention(""), F.max_pool2d(expected, 6))


@pytest.mark.parametrize("drop", [nn.Dropout(0.0), nn.AlphaDropout(0.0)])
def test_the_selfattention_kind(drop):
    model, x = wb.build([(0, "selfattention", "", "8, 2, causal=True")]), torch.randn(2, 5, 8)
    model.drop, projection, reference = drop, getattr(model, "in"), nn.MultiheadAttention(8, 2)
    reference.in_proj_weight, reference.in_proj_bias = projection.weight, projection.bias
    mask = torch.ones(5, 5).triu(1).bool()
    expected = reference(x[1], x[1], x[1], attn_mask=mask, average_attn_weights=False)[1]
    assert_heads(wb.capture(model, x).attention("", 1), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_each_call_has_its_map_and_recomputation_has_none(reentrant):
    def twice(self, x):
        for _ in range(2):
            x = checkpoint(lambda x: self.attend(x, x, x)[0], x, use_reentrant=reentrant)
        return x

    layer, x = nn.MultiheadAttention(4, 2), torch.randn(3, 2, 4)
    capture, y = wb.capture(Forward(twice, attend=layer), x), layer(x, x, x)[0]
    assert_heads(capture.attention("", call=1), layer(y, y, y, average_attn_weights=False)[1][0])
    with pytest.raises(wb.TableError, match="no call 2"):
        capture.attention("attend", call=2)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize(
    ("name", "path", "options"),
    [
        ("GPT2Model", "h.1", {}),
        ("BertModel", "encoder.layer.1", {}),
        ("LlamaModel", "layers.1.self_attn", {"num_key_value_heads": 1}),
    ],
)
def test_transformers(name, path, options, implementation):
    cls = getattr(hf, name)
    model = cls(cls.config_class(**TINY, **options, initializer_range=0.3)).eval()
    inputs = {"input_ids": torch.randint(50, (2, 40)), "attention_mask": torch.ones(2, 40).long()}
    inputs["attention_mask"][1, 30:] = 0
    model.set_attn_implementation(implementation)
    capture = wb.capture(model, inputs)
    assert torch.equal(capture.activations[""][0], model(**inputs)[0])
    model.set_attn_implementation("eager")
    expected = model(**inputs, output_attentions=True).attentions[1]
    assert_heads(capture.attention(path, 1), expected[1])


def vit(**options):
    sizes = {"img_size": (32, 48), "patch_size": 8, "embed_dim": 12, "depth": 2, "num_classes": 5}
    return timm.create_model("vit_tiny_patch16_224", **sizes, **options).eval()


def swin():
    sizes = {"embed_dim": 6, "depths": (2, 1), "num_heads": (2, 2), "window_size": 4}
    name = "swin_tiny_patch4_window7_224"
    return timm.create_model(name, img_size=(32, 48), num_classes=5, **sizes).eval()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("make", "path", "windows"), [(vit, "blocks.1.attn", 1), (swin, "layers.0.blocks.1.attn", 6)]
)
def test_timm(make, path, windows, fused):
    model, x = make(), torch.randn(2, 3, 32, 48)
    model.get_submodule(path).fused_attn = fused
    figure = wb.capture(model, x).attention(path, 1, window=windows // 2)
    model.get_submodule(path).fused_attn = False
    assert_heads(figure, outputs_of(model, f"{path}.attn_drop", x[1:])[0][windows // 2])


def test_torchvisions_vit():
    model = torchvision.models.VisionTransformer(16, 4, 1, 2, 8, 8)
    block = "encoder.layers.encoder_layer_0"
    capture = wb.capture(model, torch.randn(2, 3, 16, 16))
    x, layer = capture.activations[f"{block}.ln_1"], model.get_submodule(block).self_attention
    assert_heads(capture.attention(block, 1), layer(x, x, x, average_attn_weights=False)[1][1])


def test_masked_attention_under_autocast():
    layer, x = nn.TransformerEncoderLayer(8, 2, 8), torch.randn(4, 1, 8).bfloat16()
    mask = torch.ones(4, 4).triu(1).bool()
    with torch.autocast("cpu"):
        capture = wb.capture(Forward(lambda m, x: m.layer(x.bfloat16(), mask), layer=layer), x)
    inputs = [x.float()] * 3
    expected = layer.eval().self_attn(*inputs, attn_mask=mask, average_attn_weights=False)[1]
    assert_heads(capture.attention(""), expected[0])
