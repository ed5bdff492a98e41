"""Attention is narrowed and widened by whole heads, in any layout and however it is asked for."""

import copy
import pickle
import random

import numpy as np
import pytest
import torch
from timm.models import levit
from torch import nn
from torch.testing import assert_close

import workbench as wb
from tests.support.attentions import HEAD_SIZE, IDS, LAYOUTS, masked, output, size_option
from tests.support.handwritten import Net, steps
from tests.support.models import fingerprint
from workbench import conventions

TRUSTED = ["transformers", "tests"]


def ask(bench, layout, layer, heads, way):
    """Give a layer that still has all its heads so many, in one of the three natural ways."""
    if way == "count":
        return bench.set(layout.row(layer), **{layout.count: heads})
    path = layout.row(layer, layout.query if way == "out" else layout.out)
    projection = bench.model.get_submodule(path)
    if way == "out" and layout.is_fused:
        heads += 2 * (heads if layout.key_heads == layout.heads else layout.key_heads)
    return bench.set(path, **{size_option(projection, way): heads * HEAD_SIZE})


def assert_stored_sizes(model, layout, layer, heads):
    key_heads = heads if layout.key_heads == layout.heads else layout.key_heads
    expected = dict.fromkeys(conventions.HEAD_COUNTS, heads)
    expected |= dict.fromkeys(conventions.KEY_HEAD_COUNTS, key_heads)
    expected |= dict.fromkeys(conventions.QUERIES_PER_KEY, heads // key_heads)
    expected |= dict.fromkeys(conventions.ALL_HEADS_SIZES, heads * HEAD_SIZE)
    for module in model.get_submodule(layout.row(layer)).modules():
        stored = {name: value for name, value in vars(module).items() if name in expected}
        assert stored == {name: expected[name] for name in stored}


@pytest.mark.parametrize("name", LAYOUTS)
def test_narrowing_equals_masking_and_widening_keeps_the_outputs(name):
    layout, chance = LAYOUTS[name], random.Random(name)
    model, inputs = layout.build()
    bench, original, before = wb.Workbench(model, inputs), copy.deepcopy(model), fingerprint(model)
    step = 1 if layout.key_heads == layout.heads else layout.key_heads
    fewer, more = chance.randrange(step, layout.heads, step), layout.heads + step
    layer, ways = chance.randrange(2), chance.sample(["out", "in", "count"], 2)

    ask(bench, layout, layer, fewer, ways[0])

    expected = output(masked(original, model, layout.out), inputs)
    assert_close(output(model, inputs), expected)
    assert_stored_sizes(model, layout, layer, fewer)
    # All the layers of a T5 stack use the first one's position bias.
    assert_stored_sizes(model, layout, 1 - layer, fewer if name == "t5" else layout.heads)

    ask(bench, layout, 1 - layer, more, ways[1])

    assert_close(output(model, inputs), expected)
    assert_stored_sizes(model, layout, 1 - layer, more)
    output(model.train(), inputs).square().sum().backward()
    assert model.get_submodule(layout.row(1 - layer, layout.out)).weight.grad.all()
    model.eval().zero_grad()
    bench.undo()
    bench.undo()
    assert fingerprint(model) == before
    assert torch.equal(output(model, inputs), output(original, inputs))


@pytest.mark.parametrize("name", ["llama", "llama, eager"])
def test_each_group_loses_its_own_least_important_heads(name):
    model, inputs = LAYOUTS[name].build()
    attention = model.model.layers[0].self_attn
    attention.o_proj.weight.detach().unflatten(1, (6, -1))[:, [0, 5]] = 0
    expected = output(model, inputs)

    report = wb.Workbench(model, inputs).set("model.layers.0.self_attn", num_attention_heads=4)

    assert_close(output(model, inputs), expected)
    assert report.notes[0] == "Heads kept: model.layers.0.self_attn [1, 2, 3, 4]."


def generated(model):
    settings = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    padding = torch.tensor([[0, 0, 1, 1, 1], [1] * 5])
    return model.generate(IDS, attention_mask=padding, do_sample=False, **settings).logits


@pytest.mark.parametrize("name", ["llama", "phi3", "falcon, grouped"])
def test_layers_with_fewer_groups_or_smaller_groups_generate_with_a_cache(name):
    layout = LAYOUTS[name]
    model, inputs = layout.build()
    bench, original = wb.Workbench(model, inputs), copy.deepcopy(model)

    bench.set(layout.row(0), num_key_value_heads=1, num_attention_heads=2)
    bench.set(layout.row(1), num_key_value_groups=1)

    expected = generated(masked(original, model, layout.out))
    assert_close(generated(model), expected)
    model.set_attn_implementation("eager")
    assert_close(generated(model), expected)


@pytest.mark.parametrize("name", ["gpt2", "phi3", "bloom", "nanogpt"])
def test_a_narrowed_model_is_saved_exported_and_narrowed_again(name, tmp_path):
    layout = LAYOUTS[name]
    model, inputs = layout.build()
    original = copy.deepcopy(model)
    ask(wb.Workbench(model, inputs), layout, 1, layout.heads - 2, "count")
    wb.save(model, tmp_path / "model.safetensors")
    loaded, names = wb.build(wb.load(tmp_path / "model.safetensors", trust=TRUSTED)), {}
    exec(source := wb.to_python(model), names)
    exported = names["build"]().eval()
    exported.load_state_dict(model.state_dict())

    assert "import workbench" not in source
    assert "from workbench" not in source
    for other in (loaded, exported, pickle.loads(pickle.dumps(model))):
        assert torch.equal(output(other, inputs), output(model, inputs))
    ask(wb.Workbench(loaded, inputs), layout, 1, layout.heads // 2 - 1, "count")
    assert_close(output(loaded, inputs), output(masked(original, loaded, layout.out), inputs))


@pytest.mark.parametrize("name", ["llama", "phi3"])
def test_the_config_follows_when_all_layers_have_as_many_heads(name, tmp_path):
    model, inputs = LAYOUTS[name].build()
    bench = wb.Workbench(model, inputs)
    bench.set("model.layers.1.self_attn", num_attention_heads=8)
    bench.set("", num_attention_heads=4)

    model.save_pretrained(tmp_path)

    assert all(layer.self_attn.config is model.config for layer in model.model.layers)
    assert_close(output(type(model).from_pretrained(tmp_path), inputs), output(model, inputs))


@pytest.mark.parametrize(
    ("name", "part", "options", "nearest"),
    [
        ("gpt2", "c_attn", {"out_features": 29}, [24, 36]),
        ("gpt2", "c_attn", {"out_features": 52}, [48, 60]),
        ("llama", "q_proj", {"out_features": 18}, [16, 24]),
        ("llama", "", {"num_attention_heads": 5}, [4, 6]),
        ("llama", "", {"num_attention_heads": 6, "num_key_value_heads": 1}, []),
        ("timm vit", "qkv", {"out_features": 5}, [12]),
    ],
)
def test_a_size_that_cannot_work_is_refused_with_the_nearest_that_can(name, part, options, nearest):
    model, inputs = LAYOUTS[name].build()
    before = fingerprint(model)

    with pytest.raises(wb.TableError, match=" and ".join(map(str, nearest)) or "share") as refusal:
        wb.Workbench(model, inputs).set(LAYOUTS[name].row(0, part), **options)

    assert refusal.value.facts == {"nearest": nearest}
    assert fingerprint(model) == before


def test_a_width_that_is_no_multiple_of_the_head_size_makes_each_head_smaller():
    model, inputs = LAYOUTS["timm vit"].build()
    bench, attention = wb.Workbench(model, inputs), model.blocks[0].attn
    bench.set("blocks.0.attn", num_heads=3)

    report = bench.set("blocks.0.attn.qkv", out_features=18)

    assert (attention.num_heads, attention.head_dim, attention.proj.in_features) == (3, 2, 6)
    assert 'Each head of row "blocks.0.attn" now has 2 units instead of 4.' in report.notes


def test_a_single_head_can_be_joined_by_others():
    model, inputs = LAYOUTS["timm vit"].build()
    bench = wb.Workbench(model, inputs)
    bench.set("blocks.0.attn", num_heads=1)
    expected = output(model, inputs)

    bench.set("blocks.0.attn.proj", in_features=12)

    assert model.blocks[0].attn.num_heads == 3
    assert_close(output(model, inputs), expected)


def test_a_count_with_a_head_size_that_keeps_the_width_only_regroups_the_units():
    def forward(m, x):
        heads = m.a(x).view(2, 5, m.num_heads, m.head_dim).transpose(1, 2)
        return heads @ heads.mT

    model = Net(forward, a=nn.Linear(6, 8), num_heads=4, head_dim=2)
    assert wb.Workbench(model, steps()).set("", num_heads=2, head_dim=4).resized == ()
    assert model(steps()).shape == (2, 2, 5, 5)


def test_biases_that_a_layer_has_cached_are_computed_again():
    model, x = levit.Attention(8, 2, num_heads=4, resolution=2), torch.randn(2, 4, 8)
    model.eval()
    nn.init.normal_(model.attention_biases)
    bench, expected = wb.Workbench(model, x), model(x)

    bench.set("", num_heads=5)

    assert_close(model(x), expected)
    bench.undo()
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("name", ["bloom", "falcon, grouped", "nanogpt"])
def test_a_pattern_and_an_example_of_one_sample_narrow_all_layers(name):
    layout = LAYOUTS[name]
    model, inputs = layout.build()
    original = copy.deepcopy(model)
    bench = wb.Workbench(model, {key: batch[:1] for key, batch in inputs.items()})

    report = bench.set(layout.row("*"), **{layout.count: np.int64(2)})

    assert_close(output(model, inputs), output(masked(original, model, layout.out), inputs))
    assert "" not in report.followed  # No config describes these, so it stays as it was.
    for layer in range(2):
        assert_stored_sizes(model, layout, layer, 2)
