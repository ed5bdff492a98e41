"""What generated source looks like, which values it can hold, and what it refuses."""

import sys
import threading

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations

import workbench as wb
from tests.files.test_to_python import (
    CALLBACK,
    ODD_NAMES,
    assert_tidy,
    build,
    changed,
    encoder,
    rows,
    shared,
)
from tests.model.test_stored_objects import VALUES
from tests.support import exported
from tests.support.exported import Holder
from tests.support.models import Block, Tied, cnn, fingerprint
from workbench.catalog.holders import CALLBACKS
from workbench.files.python.source import file_text, fragment
from workbench.files.python.syntax import render

pytestmark = pytest.mark.filterwarnings("ignore:.*enable_nested_tensor")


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
