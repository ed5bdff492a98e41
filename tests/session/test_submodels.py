"""An edit of a large model is made on a few rows, and comes out as it does on all of them."""

import copy
import json
import random
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from tests.support.models import Block, assert_same_state
from tests.support.sample import width_option
from tests.support.zoo import ZOO
from workbench.editing import model_index

X = torch.randn(3, 4, generator=torch.Generator().manual_seed(2))


@pytest.fixture(autouse=True)
def _small_submodels(monkeypatch):
    for name, value in {"LARGE": 0, "_REACH": 5, "_BRANCH": 5, "_CHUNK": 4}.items():
        monkeypatch.setattr(model_index, name, value)


def chain(layers=10):
    parts = (nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout())
    return nn.Sequential(*(copy.deepcopy(part) for _ in range(layers) for part in parts))


def entangled():
    model = chain()
    model[8].weight, model[30] = model[32].weight, model[6]
    return model


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(Block(), nn.Dropout()) for _ in range(4))
        self.tail = chain(3)
        self.again = [self.tail[2]]

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.again[0](self.tail(x)) @ self.tail[8].weight.T


MODELS = {
    "flat": chain,
    "nested": lambda: nn.Sequential(*(chain(size) for size in (1, 4, 1, 1, 2))).eval(),
    "entangled": entangled,
    "own": Own,
}


def some_edit(chance, table):
    path = chance.choice(list(table.index[1:]))
    options = {
        "linear": [f"out_features={chance.randint(2, 7)}", "4, 4, bias=False", "5, 4", "wrong=1"],
        "dropout": [f"p={chance.random():.1f}"],
        "batchnorm1d": ["6", "4, affine=False"],
    }.get(table.at[path, "module"], [])
    cells = [{"options": text} for text in options] * 2
    cells += [{"module": name} for name in ("gelu", "flatten 0", "linear out_features=4")]
    return path, chance.choice([*cells, *({"name": name} for name in ("a", "b", "", "train"))])


def seen(view):
    rows = [{**row, "key": None} for row in view.rows.values()]
    return rows, view.status, view.screen.panels.status._totals.value, view.bench.script()


@pytest.mark.parametrize("example", [X, None], ids=["example", "none"])
@pytest.mark.parametrize("name", MODELS)
def test_any_edits_come_out_as_on_the_whole_model(show, name, example):
    model, chance, local = MODELS[name](), random.Random(0), 0
    view, whole = show(model, example), show(copy.deepcopy(model), example)
    for number in range(40):
        path, cells = some_edit(chance, view.bench.table)
        way = "undo" if len(view.bench.problems) else chance.choice([*"eeeee", "undo", "redo"])
        before, refusals = view.bench._session.view.index, []
        whole.bench._session.view.index.has_submodels = False
        for each in (view, whole):
            torch.manual_seed(number)
            refusals.append(each.type(path, **cells) if way == "e" else each.perform(way))
        local += view.bench._session.view.index is before and not refusals[0]
        assert refusals[0] == refusals[1]
        assert seen(view) == seen(whole), (way, path, cells)
        assert_same_state(view.bench.model, whole.bench.model)
    assert local >= 8


def test_it_runs_and_sends_only_the_rows_nearby(show):
    model, calls = chain(30), Mock(return_value=None)
    model[100].register_forward_hook(lambda *_, count=calls.__call__: count())
    view = show(model, X)
    assert calls.called
    calls.reset_mock()
    view.sent.clear()

    assert view.type("8", options="4, 9") is None
    view.bench.replace("10", "gelu")
    view.bench.undo()

    assert not calls.called
    assert len(json.dumps(view.sent)) < len(json.dumps(view.rows)) / 5
    assert model[12].in_features == 9
    assert view.rows[""]["parms"]["text"] == str(sum(p.numel() for p in model.parameters()))


def test_what_other_code_has_changed_is_seen_first(show):
    view = show(model := chain(), X)
    model[0], model[1] = nn.Linear(4, 5), nn.Identity()
    view.bench.set("39", p=0.1)
    assert view.rows["4"]["problem"]


def test_drift_is_measured_with_weights_that_other_code_wrote_far_from_the_edit(show):
    view = show(model := chain().eval(), X)
    view.bench.set("3", p=0.1)
    model[36].weight.data.mul_(9)
    before = model(X)
    drift = view.bench.replace("2", "tanh").drift()
    assert drift.largest == pytest.approx((model(X) - before).abs().max().item(), rel=1e-3)


def test_a_forward_that_reads_a_rows_attribute_is_checked_once_the_user_rests(show):
    class Reading(Own):
        def forward(self, x):
            return super().forward(x) * self.blocks[1][1].p

    view = show(Reading(), X)
    view.type("blocks.1.1", module="relu")
    view.screen.messages.receive({"type": "idle"})
    assert "has no attribute 'p'" in view.rows[""]["problem"]


@pytest.mark.parametrize("name", ["mobilenet_v3", "swin", "llama"])
def test_width_edits_of_other_peoples_models(show, monkeypatch, name):
    monkeypatch.setattr(model_index, "_REACH", 16)
    monkeypatch.setattr(model_index, "_BRANCH", 64)
    (model, inputs, _), chance, local = ZOO[name](), random.Random(0), 0
    view, whole = show(model.eval(), inputs), show(copy.deepcopy(model), inputs)
    rows = [(path, module) for path, module in model.named_modules() if width_option(module)]
    for number, (path, module) in enumerate(chance.sample(rows, 4)):
        change = {width_option(module): getattr(module, width_option(module)) + 8}
        before, refusals = view.bench._session.view.index, []
        whole.bench._session.view.index.has_submodels = False
        for each in (view, whole):
            torch.manual_seed(number)
            refusals.append(
                each.perform("set", keys=each.keys([path]), options=change, follow=True)
            )
        local += view.bench._session.view.index is before and not refusals[0]
        assert refusals[0] == refusals[1]
        assert seen(view) == seen(whole), path
        assert_same_state(view.bench.model, whole.bench.model)
    assert local or name == "llama"  # Its rows share a config.
