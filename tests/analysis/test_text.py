"""Text as an example, and tokens on the axes of charts."""

from functools import partial

import pytest
import torch
from torch import nn

import workbench as wb
from tests.support.pretrained import bert, llama, make
from tests.support.text import TEXTS, encoded, tokenizer, words
from workbench.widgets.charts import pictures


def ticks(figure):
    return [list(figure.layout[axis].ticktext) for axis in ("yaxis", "xaxis")]


@pytest.mark.parametrize("side", ["left", "right"])
def test_text_gives_what_its_tokens_give_and_padding_is_not_drawn(side):
    model, batch, plain = llama(), encoded(padding_side=side), tokenizer(padding_side=side)
    found = wb.capture(model, TEXTS, target=TEXTS, tokenizer=plain)
    expected = model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100))
    torch.testing.assert_close(found.activations[""].logits, expected.logits)
    assert (found.loss, plain.pad_token) == (pytest.approx(expected.loss.item()), None)
    assert ticks(found.attention("model.layers.0")) == [TEXTS[0].split()] * 2
    short = found.attention("model.layers.0", 1)
    assert ticks(short) == [["the", "&lt;b&gt;&#36;x&#36;"]] * 2
    alone = wb.capture(model, TEXTS[1], tokenizer=plain).attention("model.layers.0")
    torch.testing.assert_close(short.data[1].z, alone.data[1].z)


def test_an_encoder_and_a_decoder_have_their_own_tokens():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 9}
    model = make("T5ForConditionalGeneration", **sizes, decoder_start_token_id=0)
    found = wb.capture(model, "the cat", target="dog saw", tokenizer=tokenizer())
    question, answer = ["the", "cat"], ["&lt;eos&gt;", "dog"]
    assert ticks(found.attention("encoder")) == [question, question]
    assert ticks(found.attention("decoder.block.0.layer.0")) == [answer, answer]
    assert ticks(found.attention("decoder.block.0.layer.1")) == [answer, question]
    assert wb.shapes(model, TEXTS, tokenizer=tokenizer()).at["lm_head", "output"] == (2, 1, 9)


def test_a_table_takes_ids_alone_and_its_activations_are_labelled():
    table = [(0, "sequential"), (1, "embedding", "e", "6, 5"), (1, "linear", "fc", "5, 200")]
    bench = wb.Workbench(table, TEXTS[0], tokenizer=words())
    assert bench.shapes.at["", "output"] == (1, 5, 200)
    bench.example = TEXTS[::-1]
    found = bench.run_batch()
    assert found.tokens[0] == ["the", "<b>$x$", None, None, None]
    labels = partial(found._pass.tokens.along, "fc", 0)
    figure = pictures.feature_maps(found.activations["fc"], "", labels)
    assert figure["layout"]["yaxis"]["ticktext"][0] == "the"
    assert figure["data"][0]["z"].shape == (2, 96)


def test_a_bench_trains_on_its_text_and_labels_a_long_one():
    bench = wb.Workbench(bert(), TEXTS, target=torch.tensor([0, 2]), tokenizer=tokenizer())
    assert bench.fit(epochs=2, progress=False).steps == 2
    long = wb.capture(bench.model, encoded(["the dog " * 20]), tokenizer=bench.tokenizer)
    assert long.attention("bert.encoder.layer.0").layout.xaxis.labelalias["39"] == "dog"


@pytest.mark.parametrize(
    ("example", "options", "said"),
    [
        ("the cat", {}, "Pass tokenizer="),
        ("the cat", {"tokenizer": "gpt2"}, "encode and decode"),
        (["the", " "], {"tokenizer": words()}, "has no tokens"),
        ("the cat", {"tokenizer": words(), "target": "saw"}, "same text"),
    ],
)
def test_bad_text_is_refused(example, options, said):
    with pytest.raises(wb.TableError, match=said):
        wb.capture(llama(), example, **options)


def test_a_model_that_reads_text_itself_needs_no_tokenizer():
    class Length(nn.Module):
        def forward(self, texts):
            return torch.tensor([float(len(text)) for text in texts])

    assert wb.capture(Length(), ["a", "bc"]).activations[""].tolist() == [1, 2]
