"""Modules that are no kind keep their class and their forward."""

import sys
import threading

import pytest
import torch
import torchvision
from torch import nn
from torch.nn.utils import parametrizations, prune

import workbench as wb
from tests.support.models import Block, mlp


def pruned():
    return prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)


class Recurrent(nn.GRU):
    pass


@pytest.mark.parametrize(
    "make",
    [
        Block,
        pruned,
        lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
        lambda: nn.TransformerEncoderLayer(4, 2, 8),
        lambda: Recurrent(4, 4),
        lambda: torch.fx.symbolic_trace(Block()),
        lambda: nn.Sequential(torch.compile(Block(), backend="eager")),
    ],
)
def test_a_copy_computes_the_same_and_is_independent(make):
    model, x = make().eval(), torch.randn(3, 4)
    expected = model(x)

    built = wb.build(wb.table(model))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()

    torch.testing.assert_close(built(x), expected, rtol=0, atol=0)


def test_attributes_point_into_the_copy():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 2)
            self.steps = [self.layer]
            self.run = self.forward
            self.lock = threading.Lock()
            self.register_parameter("absent", None)

    model = Odd()
    built = wb.build(wb.table(model))
    assert built.steps[0] is built.layer is not model.layer
    assert built.run.__self__ is built
    assert built.lock is model.lock
    assert built._parameters == {"absent": None}


def test_closures_run_the_copys_layers():
    class Closed(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layer = nn.Linear(2, 2)
            self.steps = [lambda x: self.layer(x), lambda x, layer=layer: layer(x)]

        def forward(self, x):
            return sum(step(x) for step in self.steps)

    model = Closed()
    built = wb.build(wb.table(model))
    built(torch.ones(2)).sum().backward()
    assert model.layer.bias.grad is None
    assert built.layer.bias.grad.tolist() == [2, 2]


@pytest.mark.parametrize(
    ("edit", "row", "advice"),
    [
        (
            lambda b: b.insert("drop", after="inner", name="new"),
            "new",
            r"never call.*bench.wrap\('inner'\)",
        ),
        (lambda b: b.duplicate("act"), "act_2", "never call"),
        (lambda b: b.remove("act"), "act", r"needs this row.*bench.replace\('act', 'identity'\)"),
        (lambda b: b.rename("act", "other"), "act", "under this name"),
        (lambda b: b.move("act", before="inner"), "act", "decides the order"),
        (lambda b: wb.build(b.table.drop("act")), "act", "needs this row"),
    ],
)
def test_an_edit_that_forward_would_ignore_or_fail_on_says_what_works(edit, row, advice):
    with pytest.raises(wb.TableError, match=advice) as raised:
        edit(wb.Workbench(Block()))
    assert raised.value.row == row


@pytest.mark.parametrize("how", ["bench", "pandas"])
def test_a_replaced_child_runs_however_forward_reaches_it(how):
    class Indirect(nn.Module):
        def __init__(self):
            super().__init__()
            self.act = act = nn.ReLU()
            self.steps = [act, act.forward, lambda x: act(x)]

        def forward(self, x):
            return sum(step(x) for step in self.steps)

    bench, x = wb.Workbench(Indirect()), torch.randn(5)
    if how == "bench":
        bench.replace("act", "tanh")
    edited = bench.model if how == "bench" else wb.build(bench.table.replace("relu", "tanh"))

    torch.testing.assert_close(edited(x), 3 * x.tanh())
    bench.undo()
    torch.testing.assert_close(bench.model(x), 3 * x.relu())


def test_a_child_that_an_attribute_refers_to_stays_where_it_is():
    layers = nn.Sequential(nn.Tanh(), nn.ReLU(), nn.Sigmoid())
    by_name = torchvision.models._utils.IntermediateLayerGetter(layers, {"2": "out"})
    by_identity = Block()
    by_identity.spare = nn.ReLU()
    by_identity.order = [by_identity.spare]

    with pytest.raises(wb.TableError, match="return_layers refers to this row"):
        wb.Workbench(by_name).insert("identity", after="0")
    with pytest.raises(wb.TableError, match="order refers to this row"):
        wb.Workbench(by_identity).remove("spare")
    assert "Replaced" in repr(wb.Workbench(by_name).replace("2", "gelu"))


def test_dropped_hooks_are_reported():
    model = mlp()
    model[1].register_forward_hook(print)
    assert wb.Workbench(model).replace("1", "gelu").dropped == ("the hooks of 1",)


def test_the_advice_works():
    model, x = Block(), torch.randn(3, 4)
    inner, bench = model.inner, wb.Workbench(model)

    bench.wrap("inner")
    bench.insert("tanh", into="inner")
    bench.replace("act", "identity")

    assert torch.equal(model(x), x + 0.5 * model.gain * torch.tanh(inner(x)))


def test_rows_can_come_and_go_where_forward_loops_or_has_a_free_slot():
    model = torchvision.models.mobilenet_v3_small().eval()
    block = torchvision.models.resnet.BasicBlock(2, 2).eval()
    x = torch.randn(1, 2, 4, 4)
    expected = block.relu(block.bn2(block.conv2(block.relu(block.bn1(block.conv1(x))))) + x.tanh())

    bench = wb.Workbench(model, torch.randn(1, 3, 32, 32))
    bench.insert("drop", after="features.0.1")
    bench.remove("features.0.1")
    wb.Workbench(block).insert("tanh", name="downsample")

    assert bench.problems.empty
    assert torch.equal(block(x), expected)


def test_a_row_that_only_a_pass_shows_to_be_idle_is_marked():
    class FirstTwo(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.ReLU(), nn.Tanh()])

        def forward(self, x):
            return self.layers[1](self.layers[0](x))

    bench = wb.Workbench(FirstTwo(), torch.ones(2))
    bench.insert("gelu", before="layers.0")
    assert "never calls this row" in bench.problems.at["layers.2", "problem"]
    bench.undo()
    bench.remove("layers.1")
    assert "replace it by identity" in bench.problems.at["", "problem"]


def test_editing_an_attribute_or_a_child_changes_what_forward_computes():
    model, x = Block(), torch.randn(3, 4)
    table = wb.table(model)
    assert table.loc["", ["module", "options"]].tolist() == [
        "tests.support.models.Block",
        {"scale": 0.5},
    ]
    table.at["", "options"]["scale"] = 2.0
    table.loc["act", "module"] = "tanh"

    expected = torch.tanh(x + 2.0 * model.gain * torch.tanh(model.inner(x)))

    assert torch.equal(wb.build(table)(x), expected)
    assert model.scale == 0.5


def test_a_definition_alone_cannot_make_a_foreign_rows_tensors():
    with pytest.raises(wb.TableError, match="cannot make its own gain"):
        wb.build(wb.table(Block(), state=False))


def test_a_class_named_in_text_needs_trust(tmp_path, monkeypatch):
    (tmp_path / "my_layers.py").write_text("from tests.support.models import Block")
    monkeypatch.syspath_prepend(tmp_path)
    spec = [(0, "my_layers.Block", "", "3, scale=0.1")]

    with pytest.raises(wb.TableError, match=r"trust=\['my_layers'\]"):
        wb.build(spec)
    assert "my_layers" not in sys.modules
    built = wb.build(spec, trust=["my_layers"])

    assert (built.inner.in_features, built.scale) == (3, 0.1)


@pytest.mark.parametrize(
    "name", ["torch.os.system", "torch.nn.functional.torch.os", "builtins.eval"]
)
def test_no_package_is_safe_by_its_name(name):
    with pytest.raises(wb.TableError, match="trust="):
        wb.build([(0, name)])


def test_torchs_own_layers_need_no_trust():
    built = wb.build([(0, "MultiheadAttention", "", "8, 2, batch_first=True")])
    assert (type(built), built.num_heads, built.batch_first) == (nn.MultiheadAttention, 2, True)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused_with_the_reason():
    with pytest.raises(wb.TableError, match="TorchScript"):
        wb.Workbench(torch.jit.script(mlp()))


def test_a_wrong_input_is_not_blamed_on_a_removed_row():
    class Reader(nn.Module):
        def forward(self, batch):
            return batch["image"].flatten(1)

    for example in ({"picture": torch.ones(2)},), ({"image": [torch.ones(2)]},):
        assert "removed" not in wb.shapes(Reader(), example).at["", "problem"]
