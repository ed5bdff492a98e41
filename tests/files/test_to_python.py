"""Generated source is tidy, and makes the same model where workbench cannot be imported."""

import runpy
import subprocess
import sys
import threading
from functools import partial

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import workbench as wb
from tests.catalog.test_kinds import BUILT_IN, example, example_inputs
from tests.model.test_stored_objects import VALUES
from tests.support import exported
from tests.support.exported import Holder, Valve
from tests.support.models import Block, Tied, cnn, fingerprint, images, mlp
from tests.support.paths import ROOT
from tests.support.zoo import ZOO
from workbench.catalog.holders import CALLBACKS
from workbench.files.python.source import file_text, fragment
from workbench.files.python.syntax import render

ODD_NAMES = ["in", "a b", 'x"); import os #', "it's\n", "ﬁ", "层" * 30, "train", "01", "\\"]
pytestmark = pytest.mark.filterwarnings("ignore:.*(weight_norm|enable_nested_tensor)")

wb.register(exported.mix)
wb.register(Valve)


def build(model):
    names = {}
    exec(wb.to_python(model), names)
    return names["build"]()


def changed(model, *edits):
    """The model after each edit, which is a function or a `(path, name, value)` to set."""
    for edit in edits:
        if callable(edit):
            edit(model)
        else:
            setattr(model.get_submodule(edit[0]), *edit[1:])
    return model


def encoder(layers=3):
    layer = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True)
    return nn.TransformerEncoder(layer, layers, nn.LayerNorm(4))


def prune_all(model):
    for module in model.modules():
        if isinstance(module, nn.Linear):
            prune.l1_unstructured(module, "weight", 0.5)


def nested(depth):
    model = nn.Linear(4, 4).requires_grad_(False)
    for _ in range(depth):
        model = nn.Sequential(model, nn.Linear(4, 4))
    return model


def shared():
    layer = nn.Linear(4, 4)
    return nn.Sequential(layer, nn.Sequential(nn.Tanh(), layer).eval(), Block(), layer)


def odd_names():
    rows = [(1, "linear", name, "4, 4") for name in ODD_NAMES]
    model = wb.build([(0, "sequential"), *rows])
    for name, layer in model._modules.items():
        layer.bias.requires_grad_(False)
        layer.register_buffer(f"{name} ", torch.rand(2), persistent=False)
        vars(layer)[f"{name}?"] = name
    return model


def edited_block():
    bench = wb.Workbench(Block())
    bench.wrap("inner")
    bench.insert("linear", "4, 4", into="inner")
    bench.replace("act", "scale", "0.5")
    return bench.model


def edited_resnet():
    model, inputs, package = ZOO["resnet18"]()
    bench = wb.Workbench(model)
    bench.set("layer1.0.conv1", out_channels=5)
    bench.set("layer1.0.bn1", num_features=5)
    bench.set("layer1.0.conv2", in_channels=5)
    bench.replace("layer2.1.relu", "tanh")
    return model, inputs, package


def rows(*shape):
    return torch.randn(*shape, 4)


WIDER = ("linear1", partial(nn.Linear, 4, 9)), ("linear2", partial(nn.Linear, 9, 4))
CALLBACK = {"fn": "mix", "parameters": {"gain": [2.0]}, "buffers": {"shift": [1, 2, 3, 4]}}
# Each gives a model, and its input if that is not a batch of rows.
CASES = {
    "cnn": lambda: (cnn(), images()),
    "channels last": lambda: (
        nn.Sequential(nn.Conv2d(3, 4, 3)).to(memory_format=torch.channels_last),
        torch.randn(1, 3, 5, 5),
    ),
    "deep": lambda: nested(110),
    "shared": shared,
    "tied": lambda: (Tied(), torch.arange(5)),
    "frozen": lambda: changed(
        mlp(), lambda m: m[0].requires_grad_(False), lambda m: m[2].bias.requires_grad_(False)
    ),
    "modes": lambda: changed(encoder().eval(), lambda m: m.layers[1].dropout.train()),
    "own train": lambda: nn.Sequential(exported.Stubborn()).eval(),
    "double": lambda: (nn.Sequential(mlp(), Block(2)).double(), rows(3).double()),
    "mixed dtypes": lambda: exported.Mixed(),
    "odd names": odd_names,
    "callback": lambda: wb.build([(0, "callback", "", CALLBACK), (1, "linear", "fc", "4, 4")]),
    "parmdict": lambda: (wb.build([(0, "parmdict", "", {"z": [1.0, 2.0], "a": [3.0]})]), None),
    "registered": lambda: wb.build([(0, "valve", "", "4, scale=2.0")]),
    "registered and edited": lambda: changed(
        wb.build([(0, "valve", "", "4")]), ("", "gate", nn.Tanh()), ("inner", "scale", 3.0)
    ),
    "registered but constructed": lambda: Valve(4),
    "resized implied": lambda: (
        changed(encoder(), *[("layers.1", name, make()) for name, make in WIDER]).eval(),
        rows(2, 3),
    ),
    "replaced implied": lambda: changed(
        encoder(),
        ("layers.0", "activation", nn.SiLU()),
        ("layers.2", "norm1", Block()),
        ("", "norm", None),
        lambda m: m.layers.__setitem__(1, m.layers[2]),
    ),
    "chain": lambda: wb.build([(0, "sequential"), (1, "residual"), (2, "tanh")]),
    "loose tensors": exported.Loose,
    "references": exported.Wired,
    "hooks": exported.Hooked,
    "lazy": lambda: nn.Sequential(nn.LazyLinear(3)),
    "recurrent": lambda: parametrizations.weight_norm(nn.GRU(4, 3), "weight_hh_l0"),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(4, 4), dim=None),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
    "orthogonal": lambda: parametrizations.orthogonal(nn.Linear(4, 4), orthogonal_map="cayley"),
    "own parametrization": lambda: parametrize.register_parametrization(Block(), "gain", Block()),
    "old norms": lambda: nn.Sequential(
        nn.utils.weight_norm(nn.Linear(4, 4)), nn.utils.spectral_norm(nn.Linear(4, 4))
    ),
    "pruned": lambda: changed(
        nn.Sequential(encoder(1), Block()),
        prune_all,
        lambda m: prune.random_unstructured(m[1], "gain", 0.5),
    ),
    "traced": lambda: torch.fx.symbolic_trace(Block()),
    "edited foreign": edited_block,
}
SLOW = ("pretrained", "resnet18", "efficientnet", "densenet", "googlenet", "mixer", "mobilevit")
THIRD_PARTY = {name: ZOO[name] for name in ZOO if name not in SLOW} | {"edited": edited_resnet}
NAMES = list(dict.fromkeys([*BUILT_IN, *CASES]))  # A case may stand in for a kind's example.


def case(name):
    """A model, and its inputs."""
    if name not in CASES:
        return example(name), example_inputs(name)
    made = CASES[name]()
    model, x = made if isinstance(made, tuple) else (made, rows(3))
    return model, () if x is None else (x,)


def stem(name):
    return f"model_{name.replace(' ', '_')}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each model's source and state, and what the two gave in another process."""
    folder = tmp_path_factory.mktemp("sources")
    for name in NAMES:
        torch.manual_seed(0)
        model, args = case(name)
        (folder / f"{stem(name)}.py").write_text(wb.to_python(model), encoding="utf-8")
        if name.startswith("lazy"):
            model(*args)
        torch.save((model.state_dict(), args), folder / f"{stem(name)}.in")
        torch.save(exported.observe(model, *args), folder / f"{stem(name)}.expected")
    subprocess.run([sys.executable, "-m", "tests.support.exported", folder], check=True, cwd=ROOT)
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_the_source_makes_the_same_model_without_workbench(name, folder):
    expected, found = (torch.load(folder / f"{stem(name)}.{end}") for end in ("expected", "found"))
    assert not isinstance(found, str), found
    assert_same(found, expected)


@pytest.mark.parametrize("name", THIRD_PARTY)
def test_third_party_models(name, tmp_path):
    model, inputs, _ = THIRD_PARTY[name]()
    text = wb.to_python(model.eval())
    (tmp_path / "model.py").write_text(text, encoding="utf-8")

    built = runpy.run_path(str(tmp_path / "model.py"))["build"]()
    built.load_state_dict(model.state_dict())

    assert_same(exported.observe(built, **inputs), exported.observe(model, **inputs))
    assert "workbench" not in text
    assert_tidy(tmp_path)


def assert_same(found, expected):
    assert found["facts"] == expected["facts"]
    torch.testing.assert_close(found["outputs"], expected["outputs"], rtol=0, atol=0)


def assert_tidy(folder):
    # PIE804 would turn a key with a ligature into a keyword, which Python reads as another name.
    check = ["check", "--extend-select", "B,C4,F,I,UP", "--ignore", "PIE804"]
    for command in (["format", "--diff"], check):
        ruff = [sys.executable, "-m", "ruff", *command, "--isolated", "--no-cache"]
        result = subprocess.run(ruff, capture_output=True, text=True, cwd=folder)
        assert result.returncode == 0, result.stdout + result.stderr


def test_ruff_finds_nothing_to_change(folder):
    assert_tidy(folder)


def test_torchs_layers_read_as_if_written_by_hand():
    model = cnn()
    model.features.requires_grad_(False)
    assert (
        wb.to_python(model.eval())
        == """\
from collections import OrderedDict

from torch import nn


def build():
    model = nn.Sequential(
        OrderedDict(
            features=nn.Sequential(
                nn.Conv2d(1, 4, kernel_size=3), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
            ),
            flatten=nn.Flatten(),
            head=nn.Linear(144, 10),
        )
    )
    model.features.requires_grad_(False)
    model.eval()
    return model
"""
    )


def test_only_the_differences_from_a_constructor_are_written():
    model = changed(encoder(), ("layers.1", "dropout2", nn.Identity()))
    assert wb.to_python(model).splitlines()[-3:] == [
        "    )",
        "    model.layers[1].dropout2 = nn.Identity()",
        "    return model",
    ]


def test_only_the_kinds_that_are_needed_are_written():
    text = wb.to_python([(0, "sequential"), (1, "scale", "", "2"), (1, "relu")])
    defined = [line for line in text.splitlines() if line.startswith(("class ", "def "))]
    assert defined == ["class Layer(nn.Module):", "class Scale(Layer):", "def build():"]


def test_blocks_that_are_alike_are_written_once():
    model = nn.Sequential(*[Block() for _ in range(12)])
    assert wb.to_python(model).count("nn.Linear(4, 4)") == 1
    assert len(set(build(model))) == 12


@pytest.mark.parametrize("name", VALUES)
def test_an_attribute_comes_back(name):
    assert repr(build(Holder(value=VALUES[name])).value) == repr(VALUES[name])


def test_attributes_point_into_the_new_model():
    model = build(exported.Wired())
    assert model.steps[0] is model.layer
    assert model.child.parent() is model
    assert model.child.config is model.config is model.config.me
    assert model.child.weights[0] is model.layer.bias


def test_a_kept_handle_removes_the_new_models_hook():
    original, x = exported.Hooked(), rows(3)
    model = build(original)
    model.load_state_dict(original.state_dict())
    model.handle.remove()
    assert torch.equal(2 * model(x), original(x))


LITERALS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda items: (
        st.lists(items) | st.lists(items).map(tuple) | st.dictionaries(st.text(max_size=20), items)
    ),
    max_leaves=15,
)
CHILD_NAMES = st.text(st.characters(exclude_characters="."), min_size=1, max_size=12)


def test_any_text_stays_text(tmp_path):
    @settings(max_examples=20)
    @given(
        st.dictionaries(CHILD_NAMES | st.sampled_from(ODD_NAMES), LITERALS, min_size=1, max_size=4)
    )
    def check(values):
        model = nn.Module()
        for name, value in values.items():
            model._modules[name] = nn.ReLU().train(bool(value))
            vars(model._modules[name])[f"{name}_"] = value
        built = build(model)
        found = {name: vars(child)[f"{name}_"] for name, child in built._modules.items()}
        assert repr(found) == repr(values)
        assert [m.training for m in built.modules()] == [m.training for m in model.modules()]
        file = tmp_path / f"model_{len(list(tmp_path.iterdir()))}.py"
        file.write_text(wb.to_python(model), encoding="utf-8")

    check()
    assert_tidy(tmp_path)


def test_writing_changes_nothing():
    model = nn.Sequential(cnn(), parametrizations.spectral_norm(nn.Linear(10, 4)), shared())
    model.append(wb.build([(0, "valve", "", "4")]))
    definition = wb.table(cnn(), state=False)
    before, random_state = fingerprint(model), torch.get_rng_state()

    wb.to_python(model)
    wb.to_python(definition)

    assert fingerprint(model) == before
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_compiled_models_state_loads():
    inner, x = Block(), rows(3)
    model = torch.compile(nn.Sequential(torch.compile(inner, backend="eager")), backend="eager")
    built = build(model)
    built.load_state_dict(model.state_dict())
    assert torch.equal(built(x), inner(x))


def test_no_weights_are_needed():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(2**20, 2**20), Block(2**20))
    assert "nn.Parameter(torch.zeros(1048576))" in wb.to_python(model)


def test_an_edited_table_is_written_as_it_builds():
    table = wb.table(nn.Sequential(Block(), nn.ReLU()))
    table.loc["0.act", "module"] = "tanh"
    table.at["0", "options"]["scale"] = 2.0
    assert wb.to_python(table) == wb.to_python(wb.build(table))
    assert (build(table)[0].scale, type(build(table)[0].act)) == (2.0, nn.Tanh)


def test_the_values_that_a_definition_lists_are_written():
    built = build([(0, "callback", "", CALLBACK)])
    assert (built.gain.tolist(), built.shift.tolist()) == ([2.0], [1, 2, 3, 4])


def test_a_class_named_in_text_needs_trust():
    table = pd.DataFrame({"depth": [0], "module": ["tests.support.models.Block"], "options": ["3"]})
    with pytest.raises(wb.TableError, match=r"trust=\['tests'\]"):
        wb.to_python(table)
    assert "nn.Linear(3, 3)" in wb.to_python(table, trust=["tests"])


def test_a_notebooks_classes_come_from_the_notebook(monkeypatch):
    for name in ("Linear", "nn", "model"):  # Names that the source would use for itself.
        cls = type(name, (Block,), {"__module__": "__main__"})
        monkeypatch.setattr(sys.modules["__main__"], name, cls, raising=False)
        assert type(build(nn.Sequential(cls()).eval())[0]) is cls


def hooked():
    layer = nn.ReLU()
    layer.register_forward_hook(lambda *_: None)
    return layer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Holder(act={"f": lambda x: x}), "Its act holds a lambda.*top of a module"),
        (lambda: Holder(lock=threading.Lock()), "Its lock holds a lock.*Remove it"),
        (lambda: Holder(layers=[nn.Linear(2, 2)]), "Its layers holds a Linear.*ModuleList"),
        (lambda: Holder(pool=wb.functional.maxpool2d), "Its pool holds"),
        (lambda: Holder(table=torch.rand(2**21)), "Its table holds.*persistent buffer"),
        (hooked, "A hook is a lambda"),
        (lambda: type("Local", (nn.Module,), {})(), "Its class is Local.*top of a module"),
        (lambda: wb.build(("callback", {"fn": "unnamed"})), "Its function is a lambda"),
    ],
)
def test_what_cannot_be_written_is_refused_by_row(make, message, monkeypatch):
    monkeypatch.setitem(CALLBACKS, "unnamed", lambda module, x: x)
    with pytest.raises(wb.TableError, match=f'Row "1": {message}'):
        wb.to_python(nn.Sequential(nn.ReLU(), make()))


def test_fragments_share_a_script():
    model = wb.build([(0, "sequential"), (1, "scale", "", "2"), (1, "linear", "", "4, 4")])
    first = fragment(model, import_kinds=True)
    second = fragment(Tied(), function="tied", taken={"Tied"}, imported=first.imports)
    lines = [render(part.expression, f"made_{n} = ") for n, part in enumerate((first, second))]
    names = {"Tied": "mine"}

    exec(file_text(first.imports | second.imports, [*second.definitions, *lines]), names)

    assert first.definitions == ()
    assert list(map(type, names["made_0"])) == list(map(type, model))
    assert names["made_1"].head.weight is names["made_1"].embed.weight
    assert names["Tied"] == "mine"
