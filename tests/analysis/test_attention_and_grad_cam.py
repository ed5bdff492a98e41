"""Attention maps and Grad-CAM, against torch, transformers and a plain Grad-CAM."""

import copy
import json
import math
import pickle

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
from tests.support.models import cnn, fingerprint, images, mlp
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


def plain_cam(model, x, path, sample, score, fold=lambda channels: channels):
    activation, output = outputs_of(copy.deepcopy(model), path, x)
    (gradient,) = torch.autograd.grad(score(output), activation)
    activation, gradient = fold(activation[sample]), fold(gradient[sample])
    weights = gradient.mean(tuple(range(1, gradient.ndim)), keepdim=True)
    return torch.atleast_2d((weights * activation).sum(0).relu().detach())


def assert_cam(figure, expected, subject):
    assert expected.max() > 0
    shown = torch.tensor(figure.data[0].z)
    torch.testing.assert_close(shown, expected, rtol=1e-4, atol=1e-4 * expected.max().item())
    assert figure.layout.title.text.endswith(f": evidence for {subject}")


LABELS = torch.tensor([1, 7, 3, 3, 0])


@pytest.mark.parametrize(
    ("settings", "score", "subject"),
    [
        ({"target": LABELS}, lambda y: y[1, 7], "class 7 (target)"),
        ({"target": F.one_hot(LABELS, 10).float()}, lambda y: y[1, 7], "class 7 (target)"),
        ({"loss": lambda y: y[:, 3].sum()}, lambda y: y[:, 3].sum(), "class 3"),
        (
            {"loss": lambda y: y.square().sum()},
            lambda y: y.square().sum(),
            "a higher value of your function",
        ),
        (
            {"loss": lambda y: F.cross_entropy(y, LABELS)},
            lambda y: -F.cross_entropy(y, LABELS),
            "a lower loss",
        ),
        ({"target": torch.ones(5, 10)}, lambda y: -(y - 1).square().mean(), "a lower loss"),
    ],
)
def test_whose_evidence_grad_cam_shows(settings, score, subject):
    model, x = cnn(), images()
    figure = wb.capture(model, x, **settings).grad_cam("features.0", 1)
    assert_cam(figure, plain_cam(model, x, "features.0", 1, score), subject)


@pytest.mark.parametrize("last", [nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1)])
def test_the_score_is_the_predicted_or_the_chosen_logit(last):
    model, x = cnn(), images()
    capture, best = wb.capture(nn.Sequential(model, last), x), model(x)[2].argmax().item()
    expected = plain_cam(model, x, "features.0", 2, lambda y: y[2, best])
    assert_cam(capture.grad_cam("0.features.0", 2), expected, f"class {best} (predicted)")
    expected = plain_cam(model, x, "features", 2, lambda y: y[2, 4])
    assert_cam(capture.grad_cam("0.features", 2, target=4), expected, "class 4")


def test_a_1d_convolution_with_one_output_for_two_classes():
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(40, 1))
    x = torch.randn(2, 2, 12)
    capture = wb.capture(model, x, target=[1, 0])
    for sample, score in enumerate([lambda y: y[0, 0], lambda y: -y[1, 0]]):
        expected = plain_cam(model, x, "1", sample, score)
        assert_cam(capture.grad_cam("1", sample), expected, f"class {1 - sample} (target)")


def convnext():
    sizes = {"depths": (1, 1, 1, 1), "dims": (8, 8, 8, 8), "conv_mlp": False, "ls_init_value": 1.0}
    return timm.create_model("convnext_atto", num_classes=5, **sizes)


@pytest.mark.parametrize(
    ("make", "path", "fold"),
    [
        (lambda: vit(reg_tokens=4), "blocks.1.norm1", lambda t: t[5:].T.reshape(-1, 4, 6)),
        (vit, "blocks.0", lambda t: t[1:].T.reshape(-1, 4, 6)),
        (swin, "layers.0", lambda t: t.permute(2, 0, 1)),
        (convnext, "stages.0.blocks.0.mlp", lambda t: t.permute(2, 0, 1)),
        (convnext, "stages.0", lambda t: t),
    ],
)
def test_tokens_and_channels_last_lie_over_the_picture(make, path, fold):
    model, x = make(), torch.randn(2, 3, 32, 48)
    figure = wb.capture(model, x, target=[0, 2]).grad_cam(path, 1)
    assert_cam(figure, plain_cam(model, x, path, 1, lambda y: y[1, 2], fold), "class 2 (target)")
    heat, picture = figure.data
    assert (heat.dy * heat.z.shape[0], heat.dx * heat.z.shape[1]) == (32, 48)
    assert np.corrcoef(np.array(picture.z)[..., 0].ravel(), x[1].mean(0).ravel())[0, 1] > 0.999


def test_grad_cam_is_of_the_model_as_it_was_and_changes_nothing():
    model, x, seen = cnn(), images(), []
    model.features.append(nn.Dropout())
    model.features[0] = nn.utils.parametrizations.spectral_norm(model.features[0])
    torch.manual_seed(3)
    expected = plain_cam(model, x, "features", 1, lambda y: y[1, 7])
    model.head.register_forward_hook(lambda *_: seen.append(1))
    torch.manual_seed(3)
    capture = wb.capture(model, x, target=LABELS)

    model.eval().head.weight.data.neg_()
    del model.features[2]
    x.normal_()
    before, state = fingerprint(model), torch.get_rng_state()

    assert_cam(capture.grad_cam("features", 1), expected, "class 7 (target)")
    assert (fingerprint(model), seen) == (before, [1])
    assert torch.equal(state, torch.get_rng_state())


def test_grad_cam_says_why_not():
    capture = wb.capture(cnn(), images())
    for path, settings, message in [
        ("head", {}, "output is 5×10"),
        ("features", {"sample": 5}, "no sample 5"),
        ("features", {"target": 10}, "no class 10"),
    ]:
        with pytest.raises(wb.TableError, match=message):
            capture.grad_cam(path, **settings)
    with pytest.raises(wb.TableError, match="output is 2×3×6"):
        wb.capture(mlp(), torch.randn(2, 3, 4)).grad_cam("0")
    with pytest.raises(wb.TableError, match=r"no class to explain.*target="):
        wb.capture(cnn().features, images()).grad_cam("0")
    with pytest.raises(wb.TableError, match="No gradient"):
        wb.capture(cnn(), images(), loss=lambda y: y.detach().sum()).grad_cam("features")


def test_a_capture_pickles_without_its_model():
    x = torch.randn(1, 40, 2)
    capture = wb.capture(Forward(lambda _, x: (x @ x.mT / 2).softmax(-1) @ x), x)
    assert_heads(pickle.loads(pickle.dumps(capture)).attention(""), (x @ x.mT / 2).softmax(-1))
    with pytest.raises(wb.TableError, match="no model"):
        copy.deepcopy(wb.capture(cnn(), images())).grad_cam("features")


def test_masked_attention_under_autocast():
    layer, x = nn.TransformerEncoderLayer(8, 2, 8), torch.randn(4, 1, 8).bfloat16()
    mask = torch.ones(4, 4).triu(1).bool()
    with torch.autocast("cpu"):
        capture = wb.capture(Forward(lambda m, x: m.layer(x.bfloat16(), mask), layer=layer), x)
    inputs = [x.float()] * 3
    expected = layer.eval().self_attn(*inputs, attn_mask=mask, average_attn_weights=False)[1]
    assert_heads(capture.attention(""), expected[0])


def test_the_inspector_shows_each_where_it_suits():
    bench = wb.Workbench(vit(), torch.randn(2, 3, 32, 48))
    bench._repr_mimebundle_()
    bench.run_batch()
    screen = bench._screen
    keys = {record["path"]: key for key, record in screen.panels.grid._records.items()}
    for path, expected in [("blocks.0", [1, 1]), ("patch_embed", [0, 1]), ("head", [0, 0])]:
        screen.messages.receive({"type": "select", "keys": [keys[path]], "view": "v"})
        shown = [json.loads(each)["layout"] for each in screen.panels.inspector._chart.figures]
        shown = "".join(layout["title"]["text"] for layout in shown)
        assert [shown.count("Attention"), shown.count("Grad-CAM")] == expected


def test_row_names_stay_text():
    model = nn.Sequential()
    model.add_module("<b>$x$", nn.TransformerEncoderLayer(4, 2, 4))
    title = wb.capture(model, torch.randn(3, 2, 4)).attention("").layout.title.text
    assert "&lt;b&gt;&#36;x&#36;" in title
