"""A model has one loop, which every bench of it shows, and which waits for the user's cells."""

import copy
import sys
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from IPython.core.events import EventManager, available_events
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import workbench as wb
from tests.support.models import assert_same_state, mlp
from tests.support.training import DATA, STOP, X, Y, progress, step, train, train_on
from tests.support.view import until
from workbench.session import cells, loops
from workbench.widgets.panels.indicator import show_indicators


def sharing(model, share):
    other = mlp()
    other[0].weight = share(model[0].weight)
    return other


RELATIVES = {
    "itself": lambda model: model,
    "a wrapper": lambda model: nn.Sequential(model),
    "a part": lambda model: model[0],
    "a tied model": lambda model: sharing(model, lambda weight: weight),
    "an alias": lambda model: sharing(model, lambda weight: nn.Parameter(weight.data)),
}


@pytest.mark.parametrize("relative", RELATIVES)
def test_another_bench_shows_the_loop_and_starts_no_second(show, relative):
    first = show(mlp(), data=DATA)
    other = RELATIVES[relative](first.bench.model)
    earlier = show(other, data=DATA)
    late_click = earlier.control("Train").click
    train_on(first)
    later = show(other)

    late_click()
    for fit in (earlier.bench.fit, lambda: wb.fit(other, DATA)):
        with pytest.raises(wb.TableError, match="training already"):
            fit()
    assert len(loops._loops) == 1
    assert ["Training" in progress(view) for view in (earlier, later)] == [True, True]
    later.control(STOP).click()
    until(lambda: all("Stopped" in progress(view) for view in (first, earlier, later)))
    assert earlier.bench.fit(progress=False).steps == 1


def test_a_loop_without_a_bench_keeps_an_indicator_that_stops_it(show):
    old, new = show(mlp(), data=DATA), show(mlp(), data=DATA)
    train_on(old)
    run = old.bench.run
    old.bench._close_screen()
    assert progress(new) == ""
    train(new)

    indicator = show_indicators()._widgets[loops.loop_of(old.bench.model).id]
    assert indicator.text.startswith("Sequential is training")
    indicator._handle_custom_msg({}, [])
    until(lambda: indicator.comm is None)
    assert not run._timeline.is_live


def test_closing_the_run_stops_its_loop(show):
    train_on(view := show(mlp(), data=DATA))
    view.bench.run.close()
    assert "Stopped" in progress(view)


def test_edits_by_any_road_reach_the_loop(show, tmp_path):
    view = show(mlp(), data=DATA, optimizer="sgd")
    other = wb.Workbench(view.bench.model, X)
    wb.save(mlp().append(nn.Linear(2, 2)), file := tmp_path / "longer.safetensors")
    edits = [
        lambda: wb.load(file, into=other.model),
        lambda: other.set("0", out_features=9),
        lambda: wb.Workbench(other.model[0]).set_lr(0.25),
        lambda: wb.extend(other.model, ("linear", 2, 5)),
        lambda: (other.wrap(""), other.insert("linear", "5, 2")),
    ]
    step(view)
    for edit in edits:
        edit()
        plain = copy.deepcopy(other.model)
        F.cross_entropy(plain(X), Y).backward()
        torch.optim.SGD(plain.parameters(), float(view.control("lr").value)).step()
        step(view)
        assert_same_state(other.model, plain)
    assert view.control("lr").value == "0.25"
    assert len(view.bench.run._timeline.marks) == 6


@pytest.fixture
def cell(monkeypatch):
    """Runs a function between the events that IPython emits around a cell."""
    shell = SimpleNamespace(showtraceback=lambda: pytest.fail(repr(sys.exception())))
    shell.events = EventManager(shell, available_events)
    monkeypatch.setattr(cells, "current_shell", lambda: shell)

    def run(work):
        shell.events.trigger("pre_run_cell", info := object())
        try:
            return work()
        finally:
            shell.events.trigger("post_run_cell", SimpleNamespace(info=info))

    return run


def test_cells_see_whole_steps_and_leave_the_training_as_it_would_be(show, cell):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
    model[1].eval()
    plain, view = copy.deepcopy(model), show(model, data=(X, Y))
    view.control("epochs").value, view.control("batch").value = 40, 8
    torch.manual_seed(1)
    wb.fit(plain, (X, Y), epochs=40, batch_size=8, progress=False)

    def meddle():
        before = view.bench.run.steps, copy.deepcopy(model)
        assert all(parameter.grad is None for parameter in model.parameters())
        model.eval()(X).sum().backward()
        model.zero_grad()
        cell(lambda: time.sleep(0.005))  # As a magic runs one.
        assert "Waiting for the cell" in progress(view) or "Done" in progress(view)
        assert view.bench.run.steps == before[0]
        assert_same_state(model, before[1])
        torch.manual_seed(7)
        return before[0]

    torch.manual_seed(1)
    view.control("Train").click()
    seen = [0]
    while len(seen) < 5 and seen[-1] < 160:
        until(lambda: view.bench.run.steps > seen[-1])
        seen.append(cell(meddle))
    until(lambda: "Done" in progress(view))

    assert_same_state(model, plain)
    if seen[1] < 160:
        wanted = torch.rand(3, generator=torch.Generator().manual_seed(7))
        assert torch.equal(cell(lambda: torch.rand(3)), wanted)
    assert not model.training


def test_a_cell_can_use_the_loops_loader(show, cell):
    loader = DataLoader(DATA.dataset, 8, num_workers=1, persistent_workers=True)
    view = show(mlp(), data=loader)
    view.control("epochs").value = 1
    step(view)
    assert cell(lambda: len(list(loader))) == 4
    view.control("Resume").click()
    until(lambda: "Done" in progress(view))
    assert view.bench.run.steps == 4


def test_a_cell_is_told_that_training_waits_and_can_stop_it(show, cell, monkeypatch, capsys):
    monkeypatch.setattr(cells, "_PATIENCE", 0.01)
    train_on(view := show(mlp(), data=DATA))
    with pytest.raises(ZeroDivisionError):
        cell(lambda: until(lambda: "training waits" in capsys.readouterr().err) or 1 / 0)
    before = view.bench.run.steps
    until(lambda: view.bench.run.steps > before)
    assert cell(lambda: (view.bench.close(), view.bench.fit(progress=False))[1]).steps == 1


def test_public_functions_wait_for_the_step(show, tmp_path):
    gate, entered, model = threading.Event(), threading.Event(), mlp()
    wb.save(model, file := tmp_path / "same.safetensors")
    table = wb.table(model)

    def loss(output, target):
        entered.set()
        assert gate.wait(60)
        return F.cross_entropy(output, target)

    view = show(model, data=DATA, loss=loss)
    calls = [
        lambda: view.bench.table,
        lambda: wb.table(model),
        lambda: wb.build(table),
        lambda: wb.to_python(model),
        lambda: wb.Workbench(model),
        lambda: wb.extend(model, "relu"),
        lambda: wb.load(file, into=model),
    ]
    view.control("Train one step").click()
    assert entered.wait(60)
    steps, run = [], view.bench.run
    threads = [threading.Thread(target=lambda c=c: (c(), steps.append(run.steps))) for c in calls]
    for thread in threads:
        thread.start()
    time.sleep(0.1)
    gate.set()
    for thread in threads:
        thread.join()
    assert steps == [1] * len(calls)
