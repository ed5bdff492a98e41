"""Undo, redo and restore once the model has been trained."""

import copy
import random

import pytest
import torch
from torch import nn, optim

import workbench as wb
from tests.editing.test_weights import X, members, train
from tests.support.models import assert_same_state, cnn, images, mlp


def assert_same_moments(optimizer, expected):
    found = optimizer.state_dict()["state"]
    torch.testing.assert_close(found, expected.state_dict()["state"], rtol=0, atol=0)


@pytest.mark.parametrize("follow", [True, False])
def test_undo_of_a_widening_keeps_what_the_old_units_have_learnt(follow):
    model = mlp()
    optimizer = optim.Adam(model.parameters(), 0.05, fused=True)
    bench = wb.Workbench(model, X)
    bench.set("0", out_features=9, follow=follow)
    bench.set("2", in_features=9, follow=follow)
    train(model, optimizer)
    wide, wide_optimizer = copy.deepcopy((model, optimizer))

    bench.restore(bench.versions.loc[0])

    assert torch.equal(model[0].weight, wide[0].weight[:6])
    assert torch.equal(model[2].weight, wide[2].weight[:, :6])
    assert torch.equal(model[4].weight, wide[4].weight)
    momentum = wide_optimizer.state[wide[0].weight]["exp_avg"]
    assert torch.equal(optimizer.state[model[0].weight]["exp_avg"], momentum[:6])

    train(model, optimizer)
    narrow = copy.deepcopy(model)
    bench.redo(), bench.redo()
    assert torch.equal(model[0].weight, torch.cat([narrow[0].weight, wide[0].weight[6:]]))


def test_undo_of_a_narrowing_puts_the_trained_units_back_in_their_places():
    model = mlp()
    bench, old = wb.Workbench(model, X), model[0].weight.detach().clone()
    bench.set("0", out_features=3)
    kept = [old.tolist().index(row) for row in model[0].weight.tolist()]
    train(model, optim.SGD(model.parameters(), 0.1))
    old[kept] = model[0].weight.detach()
    bench.undo()
    assert torch.equal(model[0].weight, old)


@pytest.mark.parametrize("limit", [2**31, 0])
def test_a_trained_state_outlives_undo_and_any_later_edits(limit):
    model = cnn()
    optimizer = optim.AdamW(model.parameters(), 0.01)
    bench = wb.Workbench(model, images(), history_bytes=limit)
    bench.set("features.0", out_channels=7)
    train(model, optimizer, x=images())
    trained, moments = copy.deepcopy((model, optimizer))

    assert "bench.restore(1)" in repr(bench.undo())
    bench.replace("head", "linear", "out_features=2")
    bench.init("", "normal"), bench.set("features.0", out_channels=3), bench.remove("features.1")
    train(model, optimizer, x=images())
    later = copy.deepcopy(model)
    assert bench.versions.at[1, "saved"]
    assert bench.versions.at[1, "parameters"] == sum(p.numel() for p in trained.parameters())
    left = bench.versions.current.idxmax()

    bench.restore(1)
    assert_same_state(model, trained)
    assert_same_moments(optimizer, moments)
    assert bench.script().strip() == 'bench.set("features.0", out_channels=7)'
    bench.restore(left)
    assert_same_state(model, later)


def test_weights_that_were_written_through_data_count_as_trained():
    model = nn.Sequential(nn.Linear(4, 100), nn.Linear(100, 100), nn.ReLU())
    bench = wb.Workbench(model, X)
    bench.remove("2")
    model[1].weight.data.fill_(7)
    bench.undo()
    model[1].weight.data.zero_()
    bench.restore(1)
    assert model[1].weight[3, 3] == 7


def test_a_saved_version_goes_into_rows_that_other_code_has_replaced_only_if_they_fit():
    model = mlp()
    model.register_buffer("expanded", torch.ones(1).expand(3))
    bench = wb.Workbench(model, X)
    bench.set("0", out_features=9)
    train(model, optim.SGD(model.parameters(), 0.1))
    trained = copy.deepcopy(model)
    bench.undo()
    model[4] = nn.Linear(6, 5)
    before = copy.deepcopy(model)
    with pytest.raises(wb.TableError, match=r"changed 4\.weight"):
        bench.restore(1)
    assert_same_state(model, before)
    model[4] = nn.Linear(6, 2)
    bench.restore(1)
    assert_same_state(model, trained)


def test_without_training_no_weights_are_copied():
    bench = wb.Workbench(mlp(), X)
    bench.set("0", out_features=9), bench.init("2"), bench.undo(), bench.restore(0), bench.redo()
    assert bench.versions.saved.tolist() == [False] * 3
    assert bench.versions.current.tolist() == [False, True, False]


def test_the_versions_tab_restores():
    model = mlp()
    bench = wb.Workbench(model, X)
    screen = bench._open_screen()
    bench.set("0", out_features=9)
    train(model, optim.SGD(model.parameters(), 0.1))
    trained = copy.deepcopy(model)
    screen.commands.run("undo")
    screen.panels.overview.open_tab("Versions")
    bench.remove("1")

    choice = screen.panels.versions.choice
    (choice.value,) = [number for label, number in choice.options if "★" in label]
    screen.panels.versions.restore.click()

    assert_same_state(model, trained)
    assert choice.label.endswith("current")
    bench.close()


def random_edit(draw, bench):
    table = bench.table
    linear = draw.choice(list(table.query("module == 'linear'").index))
    other = draw.choice(list(table.index[1:]))
    draw.choice(
        [
            lambda: bench.set(linear, out_features=draw.randint(2, 9)),
            lambda: bench.set(linear, out_features=draw.randint(2, 9)),
            lambda: bench.set(linear, bias=draw.random() < 0.5),
            lambda: bench.insert("linear", "out_features=5"),
            lambda: bench.insert("batchnorm1d", after=other),
            lambda: bench.remove(table.query("module != 'linear'").index[1:2]),
            lambda: bench.freeze(other),
            lambda: bench.init(linear),
            lambda: bench.set_lr(draw.choice([0.01, 0.02])),
        ]
    )()


@pytest.mark.parametrize("seed", range(12))
def test_no_sequence_of_edits_training_and_travel_loses_a_trained_state(seed):
    torch.manual_seed(seed)
    draw, model = random.Random(seed), nn.Sequential(*mlp(), nn.PReLU())
    optimizer = optim.Adam(model.parameters(), 0.01, fused=seed % 3 == 0)
    limit = draw.choice([2**31, 2**31, 1500, 0])
    given = optimizer if seed % 2 else None
    bench = wb.Workbench(model, X, optimizer=given, history_bytes=limit)
    # By version: the model and the optimiser as plain copies, from when they were left.
    left, is_trained = {}, False

    def restore(number):
        bench.restore(number)
        if number in left:
            assert_same_state(model, left[number][0])
            assert_same_moments(optimizer, left[number][1])

    for _ in range(25):
        action = draw.choice(["edit", "edit", "train", "train", "undo", "undo", "redo", "restore"])
        if action == "edit":
            script = bench.script()
            random_edit(draw, bench)
            is_trained &= bench.script() == script
        elif action == "train" and any(p.requires_grad for p in model.parameters()):
            train(model, optimizer, 1)
            is_trained = True
        elif action != "train":
            versions, before = bench.versions, copy.deepcopy((model, optimizer))
            here = versions.current.idxmax()
            restore(draw.choice(versions.index)) if action == "restore" else getattr(
                bench, action
            )()
            if (versions := bench.versions).current.idxmax() != here:
                assert not is_trained or versions.at[here, "saved"]
                if here in versions.index and versions.at[here, "saved"]:
                    left.setdefault(here, before)
                is_trained = False
        assert sorted(members(optimizer)[0]) == sorted(map(id, model.parameters()))
        assert all(state["exp_avg"].shape == p.shape for p, state in optimizer.state.items())
        assert bench.problems.empty

    for number in left:
        restore(number)
        again = wb.Workbench(nn.Sequential(*mlp(), nn.PReLU()), X)
        exec(bench.script(), {"bench": again})
        assert repr(again.model) == repr(model)


@pytest.mark.parametrize("is_undone", [False, True])
def test_an_edit_is_not_reversed_once_other_code_has_replaced_a_layer_that_it_resized(is_undone):
    model, x = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2)), torch.ones(1, 4)
    bench = wb.Workbench(model, x)
    bench.set("0", out_features=9)
    if is_undone:
        bench.undo()
    reverse, head = bench.redo if is_undone else bench.undo, model[2]
    model[2] = nn.Linear(head.in_features, 5)
    with pytest.raises(wb.TableError, match="replaced or removed a layer"):
        reverse()
    assert model(x).shape == (1, 5)
    model[2] = head
    reverse()
    assert model(x).shape == (1, 2)
