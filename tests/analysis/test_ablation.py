"""`bench.ablate`, against models whose weights were set to zero."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import workbench as wb
from tests.analysis.test_operations import Net
from tests.support.models import cnn, fingerprint, images, mlp
from tests.support.pretrained import llama
from tests.support.text import TEXTS, WORDS, encoded, tokenizer
from workbench.analysis.ablation import Ablation

close = torch.testing.assert_close


def test_a_channel_of_a_convolution_and_of_a_sequence():
    model, target = cnn().eval(), torch.arange(5)
    bench, before = wb.Workbench(model, images(), target=target), fingerprint(model)
    found = bench.ablate("features.2", channels=[1, 3])
    assert fingerprint(model) == before
    outputs = model(images()), model[1:](model[0](images()).index_fill(1, torch.tensor([1, 3]), 0))
    close(found.outputs, outputs)
    assert found.loss == pytest.approx([F.cross_entropy(each, target).item() for each in outputs])
    share, best = outputs[1][0].softmax(0).max(0)
    assert found.predictions[1][0] == (str(best.item()), pytest.approx(share.item()))
    assert bench._session.whatif.units("features") == {"channel": 4}

    model, x = mlp(), torch.randn(3, 6, 4)
    hidden = model[:2](x).detach()
    hidden[..., 2] = hidden[..., 2].mean(0)
    found = wb.Workbench(model, x).ablate("1", patch="mean", channels=2)
    close(found.outputs[1], model[2:](hidden))
    assert (found.loss, found.predictions) == (None, None)


def test_both_passes_drop_the_same_units():
    model = Net(lambda m, x: F.dropout(m.a(x)) + 0 * m.b(x).relu())
    assert wb.Workbench(model, torch.randn(9, 4)).ablate(["b", "*:relu"]).drift.largest == 0


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_head_of_a_language_model(attention):
    model, batch = llama(attn_implementation=attention), encoded(TEXTS[::-1])
    model.resize_token_embeddings(len(WORDS))
    bench, reference = wb.Workbench(model, TEXTS[::-1], tokenizer=tokenizer()), copy.deepcopy(model)
    reference.model.layers[1].self_attn.o_proj.weight.data[:, 16:24] = 0
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    expected = reference(**batch, labels=labels)
    for path in ("model.layers.1", "*.1.self_attn"):
        found = bench.ablate(path, heads=2)
        close(found.outputs[1], expected.logits)
        assert found.loss[1] == pytest.approx(expected.loss.item())
    assert found.predictions[1][0][0] == WORDS[expected.logits[0, 1].argmax()]
    assert bench._session.whatif.units("model.layers.1") == {"channel": 32, "head": 4}
    assert "head" not in bench._session.whatif.units("model")


@pytest.mark.parametrize("need_weights", [True, False])
def test_a_head_of_torchs_attention(need_weights):
    attention, x = nn.MultiheadAttention(8, 4), torch.randn(5, 3, 8)
    bench = wb.Workbench(
        Net(lambda m, x: m.a(x, x, x, need_weights=need_weights)[0], a=attention), x
    )
    assert bench._session.whatif.units("a")["head"] == 4
    found = bench.ablate("a", heads=[1])
    attention.in_proj_weight.data[18:20] = 0  # That head's values.
    close(found.outputs[1], bench.model(x))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"channels": 6}, "no channel 6"),
        ({"channels": []}, "at least one channel"),
        ({"heads": 0}, "computes no attention"),
        ({"heads": 0, "patch": "mean"}, "only be set to zero"),
        ({"patch": "half"}, '"zero" or "mean"'),
    ],
)
def test_a_bad_ablation_is_refused(options, said):
    with pytest.raises(wb.TableError, match=said):
        wb.Workbench(mlp(), torch.ones(2, 4)).ablate("0", **options)


def test_an_ablation_prints_as_its_call():
    source = Ablation(("0",), "mean", "channel", (1,)).source
    assert source == 'bench.ablate("0", patch="mean", channels=[1])'
