"""A model whose halves are on two devices: the CPU and a GPU, or two GPUs."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import workbench as wb
from tests.support.devices import GPU, devices_of
from tests.support.watched import assert_agree, expected, recorded

X = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
Y = X.argmax(1)


class Pipeline(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(4, 8), nn.ReLU())
        self.second = nn.Sequential(nn.Linear(8, 6), nn.Tanh(), nn.Linear(6, 4))

    def forward(self, x):
        return self.second(self.first(x).to(self.second[-1].weight.device))


@pytest.fixture(
    params=[
        pytest.param(("cpu", f"{GPU}:0"), id="cpu-gpu", marks=pytest.mark.gpu),
        pytest.param((f"{GPU}:0", "cpu"), id="gpu-cpu", marks=pytest.mark.gpu),
        pytest.param((f"{GPU}:0", f"{GPU}:1"), id="gpu-gpu", marks=pytest.mark.gpu),
    ]
)
def models(request):
    """The split model, and the same on the CPU."""
    if "cpu" not in request.param and torch.accelerator.device_count() < 2:
        pytest.skip("needs two GPUs")
    model = copy.deepcopy(plain := Pipeline())
    for part, device in zip(model.children(), request.param, strict=True):
        part.to(device)
    return model, plain


def places(model):
    return [devices_of(part) for part in model.children()]


def test_looking_at_it(models):
    assert wb.shapes(models[0], X).equals(wb.shapes(models[1], X))
    found, wanted = (dict(wb.capture(model, X, target=Y).weight_gradients) for model in models)
    torch.testing.assert_close(found, wanted, check_device=False)
    assert set(wb.compare(*models, X)["status"]) == {"same"}
    assert set(wb.gradcheck(models[0], X)["status"]) == {"pass"}
    assert wb.profile(models[0], X, target=Y).at["", "forward"] > 0
    assert len({tuple(wb.diagnose(model, (X, Y), steps=5)["rule"]) for model in models}) == 1


def test_training_it(models):
    for model in models:
        assert wb.fit(model, (X, Y), optimizer="sgd", seed=0, progress=False).notes == []
    torch.testing.assert_close(*(model.state_dict() for model in models), check_device=False)
    found, wanted = (wb.Workbench(m, data=(X, Y)).evaluate(progress=False) for m in models)
    assert found["loss"] == pytest.approx(wanted["loss"], rel=1e-4)


def test_training_it_in_half_precision(models):
    for model in models:
        wb.fit(model, (X, Y), optimizer="sgd", lr=1, precision="bf16", seed=0, progress=False)
    states = (model.state_dict() for model in models)
    torch.testing.assert_close(*states, check_device=False, atol=5e-3, rtol=0)


def test_watching_it(models):
    def loss(model):
        output = model(X.to(model.first[0].weight.device))
        return F.cross_entropy(output, Y.to(output.device))

    optimizer = torch.optim.SGD(models[0].parameters(), 0.1)
    with wb.watch(models[0], optimizer) as run:
        loss(models[0]).backward()
        optimizer.step()
    assert (run.notes, list(run.findings()["rule"])) == ([], [])
    assert_agree(recorded(run).query("what != 'update'"), expected(models[1], loss))


def test_edits_keep_each_half_on_its_device(models):
    before, bench = places(models[0]), wb.Workbench(models[0], X, data=(X, Y))
    bench.set("first.0", out_features=10)
    bench.insert("linear", "6, 6", after="second.0")
    bench.replace("second.0", "linear", "10, 6")
    bench.insert("linear", "10, 10", before="second.0")
    bench.prune(keep=0.7)
    assert (places(bench.model), len(bench.problems)) == (before, 0)


def test_a_move_gathers_it_with_its_optimiser_and_its_history(models):
    model, home = models[0], models[0].first[0].weight.device
    bench = wb.Workbench(model, data=(X, Y), optimizer=torch.optim.Adam(model.parameters()))
    bench.fit(progress=False)
    bench.set("second.0", out_features=5)
    bench.fit(progress=False)
    bench.to(home)
    bench.fit(progress=False)
    bench.undo()
    assert bench.fit(progress=False).notes == []
    assert devices_of(model) == {home}
