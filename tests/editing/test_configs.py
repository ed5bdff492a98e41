"""After any edit, a library's own way of saving writes the edited model, or refuses to."""

import copy
import gc
import inspect
import pickle
import random

import pytest
import torch
import transformers as hf
from torch import nn

import workbench as wb
from tests.support.pretrained import (
    BERT,
    IDS,
    LLAMA,
    PADDING,
    SIZES,
    assert_refuses,
    bert,
    both,
    llama,
    make,
    output,
    reloaded,
)


def narrow_bert_throughout(bench):
    bench.set("bert.embeddings.word_embeddings", embedding_dim=24)
    bench.set([*both(BERT + "attention.self.query"), "bert.pooler.dense"], out_features=24)


def remove_by_table(bench):
    table = bench.table
    bench.table = table[~table.index.str.startswith("model.layers.0")]


def narrow_by_hand(bench):
    bench.set(both(BERT + "intermediate.dense"), out_features=16, follow=False)
    bench.set(both(BERT + "output.dense"), in_features=16, follow=False)


DESCRIBED = {
    "every MLP": (bert, narrow_by_hand, {"intermediate_size": 16}),
    "stream and heads": (
        bert,
        narrow_bert_throughout,
        {"hidden_size": 24, "num_attention_heads": 3},
    ),
    "fewer classes": (
        bert,
        lambda bench: bench.set("classifier", out_features=2),
        {"id2label": {0: "no", 1: "yes"}},
    ),
    "another head": (
        bert,
        lambda bench: bench.replace("classifier", "linear", "out_features=2"),
        {"id2label": {0: "LABEL_0", 1: "LABEL_1"}},
    ),
    "stream": (
        llama,
        lambda bench: bench.set("model.embed_tokens", embedding_dim=24),
        {"hidden_size": 24, "head_dim": 8},
    ),
    "query heads": (
        llama,
        lambda bench: bench.set(both(LLAMA + "self_attn.q_proj"), out_features=16),
        {"num_attention_heads": 2, "num_key_value_heads": 2},
    ),
    "query heads, without head_dim in the config": (
        lambda: make("Qwen2ForCausalLM", **SIZES, num_key_value_heads=2),
        lambda bench: bench.set(both(LLAMA + "self_attn.q_proj"), out_features=16),
        {"num_attention_heads": 2, "head_dim": 8},
    ),
    "an untied vocabulary": (
        llama,
        lambda bench: bench.set("lm_head", out_features=60),
        {"vocab_size": 60},
    ),
    "activations": (
        llama,
        lambda bench: bench.replace(both(LLAMA + "mlp.act_fn"), "gelu"),
        {"hidden_act": "gelu"},
    ),
    "untying": (
        lambda: llama(tie_word_embeddings=True),
        lambda bench: bench.replace("lm_head", "linear", "32, 50, bias=False"),
        {"tie_word_embeddings": False},
    ),
    "a table": (llama, remove_by_table, {"num_hidden_layers": 1}),
}


@pytest.mark.parametrize(("build", "edit", "expected"), DESCRIBED.values(), ids=DESCRIBED)
def test_a_config_that_can_describe_the_edit_follows_it(build, edit, expected, tmp_path):
    model = build()
    bench, config = wb.Workbench(model, IDS), model.config.to_dict()

    edit(bench)

    edited = model.config.to_dict()
    while "nothing" not in repr(bench.undo()):
        pass
    assert model.config.to_dict() == config
    while "nothing" not in repr(bench.redo()):
        pass
    assert model.config.to_dict() == edited
    loaded = reloaded(model, tmp_path)
    assert {name: getattr(loaded.config, name) for name in expected} == expected


UNDESCRIBED = {
    "one MLP": lambda bench: bench.set(BERT.format(0) + "intermediate.dense", out_features=16),
    "the stream": lambda bench: bench.set("bert.embeddings.word_embeddings", embedding_dim=24),
    "heads": lambda bench: bench.set(both(BERT + "attention.self.query"), out_features=16),
    "an activation": lambda bench: bench.replace("bert.pooler.activation", "relu"),
    "an option": lambda bench: bench.set("bert.embeddings.LayerNorm", eps=0.1),
    "a wrapper": lambda bench: bench.wrap("bert.pooler.dense"),
    "a removal": lambda bench: bench.remove("bert.pooler"),
}


@pytest.mark.parametrize("edit", UNDESCRIBED.values(), ids=UNDESCRIBED)
def test_otherwise_saving_refuses_until_the_edit_is_undone(edit, tmp_path):
    bench = wb.Workbench(model := bert(), IDS)
    if edit is UNDESCRIBED["a removal"]:
        bench = wb.Workbench(model)

    assert "save_pretrained now refuses" in repr(edit(bench))

    assert_refuses(model, tmp_path, 'row "bert')
    assert_refuses(model.bert, tmp_path)
    bench.undo()
    reloaded(model, tmp_path)
    bench.redo()
    assert_refuses(model, tmp_path)


@pytest.mark.parametrize("part", ["bert", "bert.encoder"])
def test_a_bench_on_a_part_keeps_the_whole_model_true(part, tmp_path):
    bench = wb.Workbench((model := bert()).get_submodule(part))
    layer = "bert.encoder.layer.0".removeprefix(f"{part}.")

    bench.set(f"{layer}.output.LayerNorm", eps=0.1)

    assert_refuses(model, tmp_path, "bert.encoder.layer.0.output")
    bench.remove(layer)
    assert reloaded(model, tmp_path).config.num_hidden_layers == 1


def test_a_bench_on_a_plain_torch_part_keeps_the_whole_model_true(tmp_path):
    wb.Workbench((model := bert()).classifier).set("", out_features=5)
    assert reloaded(model, tmp_path).config.num_labels == model.num_labels == 5
    assert model(IDS, labels=torch.tensor([4, 0])).loss.isfinite()


def test_a_vocabulary_that_is_as_large_as_another_width(tmp_path):
    model = make("LlamaForCausalLM", **SIZES | {"vocab_size": 48})
    wb.Workbench(model, IDS).set("model.embed_tokens", num_embeddings=60)
    config = reloaded(model, tmp_path).config
    assert (config.vocab_size, config.intermediate_size) == (60, 48)
    assert model(IDS, labels=IDS).loss.isfinite()


def test_a_model_that_is_built_from_an_edited_table_whose_original_is_gone(tmp_path):
    wb.save(original := llama(), file := tmp_path / "model.safetensors")
    table = wb.load(file, trust=["transformers"])
    gc.collect()

    model = wb.build(table[~table.index.str.startswith("model.layers.0")])

    assert model.model.layers[0].self_attn.layer_idx == 0
    wb.Workbench(original).remove("model.layers.0")
    torch.testing.assert_close(output(reloaded(model, tmp_path)), output(original))


def test_a_model_that_is_built_from_an_edited_table(tmp_path):
    table = wb.table(original := llama())

    model = wb.build(table[~table.index.str.startswith("model.layers.0")])

    assert reloaded(model, tmp_path).config.num_hidden_layers == 1
    assert model.model.layers[0].self_attn.layer_idx == 0
    assert reloaded(original, tmp_path).config.num_hidden_layers == 2
    table.at["model.norm", "options"]["variance_epsilon"] = 0.1
    assert_refuses(wb.build(table), tmp_path, "model.norm")


@pytest.mark.parametrize("layers", [[0], [0, 1]])
def test_a_model_that_an_edited_one_is_loaded_into(layers, tmp_path):
    paths = [f"model.layers.{number}.mlp.up_proj" for number in layers]
    wb.Workbench(edited := llama(), IDS).set(paths, out_features=16)
    wb.save(edited, file := tmp_path / "edited.safetensors")

    wb.load(file, into=(model := llama()), trust=["transformers"])

    if layers == [0]:
        assert_refuses(model, tmp_path, "layers.0.mlp")
    else:
        torch.testing.assert_close(output(reloaded(model, tmp_path)), output(edited))


def test_a_part_that_the_edit_left_alone_still_saves(tmp_path):
    wb.Workbench(model := bert()).wrap("classifier")
    assert_refuses(model, tmp_path)
    reloaded(model.bert, tmp_path)


def test_the_refusal_goes_wherever_the_model_goes_and_needs_no_workbench(tmp_path):
    wb.Workbench(model := bert(), IDS).set(BERT.format(0) + "intermediate.dense", out_features=16)
    wb.save(model, file := tmp_path / "model.safetensors")
    source, pickled, scope = wb.to_python(model), pickle.dumps(model), {}
    exec(source, scope)
    (exported := scope["build"]()).load_state_dict(model.state_dict())
    loaded = wb.build(wb.load(file, trust=["transformers"]))

    assert "import workbench" not in source
    assert b"workbench." not in pickled
    assert inspect.signature(model.save_pretrained)  # A diffusers pipeline asks for it.
    for other in (copy.deepcopy(model), pickle.loads(pickled), loaded, exported):
        torch.testing.assert_close(output(other), output(model))
        assert_refuses(other, tmp_path)
        report = wb.Workbench(other, IDS).set(
            BERT.format(1) + "intermediate.dense", out_features=16
        )
        assert "save_pretrained works" in repr(report)
        assert reloaded(other, tmp_path).config.intermediate_size == 16


@pytest.mark.parametrize("way", ["copy", "file"])
def test_trainer_still_checkpoints_and_resumes(way, tmp_path):
    wb.Workbench(model := bert()).replace("bert.pooler.activation", "relu")
    if way == "file":
        wb.save(model, file := tmp_path / "model.safetensors")
        model = wb.build(wb.load(file, trust=["transformers"]))
    model, resumed = copy.deepcopy(model) if way == "copy" else model, copy.deepcopy(model)
    options = hf.TrainingArguments(tmp_path, max_steps=2, save_steps=1, disable_tqdm=True)
    data = [{"input_ids": ids, "labels": 1} for ids in IDS]

    (trainer := hf.Trainer(model, options, train_dataset=data)).train()
    hf.Trainer(resumed, options, train_dataset=data).train(str(tmp_path / "checkpoint-1"))

    torch.testing.assert_close(resumed.state_dict(), model.state_dict())
    with pytest.raises(ValueError, match="resume_from_checkpoint"):
        type(model).from_pretrained(tmp_path / "checkpoint-2")
    with pytest.raises(RuntimeError, match=r"wb\.save"):
        trainer.save_model()


def test_what_changes_no_output_and_what_other_code_did_block_nothing(tmp_path):
    model = bert()
    model.bert.encoder.layer[0].attention.self.layer_idx = None
    bench = wb.Workbench(model, IDS)
    bench.set("dropout", p=0.4)
    bench.freeze("bert")
    bench.init("classifier")
    bench.duplicate("bert.encoder.layer.0")
    assert reloaded(model, tmp_path).config.num_hidden_layers == 3


def test_the_report_names_a_dropout_that_the_checkpoint_leaves_out(tmp_path):
    bench = wb.Workbench(model := bert(), IDS)
    report = bench.set("bert.encoder.layer.0.output.dropout", p=0.4)
    assert "p=0.4" in report.notes[0]
    assert reloaded(model, tmp_path).bert.encoder.layer[0].output.dropout.p != 0.4
    assert not bench.set("classifier", out_features=5).notes


def test_a_model_within_the_users_own_module_and_a_large_one(tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.editing.model_index.LARGE", 10)
    bench = wb.Workbench(nn.Sequential(model := llama()))
    bench._repr_mimebundle_()
    bench._open_screen()
    bench.replace("0.model.layers.0.mlp.act_fn", "relu")
    assert_refuses(model, tmp_path, 'row "0.model.layers.0.mlp.act_fn"')
    bench.replace("0.model.layers.1.mlp.act_fn", "relu")
    assert reloaded(model, tmp_path).config.hidden_act == "relu"


@pytest.mark.parametrize("seed", range(2))
def test_any_sequence_of_edits_saves_truly_or_not_at_all(seed, tmp_path):
    bench, choose = wb.Workbench(model := llama(), IDS), random.Random(seed).choice
    edits = [
        lambda layer: bench.set(f"{layer}.mlp.up_proj", out_features=choose([24, 48])),
        lambda layer: bench.set(f"{layer}.post_attention_layernorm", variance_epsilon=0.1),
        lambda layer: bench.set("model.embed_tokens", embedding_dim=choose([16, 32])),
        lambda layer: bench.replace(f"{layer}.mlp.act_fn", choose(["silu", "relu"])),
        lambda layer: bench.remove(layer) if len(model.model.layers) > 1 else None,
        lambda layer: bench.duplicate(layer),
        lambda layer: bench.undo(),
    ]
    for _ in range(6):
        choose(edits)(f"model.layers.{choose(range(len(model.model.layers)))}")
        parts = [
            (x.mlp.up_proj.out_features, "Re" in type(x.mlp.act_fn).__name__)
            for x in model.model.layers
        ]
        norms = {getattr(part, "variance_epsilon", 1e-6) for part in model.modules()}
        if len(set(parts)) == len(norms) == 1:
            reloaded(model, tmp_path)
        else:
            assert_refuses(model, tmp_path)


@pytest.mark.parametrize("name", ["Llama", "Qwen3", "StableLm"])
def test_fewer_query_heads_work_in_the_branches_that_the_example_did_not_take(name):
    wb.Workbench(model := llama(name), IDS).set("model.layers.0.self_attn.q_proj", out_features=16)
    settings = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}

    results = []
    for attention, use_cache in (("sdpa", True), ("sdpa", False), ("eager", True)):
        model.set_attn_implementation(attention)
        result = model.generate(IDS, attention_mask=PADDING, use_cache=use_cache, **settings)
        results.append(result.logits)

    torch.testing.assert_close(results[0][0][1], output(model)[1, -1])
    torch.testing.assert_close(results[1:], results[:1] * 2)
