"""Trust in one package does not let a file reach general-purpose functions of any other."""

import logging
import operator
import os
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import fx, nn
from torch.nn import functional as F

import workbench as wb
from tests.support.exported import Holder

PACKAGE = "import os\nfrom os import remove\n\nSIZES = [1, 2]\n\ndef double(x):\n    return 2 * x\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The working folder, with a package to trust and a module that must not be imported."""
    (tmp_path / "my_models.py").write_text(PACKAGE)
    (tmp_path / "marker.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def load(value, module="torch.nn.modules.linear.Identity", name="value", trust=("my_models",)):
    row = {"depth": 0, "module": module, "options": repr({"@tensors": [], name: value})}
    pd.DataFrame([row]).to_csv("m.csv", index=False)
    return wb.build(wb.load("m.csv", trust=trust))


def named(name):
    return {"@name": name}


def called(function, *args):
    return {"@call": function, "args": args}


A_PATH = {"@object": "pathlib.Path", "init": True, "args": ("made",)}
REBUILD = named("kernels._internals.layer.layer._rebuild_kernel_func")


@pytest.mark.parametrize(
    ("value", "package"),
    [
        (called(named("builtins.open"), "made", "w"), "builtins"),
        (called(named("builtins.eval"), "open('made', 'w')"), "builtins"),
        (called(named("builtins.getattr"), A_PATH, "touch"), "builtins"),
        (called(named("operator.attrgetter"), "touch"), "operator"),
        (called(named("inspect.getattr_static"), A_PATH, "touch"), "inspect"),
        (called(named("typing.get_type_hints"), A_PATH), "typing"),
        (named("types.FunctionType"), "types"),
        ({"@object": "logging.FileHandler", "init": True, "args": ("made",)}, "logging"),
        (called(named("torch.save"), 1, "made"), "torch"),
        (called(named("torch.from_file"), "made", True, 1), "torch"),
        (named("torch.ops.aten.from_file"), "torch"),
        (named("torch.nn.modules.module.Module.__getstate__"), "torch"),
        (named("torch.nn.modules.module.torch.hub.list"), "torch"),
        (called(named("numpy.savetxt"), "made", [1]), "numpy"),
        (called(named("accelerate.utils.other.save"), 1, "made"), "accelerate"),
        (called(REBUILD, "marker", "run"), "marker"),
        (called({"@method": "touch", "of": A_PATH}), "pathlib"),
        (called(named("pathlib.Path.touch"), A_PATH), "pathlib"),
        (called(named("my_models.os.makedirs"), "made"), "os"),
        (named("my_models.os.environ"), "os"),
        (named("my_models.remove"), os.remove.__module__),
    ],
)
def test_a_general_purpose_function_needs_trust_in_its_own_package(value, package, folder):
    with pytest.raises(wb.TableError) as caught:
        load(value)

    assert caught.value.code == "needs_trust"
    assert caught.value.facts["packages"] == sorted([package, "my_models"])
    assert not (folder / "made").exists()


@pytest.mark.parametrize(
    "value",
    [
        named("my_models.double.__globals__"),
        named("my_models.__builtins__"),
        {"@method": "__globals__", "of": named("my_models.double")},
        {"@method": "os", "of": named("my_models")},
        called(named("operator.getitem"), [named("my_models")], 0) | {"state": {"SIZES": []}},
    ],
)
def test_a_file_cannot_walk_through_attributes(value):
    with pytest.raises(wb.TableError, match=r"is not a (class|method)|cannot be given a state"):
        load(value)


def test_the_trusted_package_and_one_that_is_listed_can_be_named():
    assert load(called(named("my_models.double"), 4)).value == 8
    assert load(named("my_models.SIZES")).value == [1, 2]
    getter = load(called(named("operator.attrgetter"), "real"), trust=["my_models", "operator"])
    assert getter.value(3j) == 0


def test_what_models_usually_hold_needs_no_further_trust():
    usual = [
        *(torch.add, torch.einsum, torch.linalg.norm, torch.fft.rfft, torch.special.erf),
        *(torch.Tensor.abs, torch.Tensor.norm, torch.ops.aten.relu.default, F, F.max_pool2d),
        *(nn.init.zeros_, torch.optim.Adam, torch.distributions.Normal, torch.per_tensor_affine),
        *(np.tanh, np.mean, np.float32, np.dtype("f4"), operator.add, max, print, list[int]),
        *(int | None, SimpleNamespace(a=1), Path("a"), logging.getLogger("a").info),
    ]
    random = [np.random.RandomState(0), np.random.default_rng(0), partial(torch.randn, 2)]
    wb.save(Holder(usual=usual, random=random), "m.safetensors")

    built = wb.build(wb.load("m.safetensors", trust=["tests"]))

    assert built.usual == usual
    assert [each.random() for each in built.random[:2]] == [each.random() for each in random[:2]]


class Traced(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4))

    def forward(self, x):
        y = self.body(x)[..., :2] + self.body[0].bias[:2]
        return {"y": torch.cat([y, y], dim=1).view(x.shape[0], -1).to(torch.float64)}


def test_a_traced_model_needs_no_further_trust():
    model, x = fx.symbolic_trace(Traced()), torch.randn(3, 4)
    wb.save(model, "m.safetensors")

    built = wb.build(wb.load("m.safetensors", trust=["my_models"]))

    assert torch.equal(built(x)["y"], model(x)["y"])


X = {"@node": "x"}


@pytest.mark.parametrize(
    "node",
    [
        ("placeholder", "y=open('made', 'w')", (), {}),
        ("call_method", "tofile", (X, "made"), {}),
        ("call_method", "sum", (X,), {"dim=open('made', 'w'), keepdim": True}),
        ("call_method", "add", (X, {"@object": "types.SimpleNamespace"}), {}),
        ("call_function", named("builtins.getattr"), (X, "__dict__"), {}),
        ("call_module", "path.touch", (), {}),
        ("get_attr", "forward.__globals__", (), {}),
    ],
)
def test_a_graph_that_does_more_than_compute_needs_trust_in_torch(node, folder):
    graph = {"@graph": [("placeholder", "x", (), {}, "x"), (*node, "y")]}

    with pytest.raises(wb.TableError, match=r"node 'y'.*trust=\['my_models', 'torch'\]"):
        load(graph, "torch.fx.graph_module.GraphModule", "_graph")

    assert not (folder / "made").exists()
