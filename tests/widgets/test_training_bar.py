"""The training bar shows the session's state, and changes only what the user has changed."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import BatchSampler, DataLoader

import workbench as wb
from tests.support.models import assert_same_state, mlp
from tests.support.training import DATA, STOP, X, Y, progress, step, train, train_on
from tests.support.view import until
from workbench.training.optimizers import OPTIMIZERS
from workbench.widgets.screen.screen import Screen


def test_the_rate_of_the_users_optimiser_changes_only_when_one_is_typed(show):
    model = mlp()
    groups = [{"params": model[0].parameters()}, {"params": model[2:].parameters(), "lr": 0.1}]
    optimizer = torch.optim.SGD(groups, lr=0.01)
    view = show(model, data=DATA, optimizer=optimizer)
    torch.optim.lr_scheduler.ConstantLR(optimizer, 1 / 3)
    wanted = [group["lr"] for group in optimizer.param_groups]

    train(view)
    assert [group["lr"] for group in optimizer.param_groups] == wanted
    assert view.control("lr").value == "0.00333333"
    view.control("lr").value = "0.02"
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.02, 0.2])


@pytest.mark.parametrize("name", ["adadelta", "lbfgs", "sgd"])
def test_an_optimiser_gets_the_rate_of_fit(show, name):
    view = show(mlp(), data=DATA)
    wb.fit(plain := copy.deepcopy(view.bench.model), DATA, optimizer=name, progress=False)
    view.control("optimiser").value, view.control("epochs").value = name, 1
    shown = float(view.control("lr").value)
    train(view)
    assert_same_state(view.bench.model, plain)
    assert view.bench.run.metrics["lr"].tolist() == [shown]


def tied():
    model = nn.Sequential(nn.Embedding(2, 2, sparse=True), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    return model


MODELS = {
    "dense": lambda: nn.Embedding(2, 2),
    "sparse": lambda: nn.Embedding(2, 2, sparse=True),
    "mixed": lambda: nn.Sequential(nn.Embedding(2, 2, sparse=True), nn.Linear(2, 2)),
    "tied": tied,
}


@pytest.mark.parametrize("kind", MODELS)
def test_the_optimisers_on_offer_are_those_that_run(show, kind):
    def runs(name):
        model = MODELS[kind]()
        F.cross_entropy(model(Y), Y).backward()
        try:
            OPTIMIZERS[name](model.parameters()).step(lambda: torch.ones(()))
        except (RuntimeError, ValueError):
            return False
        return True

    view = show(MODELS[kind](), data=(Y, Y))
    assert {name for name, _ in view.control("optimiser").options} == set(filter(runs, OPTIMIZERS))
    assert view.bench.fit(progress=False).steps == 1


def test_the_closing_figures_are_of_a_whole_epoch_or_of_the_held_out_data(show, tmp_path):
    view = show(model := mlp(), data=(X, Y))
    held_out = X[:7], 1 - Y[:7]
    run = view.bench.fit(epochs=2, lr=0, batch_size=29, validation=held_out, progress=False)

    def figures(x, y):
        accuracy = (model(x).argmax(1) == y).float().mean()
        return f"loss {F.cross_entropy(model(x), y):.3g}, accuracy {accuracy:.3g}"

    run.save(tmp_path)
    for text in (progress(view), repr(run), repr(wb.Run.open(tmp_path))):
        assert f"mean of epoch 2: {figures(X, Y)} · held out: {figures(*held_out)}" in text


def test_fit_and_the_users_loop_update_the_bar(show):
    seen = []

    def loss(output, target):
        seen.append((progress(view), view.control("epochs").value, view.control("Train")))
        return F.cross_entropy(output, target)

    view = show(model := mlp(), data=DATA)
    own = wb.watch(model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
    train(view)
    assert "10 of 10" in progress(view)
    view.bench.fit(epochs=3, loss=loss, progress=False)
    assert "in fit" in seen[0][0]
    assert seen[0][1:] == (3, None)
    assert "Done</b> · epoch 3 · 3 of 3" in progress(view)

    model(X).sum().backward()
    optimizer.step()
    own.log(loss=0.25)
    view.screen.updates.catch_up()
    assert "Watching your loop</b> · 1 step · last logged: loss 0.25" in progress(view)
    own.close()
    assert "Your loop has ended" in progress(view)


def test_a_loaders_own_batch_size_is_shown(show):
    view = show(mlp(), data=DataLoader(DATA.dataset, 5))
    assert (view.control("batch").value, view.control("batch").disabled) == (5, True)
    view.bench.data = DataLoader(DATA.dataset, batch_sampler=BatchSampler(range(32), 7, False))
    assert view.control("batch").value == 7
    view.bench.data = DataLoader(DATA.dataset, batch_sampler=[[0, 1], [2, 3, 4]])
    assert view.control("batch") is None
    view.bench.data = X, Y
    assert (view.control("batch").value, view.control("batch").disabled) == (64, False)


def test_the_mode_is_that_of_the_steps_while_it_trains(show):
    view = show(mlp().eval(), data=DATA)
    totals = view.screen.panels.status._totals
    train_on(view)
    view.select("0")
    assert "train mode" in totals.value
    view.control(STOP).click()
    until(lambda: "eval mode" in totals.value)


def test_a_repeated_click_does_not_do_the_opposite(show):
    view = show(mlp(), data=DATA)
    view.control("epochs").value = 10**6
    for label, state in (("Train", "Training"), ("Pause", "Paused"), ("Resume", "Training")):
        button = view.control(label)
        button.click()
        button.click()
        until(lambda state=state: state in progress(view))


def test_a_second_screen_shows_the_same(show):
    view = show(mlp(), data=DATA)
    (second := Screen(view.bench._session)).show()
    for label, value in {"lr": "0.5", "epochs": 7, "optimiser": "sgd", "held out": 0.2}.items():
        view.control(label).value = value
    step(view)
    until(lambda: second.panels.training._progress.value == progress(view))
    shown = [control.value for control in second.panels.training._fields.values()]
    assert shown == ["0.5", 7, 32, "sgd", 0.2]
    second.close()


@pytest.mark.parametrize("way", ["typed", "warm-up", "frozen"])
def test_a_rate_of_zero_loses_no_groups_rate(show, way):
    model = mlp()
    groups = [{"params": model[0].parameters()}, {"params": model[2:].parameters(), "lr": 0.1}]
    optimizer = torch.optim.SGD(groups, lr=0 if way == "frozen" else 0.01)
    view = show(model, data=DATA, optimizer=optimizer)
    if way == "warm-up":
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
    elif way == "typed":
        view.control("lr").value = "0"
    view.control("lr").value = "1e-2"
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.01, 0.1])


@pytest.mark.parametrize("change", ["edit", "load"])
def test_figures_from_before_a_change_say_so(show, change):
    view = show(model := mlp(), data=DATA)
    train(view)
    model.eval()
    view.bench.run_batch()
    view.screen.updates.catch_up()
    assert "before the last change" not in progress(view)

    if change == "edit":
        view.bench.replace("1", "gelu")
    else:
        model.load_state_dict(mlp().state_dict())
        view.screen.updates.catch_up()
    assert "before the last change" in progress(view)
    train(view)
    assert "before the last change" not in progress(view)


def test_an_error_goes_with_the_edit_that_answers_it(show):
    view = show(mlp(), data=DATA)
    view.bench.insert("linear", "3, 3", before="0")
    view.control("Train").click()
    until(lambda: "Paused" in progress(view) and "goes on with it" not in view.status)
    assert "RuntimeError" in progress(view)
    view.bench.undo()
    assert "RuntimeError" not in progress(view)


def test_held_out_samples_that_were_trained_on_are_called_so(show):
    view = show(mlp(), data=(X, Y))
    view.control("epochs").value = 1
    for share, label in [(0.2, "held out:"), (0.1, "held out:"), (0.2, "trained on before:")]:
        view.control("held out").value = share
        train(view)
        assert label in progress(view)


@pytest.mark.parametrize("limit", [10**6, 100])
def test_train_keeps_the_weights_from_before_if_they_fit(show, limit):
    view = show(model := mlp(), data=DATA, history_bytes=limit)
    before = copy.deepcopy(model)
    train(view)
    trained = copy.deepcopy(model)
    if limit == 100:
        assert not view.bench.versions["saved"].any()
        return
    assert "Version 0 has the weights from before" in view.status
    view.bench.restore(0)
    assert_same_state(model, before)
    view.bench.restore(1)
    assert_same_state(model, trained)


def test_the_charts_go_back_to_the_loop_after_a_watch_of_the_users(show):
    view = show(model := mlp(), data=DATA)
    train_on(view)
    running = view.bench._session.view.run
    with wb.watch(model, torch.optim.SGD(model.parameters(), 0.1)):
        pass
    until(lambda: view.bench._session.view.run is running)
