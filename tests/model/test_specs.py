"""Trees and depth-value specs, extending, registering, and the functional forms."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import workbench as wb
from tests.support.models import Block, assert_same_state, mlp
from tests.support.paths import DATA

KTORCH = json.loads((DATA / "ktorch_kinds.json").read_text())
ROWS = [(0, "sequential"), (1, "linear", "fc", "4, 3, bias=False"), (1, "sequential"), (2, "relu")]


@pytest.mark.parametrize(
    "spec",
    [
        ["sequential", ("linear", "fc", 4, 3, {"bias": False}), ["sequential", "relu"]],
        [
            ("sequential",),
            [("linear", "fc", {"in": 4, "out": 3, "bias": False})],
            [["sequential"], ["relu"]],
        ],
        ("sequential", ["linear", "fc", 4, 3, False], ("sequential", ("relu",))),
        [(0, "sequential"), (1, ("linear", "fc", 4, 3, False)), (1, ("sequential",)), (2, "relu")],
    ],
)
def test_every_form_gives_the_same_model(spec):
    assert wb.table(wb.build(spec), state=False).equals(wb.table(wb.build(ROWS), state=False))


def test_a_module_in_a_tree_is_copied():
    block = Block()
    built = wb.build(["sequential", block, "relu"])
    assert built[0] is not block
    assert_same_state(built[0], block)


def test_a_module_that_a_tree_holds_twice_is_shared():
    layer, model = nn.Linear(2, 2), nn.Sequential()
    built = wb.build(["sequential", layer, "relu", layer])
    wb.extend(model, [(1, layer), (1, layer)])
    assert built[0] is built[2] is not layer
    assert model[0] is model[1] is layer


def test_a_slip_in_a_tree_is_no_name():
    with pytest.raises(wb.TableError, match="did you mean 'relu'"):
        wb.build(["sequential", "rleu"])


@pytest.mark.parametrize(
    ("spec", "depth", "added"),
    [
        ("tanh", None, ["1.1"]),
        (("tanh", "act"), 1, ["act"]),
        (["residual", "tanh"], 2, ["1.1", "1.1.q1"]),
        ([(2, "tanh"), (1, "seqnest"), (2, ("drop", 0.1))], None, ["1.1", "2", "2.0"]),
        (wb.table(nn.Sequential(nn.Tanh())), 1, ["2", "2.0"]),
    ],
)
def test_extend_appends_on_the_last_branch(spec, depth, added):
    model = wb.build(ROWS)
    weight = model.fc.weight
    wb.extend(model, spec, depth=depth)
    assert list(wb.table(model).index) == ["", "fc", "1", "1.0", *added]
    assert model.fc.weight is weight


def test_extend_takes_a_module_itself_and_refuses_a_bad_depth():
    model, block = mlp(), Block(2)
    with pytest.raises(wb.TableError, match="cannot hold"):
        wb.extend(model, "relu", depth=2)
    with pytest.raises(wb.TableError, match="not deep enough"):
        wb.extend(model, "relu", depth=4)
    wb.extend(model, block)
    wb.extend(model, "relu")
    assert list(model)[5] is block
    assert len(model) == 7


class Gated(nn.Module):
    """Keeps none of its arguments as it got them."""

    def __init__(self, width, scale=4.0):
        super().__init__()
        self.scale = scale**-0.5
        self.block = Block(width)

    def forward(self, x):
        return self.scale * self.block(x)


@pytest.mark.parametrize("suffix", [".csv", ".safetensors"])
def test_a_registered_class_is_a_kind_and_needs_no_trust(suffix, tmp_path):
    assert wb.register(Gated) is Gated
    model, x = wb.build(["sequential", ("gated", 3, 16.0), ("Gated", 3)]), torch.randn(2, 3)
    assert wb.table(model).at["0", "options"] == {"width": 3, "scale": 16.0}
    assert list(wb.kinds("gated").index) == ["width", "scale"]
    assert not torch.equal(model[0].block.gain, model[1].block.gain)

    wb.save(model, tmp_path / f"m{suffix}")
    loaded = wb.build(wb.load(tmp_path / f"m{suffix}"))
    if suffix == ".csv":
        loaded.load_state_dict(model.state_dict())

    assert torch.equal(loaded(x), model(x))


def test_a_registered_kind_is_constructed_again_when_an_option_changes():
    wb.register(Gated)
    model = wb.build(("gated", 3))
    weight = model.block.inner.weight
    wb.Workbench(model).set("", scale=100.0)
    assert model.scale == 0.1
    assert model.block.inner.weight is weight


class Shuffle(nn.Module):
    def __init__(self, size, inner=None, **settings):
        super().__init__()
        self.order = torch.randperm(size)
        self.inner = inner or nn.Linear(size, size, **settings)

    def forward(self, x):
        return self.inner(x[..., self.order])


@pytest.mark.parametrize("options", [{"bias": False}, {"inner": nn.Linear(9, 9)}])
def test_a_registered_kind_with_random_attributes_kwargs_or_a_module(options, tmp_path):
    wb.register(Shuffle)
    model, x = wb.build(("shuffle", 9, options)), torch.randn(9)
    wb.save(model, tmp_path / "m.safetensors")
    for table in (wb.table(model), wb.load(tmp_path / "m.safetensors")):
        assert torch.equal(wb.build(table)(x), model(x))


def test_an_instance_whose_arguments_are_unknown_stays_foreign_and_exact():
    wb.register(Gated)
    model, x = Gated(3, 9.0), torch.randn(2, 3)
    assert wb.table(model).at["", "module"] == "tests.model.test_specs.Gated"
    assert torch.equal(wb.build(wb.table(model))(x), model(x))


@pytest.mark.parametrize(
    ("target", "name", "message"),
    [
        (Gated, "linear", "built-in"),
        (nn.ReLU, "mine", "already"),
        (lambda: 0, None, "name="),
        (nn.ReLU(), None, "subclass"),
    ],
)
def test_bad_registrations(target, name, message):
    with pytest.raises(wb.TableError, match=message):
        wb.register(target, name=name)


@pytest.mark.parametrize("name", [name for name, facts in KTORCH.items() if facts["functional"]])
def test_a_functional_form_equals_its_module_for_tensors_and_arrays(name):
    facts = KTORCH[name]
    module = wb.build([(0, name, "", facts["example"])]).eval()
    inputs = [
        (torch.rand(i["shape"]) * 4 - 2 * (i["dtype"] != "int64")).to(getattr(torch, i["dtype"]))
        for i in facts["inputs"]
    ]
    weights = [parameter.detach() for parameter in module.parameters()]
    options = (
        {} if weights else facts["example_ktorch"] | ({"start": 1} if name == "flatten" else {})
    )
    results = []
    for function, arguments, named in [
        (module, inputs, {}),
        (getattr(wb.functional, name), inputs + weights, options),
        (getattr(wb.functional, name), [t.numpy() for t in inputs + weights], options),
    ]:
        torch.manual_seed(2)
        results.append(function(*arguments, **named))

    torch.testing.assert_close(results[1], results[0])
    assert isinstance(results[2], np.ndarray)
    np.testing.assert_array_equal(results[2], results[1].numpy())


def test_functional_defaults_and_positions():
    x = torch.randn(2, 3, 4, requires_grad=True)
    assert wb.functional.flatten(x).shape == (24,)
    assert torch.equal(wb.functional.softmax(x), x.softmax(0))
    assert torch.equal(wb.functional.logsoftmax(x[0]), x[0].log_softmax(1))
    assert wb.functional.maxpool2d(x, 2).grad_fn is not None
    assert wb.functional.pdist(np.array([[0.0, 0], [3, 4]]), p=1).tolist() == [7]
