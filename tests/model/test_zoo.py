"""Third-party models come back bit for bit: from a table, and from a file in a new process."""

import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import workbench as wb
from tests.support.models import assert_same_state
from tests.support.paths import ROOT
from tests.support.zoo import ZOO, outputs

LOADER = """
import sys, pathlib, torch, workbench as wb
from workbench.model.nested import tensors_in
for file in pathlib.Path(sys.argv[1]).glob("*.safetensors"):
    inputs, trust = torch.load(file.with_suffix(".in"))
    model = wb.build(wb.load(file, trust=[trust]))
    with torch.no_grad():
        results = tensors_in(model(**inputs))
    torch.save((list(model.state_dict()), results), file.with_suffix(".out"))
"""


@pytest.fixture(scope="module")
def zoo():
    torch.manual_seed(0)
    models = {}
    for name, make in ZOO.items():
        try:
            model, inputs, trust = make()
        except (OSError, RuntimeError):
            if name != "pretrained" or os.environ.get("CI"):
                raise
        else:
            models[name] = model.eval(), inputs, trust
    return models


@pytest.fixture(scope="module")
def folder(zoo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo")
    for name, (model, inputs, trust) in zoo.items():
        wb.save(model, folder / f"{name}.safetensors")
        torch.save((inputs, trust), folder / f"{name}.in")
    subprocess.run([sys.executable, "-c", LOADER, folder], check=True, cwd=ROOT)
    return folder


@pytest.fixture(scope="module")
def expected(zoo):
    return {name: outputs(model, inputs) for name, (model, inputs, _) in zoo.items()}


@pytest.fixture(params=ZOO)
def name(request, zoo):
    if request.param not in zoo:
        pytest.skip("the pretrained weights cannot be downloaded")
    return request.param


def test_from_a_table(zoo, expected, name):
    model, inputs, _ = zoo[name]
    built = wb.build(wb.table(model))
    assert type(built) is type(model)
    assert_same_state(built, model)
    torch.testing.assert_close(outputs(built, inputs), expected[name], rtol=0, atol=0)


def test_from_a_file_in_a_new_process(zoo, expected, name, folder):
    model = zoo[name][0]
    keys, results = torch.load(folder / f"{name}.out")
    assert keys == list(model.state_dict())
    torch.testing.assert_close(results, expected[name], rtol=0, atol=0)


def test_plain_safetensors_reads_the_file(zoo, name, folder):
    state, plain = zoo[name][0].state_dict(), load_file(folder / f"{name}.safetensors")
    stored = {key: tensor for key, tensor in plain.items() if not key.startswith("@extra.")}
    torch.testing.assert_close(stored, {key: state[key] for key in stored}, rtol=0, atol=0)
    assert len(stored) == len({tensor.data_ptr() for tensor in state.values()})


def test_into_a_constructed_model_without_trust(zoo, expected, name, folder):
    other, inputs = ZOO[name]()[0], zoo[name][1]
    modules, parameters = list(other.modules()), list(other.parameters())

    wb.load(folder / f"{name}.safetensors", into=other)

    assert list(other.modules()) == modules
    assert all(a is b for a, b in zip(other.parameters(), parameters, strict=True))
    torch.testing.assert_close(outputs(other, inputs), expected[name], rtol=0, atol=0)


def test_the_bench_runs_it(zoo, name):
    model, inputs, _ = zoo[name]
    bench = wb.Workbench(model, inputs)
    bench.table = bench.table
    assert "nothing to undo" in repr(bench.undo())
    assert bench.problems.empty
    assert bench.run_batch().frame().query("what == 'weight_gradient'").norm.max() > 0


def test_a_definition_of_a_foreign_model_builds_unless_it_had_tensors_of_its_own(zoo, tmp_path):
    for name in ("mobilenet_v3", "llama", "bert"):
        wb.save(zoo[name][0], tmp_path / f"{name}.csv")

    built = wb.build(wb.load(tmp_path / "mobilenet_v3.csv", trust=["torchvision"]))
    table = wb.load(tmp_path / "llama.csv", trust=["transformers"])

    assert len(wb.load(tmp_path / "bert.csv", trust=["transformers"])) == len(
        wb.table(zoo["bert"][0])
    )
    assert repr(built) == repr(zoo["mobilenet_v3"][0])
    with pytest.raises(wb.TableError, match="cannot make its own weight"):
        wb.build(table)


def test_a_config_is_one_object_in_a_copy_and_not_the_originals(zoo, folder):
    model = zoo["llama"][0]
    for table in (wb.table(model), wb.load(folder / "llama.safetensors", trust=["transformers"])):
        built = wb.build(table)
        assert built.config is built.model.layers[1].self_attn.config is not model.config
        assert built.config.to_dict() == model.config.to_dict()


def test_into_keeps_what_the_constructor_set_up(zoo, folder):
    model, inputs, _ = ZOO["gpt2"]()
    wb.load(folder / "gpt2.safetensors", into=model, trust=["transformers"])
    assert len(model(**inputs, output_hidden_states=True).hidden_states) == 3
    assert model.lm_head.weight is model.transformer.wte.weight


def test_into_with_trust_leaves_hooks_wired(zoo, folder):
    model, inputs, _ = zoo["hooked"]
    other = ZOO["hooked"]()[0]
    wb.load(folder / "hooked.safetensors", into=other, trust=["timm"])
    torch.testing.assert_close(outputs(other, inputs), outputs(model, inputs), rtol=0, atol=0)


def test_the_advice_works_on_layers_that_take_keywords():
    model, inputs, _ = ZOO["llama"]()
    bench, expected = wb.Workbench(model.eval(), inputs), model(**inputs).logits

    bench.wrap("model.layers.1")
    bench.insert("identity", into="model.layers.1")
    assert torch.equal(model(**inputs).logits, expected)
    bench.replace("model.layers.1", "passthrough")

    assert bench.problems.empty
    assert not torch.equal(model(**inputs).logits, expected)


def test_an_optional_child_can_be_removed():
    model, inputs, _ = ZOO["googlenet"]()
    wb.Workbench(model.train()).remove("aux1")
    assert model(inputs["x"].repeat(2, 1, 1, 1)).aux_logits1 is None
