"""What a foreign row's attributes may hold in a file, and the trust that reading them takes."""

import enum
import gc
import re
import sys
import threading
import weakref
from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

import workbench as wb
from tests.support.models import Block, assert_same_state


class Colour(enum.Enum):
    RED = 1


Pair = namedtuple("Pair", "left right")


@dataclass
class Config:
    sizes: list = field(default_factory=lambda: [1, 2])


def make_hidden():
    class Hidden(nn.Module):
        def __call__(self, x):
            return x

    return Hidden()


HIDDEN = make_hidden()
VALUES = {
    "literals": {"a": [1, (2.5, None)], "@b": float("inf"), 3: "=x"},
    "a_class": nn.LayerNorm,
    "a_hidden_class": type(HIDDEN),
    "functions": {"nested": [F.gelu, torch.tanh, torch.Tensor.abs, make_hidden]},
    "an_enum": Colour.RED,
    "a_config": Config(),
    "others": (
        {1},
        slice(1, None),
        range(3),
        torch.Size([2]),
        torch.device("cpu"),
        b"\0",
        1j,
        torch.int8,
    ),
    "collections": [OrderedDict(a=1), defaultdict(list, a=[1]), Pair(1, 2), Path("a")],
    "patterns": [re.compile(r"layer(\d+)", re.IGNORECASE), re.compile(b"a|b")],
    "a_number": np.float32(0.5),
}


class Holder(nn.Module):
    def __init__(self, **attributes):
        super().__init__()
        vars(self).update(attributes)


def through(model, path, trust=("tests",)):
    wb.save(model, path)
    table = wb.load(path, trust=trust)
    gc.collect()
    return wb.build(table)


@pytest.fixture(params=["m.safetensors", "m.csv"])
def path(request, tmp_path):
    return tmp_path / request.param


@pytest.mark.parametrize("name", VALUES)
def test_an_attribute_comes_back(name, path):
    value = through(Holder(value=VALUES[name]), path).value
    assert value == VALUES[name]
    assert repr(value) == repr(VALUES[name])


def test_partials_tensors_references_and_empty_slots(path):
    config, shared = Config(), [1]
    model = Holder(
        config=config,
        shared=shared,
        make=partial(nn.LayerNorm, eps=0.5),
        table={"t": torch.arange(3)},
        array=np.eye(2),
    )
    model.layer = nn.Linear(2, 2)
    model.child = Holder(
        config=config,
        shared=shared,
        parent=weakref.ref(model),
        call=model.layer.forward,
        weights=[model.layer.bias],
    )
    model.add_module("absent", None)

    built = through(model, path)

    assert built.config is built.child.config is not config
    assert built.shared is built.child.shared
    assert built.child.parent() is built
    assert built.child.call.__self__ is built.layer
    assert built.child.weights[0] is built.layer.bias
    assert built.make(3).eps == 0.5
    assert (built.table["t"].tolist(), built.array.tolist()) == ([0, 1, 2], [[1, 0], [0, 1]])
    assert built._modules["absent"] is None


def test_a_module_class_with_no_importable_name(path):
    assert type(through(nn.Sequential(HIDDEN), path)[0]) is type(HIDDEN)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    ("make", "trust"),
    [
        (lambda: parametrizations.weight_norm(nn.Linear(4, 4)), ()),
        (lambda: parametrizations.spectral_norm(nn.Linear(4, 4)), ()),
        (lambda: parametrizations.orthogonal(nn.Linear(4, 4)), ()),
        (lambda: torch.compile(nn.Linear(4, 4), backend="eager"), ()),
        (lambda: nn.utils.weight_norm(nn.Linear(4, 4)), ["torch"]),
        (lambda: nn.utils.spectral_norm(nn.Linear(4, 4)), ["torch"]),
        (lambda: prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5), ["torch"]),
        (lambda: torch.fx.symbolic_trace(Block()), ["torch"]),
    ],
)
def test_run_time_classes_and_hooks(make, trust, tmp_path):
    model, x = make().eval(), torch.randn(3, 4)

    built = through(model, tmp_path / "m.safetensors", trust)

    assert torch.equal(built(x), model(x))
    assert_same_state(built, getattr(model, "_orig_mod", model))
    built(x).sum().backward()
    assert all(parameter.grad is not None for parameter in built.parameters())
    if trust:
        with pytest.raises(wb.TableError, match=r"trust=\['torch'\]"):
            wb.load(tmp_path / "m.safetensors")


def test_a_copys_run_time_class_is_its_own():
    model, x = parametrizations.weight_norm(nn.Linear(4, 4)), torch.randn(4)
    expected = model(x)
    built = wb.build(wb.table(model))
    old_keys = {"weight_g": torch.ones(4, 1), "weight_v": torch.eye(4), "bias": torch.zeros(4)}

    built.load_state_dict(old_keys)
    nn.utils.parametrize.remove_parametrizations(built, "weight")

    assert torch.equal(built(x), x)
    assert torch.equal(model(x), expected)


def doubled(module, args, output):
    return 2 * output


def test_a_named_hook_is_stored_and_a_later_one_does_not_displace_it(tmp_path):
    model = nn.ReLU()
    model.register_forward_hook(doubled)
    built = through(model, tmp_path / "m.safetensors")
    built.register_forward_hook(doubled)
    assert built(torch.ones(1)) == 4


def hooked():
    layer = nn.ReLU()
    layer.register_forward_hook(lambda *_: None)
    return layer


def local_class():
    return type("Local", (nn.Module,), {})()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Holder(act={"f": lambda x: x}), "Its act holds a lambda"),
        (lambda: Holder(lock=threading.Lock()), "Its lock holds a lock"),
        (hooked, "A hook holds a lambda"),
        (local_class, "Its class Local"),
    ],
)
def test_what_cannot_be_stored_is_refused_by_row(make, message, path):
    path.write_text("old")
    with pytest.raises(wb.TableError, match=f'Row "1": {message}'):
        wb.save(nn.Sequential(nn.ReLU(), make()), path)
    assert path.read_text() == "old"
    assert list(path.parent.iterdir()) == [path]


def test_a_model_without_values_is_refused(tmp_path):
    with pytest.raises(wb.TableError, match="no values"):
        wb.save(nn.Linear(2, 2, device="meta"), tmp_path / "m.safetensors")


IDENTITY = "torch.nn.modules.linear.Identity"


@pytest.mark.parametrize(
    ("module", "options"),
    [
        ("marker.Layer", {}),
        ("torch.os.system", {}),
        ("torch.nn.modules.module.torch.os.system", {}),
        ("relu", {"@attributes": {"f": {"@name": "marker.run"}}}),
        ("relu", {"@attributes": {"f": {"@name": "torch.load"}}}),
        ("relu", {"@attributes": {"forward": {"@name": "torch.tanh"}}}),
        ("relu", {"@attributes": {"f": {"@partial": [{"@name": "torch.tanh"}, (), {}]}}}),
        ("relu", {"@attributes": {"f": {"@method": "cuda", "of": {"@row": ""}}}}),
        ("relu", {"@attributes": {"f": [{"@object": "torch.nn.modules.activation.ReLU"}]}}),
        ("relu", {"@attributes": {"f": {"@enum": "marker.run", "value": 1}}}),
        ("relu", {"@hooks": {"_forward_hooks": {1: {"@name": "torch.tanh"}}}}),
        (IDENTITY, {"@tensors": [], "forward": {"@name": "torch.tanh"}}),
        ("encoderlayer", {"d_model": 4, "nhead": 2, "activation": {"@name": "marker.run"}}),
        ("torch.nn.CrossEntropyLoss", {"weight": {"@object": "marker.Layer", "init": True}}),
    ],
)
def test_without_trust_nothing_is_imported(module, options, tmp_path, monkeypatch):
    (tmp_path / "marker.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    path = tmp_path / "m.csv"
    pd.DataFrame({"depth": [0], "module": [module], "options": [repr(options)]}).to_csv(path)

    for open_it in (wb.load, wb.Workbench, lambda path: wb.build(pd.read_csv(path))):
        with pytest.raises(wb.TableError, match=r"trust=\['(marker|torch)'\]"):
            open_it(path)


@pytest.mark.parametrize("name", ["_forward_hooks", "_compiled_call_impl", "_modules"])
def test_torchs_own_bookkeeping_is_never_an_attribute(name):
    with pytest.raises(wb.TableError, match="cannot be set"):
        wb.build([(0, "relu", "", {"@attributes": {name: {}}})], trust=["torch"])


def test_the_error_lists_every_package_and_a_live_model_lends_no_trust(tmp_path, monkeypatch):
    import torchvision

    path = tmp_path / "m.safetensors"
    wb.save(nn.Sequential(Block(), torchvision.ops.Permute([0])), path)
    for trust in ((), ["tests"]):
        with pytest.raises(wb.TableError, match=r"trust=\['tests', 'torchvision'\]"):
            wb.load(path, trust=trust)

    monkeypatch.delitem(sys.modules, "torchvision")
    with pytest.raises(wb.TableError):
        wb.load(path)
    assert "torchvision" not in sys.modules


def test_a_loaded_table_keeps_its_trust_through_pandas_but_lends_none(tmp_path):
    wb.save(
        [(0, "sequential"), (1, "tests.support.models.Block", "", "3"), (1, "relu")],
        tmp_path / "m.csv",
    )
    table = wb.load(tmp_path / "m.csv", trust=["tests"])
    typed = pd.DataFrame({"depth": [1], "module": ["tests.support.models.Tied"]})

    assert wb.build(pd.concat([table.drop("1"), table.tail(1)]))[0].inner.in_features == 3
    with pytest.raises(wb.TableError, match="trust="):
        wb.build(pd.concat([table, typed]))
