"""The figures in `bench.versions` belong to the weights, data and loss that gave them."""

import copy
import gc
import random
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import workbench as wb
from tests.support import pretrained

X = torch.randn(12, 4, generator=torch.Generator().manual_seed(1))
Y = torch.arange(12) % 3


def opened(**inputs):
    model = nn.Sequential(nn.Linear(4, 2000), nn.LeakyReLU(), nn.Linear(2000, 3))
    return wb.Workbench(model, data=(X.clone(), Y), **inputs)


def evaluate(bench, data=None):
    return bench.evaluate(data, progress=False)["loss"]


def current(bench):
    return bench.versions.query("current").iloc[0]


def own_step(bench):
    optimizer = torch.optim.Adam(bench.model.parameters(), fused=True)
    F.cross_entropy(bench.model(X), Y).backward()
    optimizer.step()


CHANGES = {
    "fit": lambda bench: bench.fit(progress=False),
    "own loop": own_step,
    "load": lambda bench: bench.model.load_state_dict(opened().model.state_dict()),
    "one element": lambda bench: bench.model[0].weight.data[0, 0].add_(1),
    "attribute": lambda bench: setattr(bench.model[1], "negative_slope", 0.5),
    "module": lambda bench: bench.model.__setitem__(1, nn.GELU()),
    "hook": lambda bench: bench.model[1].register_forward_hook(lambda _, __, y: -y),
    "loss": lambda bench: setattr(bench, "loss", "multimargin"),
    "data": lambda bench: setattr(bench, "data", (X, Y.flip(0))),
    "data in place": lambda bench: bench.data[0].mul_(2),
}


@pytest.mark.parametrize("limit", [2**31, 0])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_figure_from_before_a_change_is_not_current(change, limit):
    bench = opened(history_bytes=limit)
    loss = evaluate(bench)
    bench.model.eval()(X)
    assert current(bench)["loss"] == loss
    change(bench)
    assert current(bench).isna()["loss"]
    assert evaluate(bench) == current(bench)["loss"] != loss


def test_a_version_that_was_trained_before_it_was_left_has_no_figure():
    bench = opened(history_bytes=0)
    evaluate(bench), own_step(bench), bench.remove("1")
    assert bench.versions["loss"].isna().all()


def test_what_a_forward_notes_in_its_config_is_no_change():
    data = {"input_ids": pretrained.IDS, "labels": Y[:2]}
    bench = wb.Workbench(pretrained.bert(), data=data)
    loss = evaluate(bench)
    bench.fit(progress=False), bench.restore(0)
    assert bench.model.config.problem_type
    assert current(bench)["loss"] == loss


def test_versions_are_compared_on_the_same_samples():
    bench = opened()
    first, other = evaluate(bench), evaluate(bench, (X[:5], Y[:5]))
    bench.remove("1")
    second = evaluate(bench, DataLoader(TensorDataset(X, Y), 5, shuffle=True))
    assert bench.versions["loss"].tolist() == [first, second]
    third = evaluate(bench, (X[:5], Y[:5]))
    assert bench.versions["loss"].tolist() == [other, third]
    assert bench.versions.attrs["data"] == "the given data, 5 samples"


@pytest.mark.parametrize("seed", range(6))
def test_any_version_has_its_own_flops_and_is_restored_to_its_figure(seed):
    draw, bench = random.Random(seed), opened(history_bytes=2**31 if seed % 3 else 200_000)
    bench.set("0", out_features=8)
    actions = [
        lambda: bench.set("0", out_features=draw.randint(2, 9)),
        lambda: bench.replace("1", draw.choice(["gelu", "tanh"])),
        lambda: bench.init("2"),
        lambda: bench.restore(draw.choice(list(bench.versions.index))),
        lambda: own_step(bench),
        bench.undo,
        bench.redo,
        *[lambda: evaluate(bench)] * 3,
    ]
    for _ in range(25):
        draw.choice(actions)()
    evaluate(bench)
    before = copy.deepcopy(bench.model.state_dict())
    versions = bench.versions
    torch.testing.assert_close(bench.model.state_dict(), before, rtol=0, atol=0)
    for number, row in versions.iterrows():
        if number in bench.versions.index:
            bench.restore(number)
            assert row["flops"] == 2 * 12 * 7 * bench.model[0].out_features
            actual = pytest.approx(F.cross_entropy(bench.model(X), Y).item())
            assert current(bench).isna()["loss"] or current(bench)["loss"] == actual
            assert not row["saved"] or row.isna()["loss"] or row["loss"] == actual


def test_flops_are_those_of_the_present_example():
    bench = wb.Workbench(nn.Linear(4, 3))
    bench.replace("", "linear", "4, 5")
    assert bench.versions["flops"].isna().all()
    bench.example = X
    assert bench.versions["flops"].tolist() == [2 * 12 * 4 * 3, 2 * 12 * 4 * 5]
    assert bench.model.out_features == 5


def test_a_profiles_time_is_that_of_its_version_and_its_example():
    bench = opened()
    times = [bench.profile().at["", "forward"]]
    bench.remove("1")
    assert current(bench).isna()["time"]
    times.append(bench.profile().at["", "forward"])
    assert bench.versions["time"].tolist() == times
    bench.data = X[:5], Y[:5]
    assert bench.versions["time"].isna().all()


def test_figures_keep_no_model_alive():
    bench = opened()
    evaluate(bench), bench.sensitivity(progress=False), bench.versions
    model = weakref.ref(bench.model)
    del bench
    gc.collect()
    assert model() is None
