"""A module with an edited forward is an ordinary one: it is copied, compiled, saved and printed."""

import copy
import io
import subprocess
import sys

import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import workbench as wb
from tests.support.forwards import Intricate, Net, X, assert_computes, edited
from tests.support.paths import ROOT

SUFFIXES = [".safetensors", ".csv", ".tsv", ".xlsx"]


def net():
    return edited(Net().eval(), ("replace", ":relu", "gelu"), ("remove", ":dropout")).model


def by_hand(model, x):
    return model.b(F.gelu(model.a(x))) + x


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def printed(model):
    exec(wb.to_python(model), names := {})
    (built := names["build"]()).load_state_dict(model.state_dict())
    return built


@pytest.mark.parametrize(
    "copied",
    [copy.copy, copy.deepcopy, pickled, printed, lambda model: wb.build(wb.table(model))],
)
def test_a_copy_computes_the_same_and_can_be_edited_further(copied):
    model = edited(Intricate(), ("replace", "*:relu", "tanh")).model
    twin = copied(model)
    assert isinstance(twin, Intricate)
    assert torch.equal(twin(X), model(X))
    if copied is not printed:
        twin = copied(edited(twin, ("remove", "relu_4"), ("remove", ":pow")).model)
        assert len(wb.table(twin).at["", "options"]["@forward"]["edits"]) == 13
        assert not torch.equal(twin(X), copied(Intricate())(X))


def test_it_compiles_and_exports(tmp_path):
    model = net()
    wb.save(model, tmp_path / "net.onnx", example=X)
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
    found = [
        torch.compile(model, backend="eager", fullgraph=True)(X),
        torch.export.export(model, (X,)).module()(X),
        torch.fx.symbolic_trace(model)(X),
        torch.from_numpy(session.run(None, {session.get_inputs()[0].name: X.numpy()})[0]),
    ]
    torch.testing.assert_close(found, [by_hand(model, X)] * 4)


def test_to_python_prints_the_forward():
    assert (
        "class EditedNet(Net):\n"
        "    def forward(self, x):\n"
        "        y = self.relu(self.a(x))\n"
        "        y = self.dropout(y)\n"
        "        return self.b(y) + x\n"
    ) in wb.to_python(net())


def test_a_pickle_and_printed_source_need_no_workbench(tmp_path, monkeypatch):
    (tmp_path / "own_model.py").write_text(
        "import torch\nclass Own(torch.nn.Module):\n"
        "    @torch.no_grad()\n    def forward(self, x):\n        return x.relu() + 1\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    model = edited(__import__("own_model").Own(), ("replace", ":relu", "tanh")).model
    torch.save(model, tmp_path / "model.pt")
    check = (
        "import pickle, sys, torch\nsys.modules['workbench'] = None\n"
        f"{wb.to_python(model)}\n"
        "x = torch.randn(5, requires_grad=True)\n"
        "loaded = torch.load('model.pt', weights_only=False)\n"
        "for each in (build(), loaded, pickle.loads(pickle.dumps(loaded))):\n"
        "    assert torch.equal(each(x), x.tanh() + 1) and not each(x).requires_grad\n"
    )
    subprocess.run([sys.executable, "-c", check], cwd=tmp_path, check=True)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_needs_trust_or_a_model_to_go_into(suffix, tmp_path):
    wb.save(net(), file := tmp_path / f"net{suffix}")
    with pytest.raises(wb.TableError) as caught:
        wb.load(file)
    assert caught.value.code == "needs_trust"
    assert_computes(wb.build(wb.load(file, trust=["tests"])), by_hand)
    wb.load(file, into=(model := Net()))
    assert_computes(model, by_hand)
    wb.save(Net(), file)
    wb.load(file, into=model)
    assert type(model) is Net


@pytest.mark.parametrize("suffix", SUFFIXES[:2])
def test_the_first_stored_version_opens(suffix):
    table = wb.load(ROOT / "tests" / "data" / f"forward_format_1{suffix}", trust=["tests"])
    assert_computes(wb.build(table), by_hand)


def test_edits_in_helpers_are_stored(tmp_path):
    model = edited(Intricate(), ("replace", "*:relu", "tanh")).model
    wb.save(model, file := tmp_path / "model.safetensors")
    assert torch.equal(wb.build(wb.load(file, trust=["tests"]))(X), model(X))


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ("F.relu(self.a(x))", "print(1)", r"another version.*lacks `print\(1\)`"),
        ("'version': 1", "'version': 2", "version 2.*Upgrade"),
        ("('forward', 'F.relu", "('train', 'F.relu", "no function Net.train"),
        ("('forward', 'F.relu", "('os:system', 'F.relu", "starts in a method"),
        ("'operands': (1,)", "'operands': (7,)", "an operand that"),
        ("'action': 'replace'", "'action': []", "damaged"),
        ("1,gelu,relu", "1,gelu,other", "never call"),
    ],
)
def test_a_changed_file_gets_a_clear_error(old, new, why, tmp_path):
    wb.save(net(), file := tmp_path / "net.csv")
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(wb.TableError, match=why):
        wb.load(file, trust=["tests"])


def test_deleting_the_rows_line_in_a_file_removes_the_operation(tmp_path):
    wb.save(net(), file := tmp_path / "net.csv")
    lines = file.read_text().splitlines(keepends=True)
    file.write_text("".join(line for line in lines if not line.startswith("1,gelu")))
    assert_computes(wb.build(wb.load(file, trust=["tests"])), lambda m, x: m.b(m.a(x)) + x)


def test_a_script_spells_out_an_edited_module_that_was_handed_over():
    bench = wb.Workbench(nn.Sequential(nn.Tanh()), X)
    bench.insert(net())
    bench.insert(edited(Net().eval(), ("replace", ":add", "mul")).model)
    replay = wb.Workbench(nn.Sequential(nn.Tanh()), X)
    exec(bench.script(), {"bench": replay})
    replay.model.load_state_dict(bench.model.state_dict())
    assert torch.equal(replay.model.eval()(X), bench.model.eval()(X))
