"""Every optimiser of a model goes on training it after an edit, with its hooks and strides."""

import copy
import pickle

import pytest
import torch
from torch import nn, optim

import workbench as wb
from tests.editing.test_weights import X, members, train
from tests.support.models import assert_same_state, images, mlp


@pytest.mark.parametrize("follow", [True, False])
@pytest.mark.parametrize("copied", [lambda pair: pair, lambda p: pickle.loads(pickle.dumps(p))])
def test_an_optimiser_that_the_bench_was_not_given_trains_as_a_given_one(follow, copied):
    def trained(is_given):
        torch.manual_seed(0)
        model = mlp()
        model, optimizer = copied((model, optim.Adam(model.parameters(), 0.01)))
        train(model, optimizer)
        bench = wb.Workbench(model, X, optimizer=optimizer if is_given else None)
        bench.set("4", out_features=5, follow=follow)
        bench.insert("linear", "out_features=2")
        before = copy.deepcopy(model)
        train(model, optimizer)
        assert not any(map(torch.equal, model.parameters(), before.parameters()))
        return model

    assert_same_state(trained(False), trained(True))


def test_each_of_a_gans_optimisers_keeps_to_its_own_part():
    gan = nn.ModuleDict({"generator": mlp(), "critic": mlp()})
    optimizers = {name: optim.Adam(part.parameters()) for name, part in gan.items()}
    bench = wb.Workbench(gan, optimizer=optimizers["generator"])
    for edit in (
        lambda: bench.insert("linear", "4, 4", before="critic.0"),
        lambda: bench.insert("linear", "3, 3", into="generator"),
        lambda: bench.set("critic.1", out_features=2),
        lambda: bench.replace("critic", mlp()),
        lambda: bench.restore(0),
        lambda: bench.restore(4),
    ):
        edit()
        for name, part in gan.items():
            assert members(optimizers[name]) == [list(map(id, part.parameters()))]


def test_an_optimiser_that_is_made_after_an_edit_follows_its_undo():
    model = mlp()
    bench = wb.Workbench(model, X)
    bench.set("0", out_features=9), bench.remove("4")
    optimizer = optim.Adam(model.parameters())
    for travel in (bench.undo, bench.undo, bench.redo, bench.redo):
        train(model, optimizer)
        travel()
        assert members(optimizer) == [list(map(id, model.parameters()))]


@pytest.mark.parametrize("follow", [True, False])
def test_a_resized_parameter_keeps_its_hooks_and_their_handles(follow):
    layer, calls = nn.Linear(4, 3), []
    doubling = layer.weight.register_hook(lambda gradient: 2 * gradient)
    layer.weight.register_post_accumulate_grad_hook(lambda p: calls.append(len(p)))
    bench = wb.Workbench(layer, X)

    def scale():
        layer.zero_grad()
        layer(X).sum().backward()
        return (layer.weight.grad / X.sum(0)).mean().item()

    bench.set("", out_features=5, follow=follow)
    assert scale() == pytest.approx(2)
    doubling.remove()
    assert scale() == pytest.approx(1)
    layer.weight.register_hook(lambda gradient: 3 * gradient)
    bench.undo()
    assert scale() == pytest.approx(3)
    assert calls == [5, 5, 3]


@pytest.mark.parametrize(
    "change", [{"out_channels": 7}, {"out_channels": 3}, {"kernel_size": 5, "padding": 2}]
)
def test_fused_adamw_on_a_channels_last_model_updates_as_the_plain_one(change):
    def trained(fused):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.Conv2d(2, 4, 3, padding=1), nn.Conv2d(4, 2, 3))
        model = nn.Sequential(model, nn.Flatten()).to(memory_format=torch.channels_last)
        optimizer = optim.AdamW(model.parameters(), 0.01, fused=fused)
        bench, x = wb.Workbench(model, images(), optimizer=optimizer), images()
        for edit in (lambda: bench.set("0.1", **change), bench.undo, bench.redo, bench.undo):
            train(model, optimizer, 2, x)
            edit()
        return model.state_dict()

    torch.testing.assert_close(trained(True), trained(False), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("prefix", ["", "outer"])
def test_an_optimisers_names_follow_the_rows(prefix):
    model = mlp()
    optimizer = optim.Adam(model.named_parameters(prefix))
    bench = wb.Workbench(model, X)
    for edit in (
        lambda: bench.insert("identity", before="0"),
        lambda: bench.set("1", out_features=9),
        lambda: bench.wrap("3"),
        lambda: bench.rename("5", "head"),
        *[bench.undo] * 4,
        *[bench.redo] * 4,
    ):
        edit()
        assert optimizer.param_groups[0]["param_names"] == [*dict(model.named_parameters(prefix))]
