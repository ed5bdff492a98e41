"""After an edit to its list of layers, a model is what its constructor would make."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn

import workbench as wb

TOKENS = torch.tensor([[5, 9, 3, 7]])
SIZES = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24, "vocab_size": 50}


def qwen():
    kinds = ["sliding_attention", "full_attention", "full_attention"]
    window = {"layer_types": kinds, "use_sliding_window": True, "sliding_window": 2}
    config = hf.Qwen2Config(**SIZES, **window, num_hidden_layers=3, num_key_value_heads=1)
    return hf.Qwen2ForCausalLM(config).eval(), "model.layers"


def t5():
    config = hf.T5Config(
        vocab_size=50,
        d_model=8,
        d_kv=4,
        d_ff=8,
        num_heads=2,
        num_layers=3,
        decoder_start_token_id=0,
    )
    return hf.T5ForConditionalGeneration(config).eval(), "decoder.block"


def generated(model, use_cache):
    settings = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    return model.generate(TOKENS, use_cache=use_cache, **settings).logits


@pytest.mark.parametrize(
    ("make", "edit"),
    [
        (qwen, lambda bench, layers: bench.remove(f"{layers}.0")),
        (qwen, lambda bench, layers: bench.duplicate(f"{layers}.0")),
        (qwen, lambda bench, layers: bench.move(f"{layers}.0", after=f"{layers}.2")),
        (t5, lambda bench, layers: bench.remove(f"{layers}.1")),
        (t5, lambda bench, layers: bench.duplicate(f"{layers}.1")),
        (t5, lambda bench, layers: bench.duplicate(f"{layers}.0")),
        (t5, lambda bench, layers: bench.remove("encoder.block.0")),
        (t5, lambda bench, layers: bench.move(f"{layers}.2", before=f"{layers}.0")),
    ],
)
def test_a_transformer_still_generates_and_fits_its_config(make, edit):
    model, layers = make()
    bench, config, before = wb.Workbench(model), model.config.to_dict(), generated(model, True)

    edit(bench, layers)

    fresh = type(model)(copy.deepcopy(model.config)).eval()
    fresh.load_state_dict(model.state_dict())
    torch.testing.assert_close(generated(model, True), generated(fresh, False))
    decoder_inputs = {"decoder_input_ids": TOKENS} if make is t5 else {}
    torch.testing.assert_close(*(m(TOKENS, **decoder_inputs).logits for m in (model, fresh)))
    assert "save_pretrained" not in vars(model)
    bench.undo()
    assert model.config.to_dict() == config
    torch.testing.assert_close(generated(model, True), before)


def test_a_count_that_two_lists_share_stays():
    class Twins(nn.Module):
        def __init__(self):
            super().__init__()
            self.num_layers = 2
            self.layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(2))
            self.norms = nn.ModuleList(nn.LayerNorm(2) for _ in range(2))

    wb.Workbench(model := Twins()).remove("layers.0")
    assert model.num_layers == 2


def test_a_count_that_two_lists_share_follows_the_second():
    model = nn.Module()
    model.num_layers = 2
    model.layers, model.norms = (nn.ModuleList([nn.Tanh(), nn.Tanh()]) for _ in range(2))
    bench = wb.Workbench(model)
    bench.remove(["layers.0", "norms.0"])
    assert model.num_layers == 1


def test_the_position_bias_goes_to_the_new_first_block_with_its_optimiser_state():
    model, layers = t5()
    bias = model.decoder.block[0].layer[0].SelfAttention.relative_attention_bias
    optimizer = torch.optim.Adam(model.parameters())
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()

    report = wb.Workbench(model, optimizer=optimizer).remove(f"{layers}.0")

    assert model.decoder.block[0].layer[0].SelfAttention.relative_attention_bias is bias
    assert optimizer.state[bias.weight]["exp_avg"].any()
    assert not any("relative_attention_bias" in path for path in report.dropped)


def test_a_t5_that_is_built_from_a_table_without_its_first_block():
    model, layers = t5()
    table = wb.table(model)
    built = wb.build(table[~table.index.str.startswith(f"{layers}.0")])
    wb.Workbench(model).remove(f"{layers}.0")
    assert built.config.to_dict() == model.config.to_dict()
    torch.testing.assert_close(generated(built, True), generated(model, False))


def test_a_duplicated_layer_shares_the_models_config():
    model, layers = qwen()
    wb.Workbench(model).duplicate(f"{layers}.0")
    assert model.model.layers[1].self_attn.config is model.config


def test_torchs_encoder_counts_its_layers():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 3)
    wb.Workbench(model).remove("layers.1")
    assert model.num_layers == 2
