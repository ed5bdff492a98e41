"""Training in a thread, with edits between its steps."""

import copy
import gc
import threading
import weakref

import pytest
import torch
from torch.nn import functional as F

import workbench as wb
from tests.support.models import assert_same_state, mlp
from tests.support.training import DATA, STOP, X, Y, progress, step, training_threads
from tests.support.view import View, until


def test_train_runs_to_the_end_and_fills_the_grid(show):
    view = show(mlp(), data=DATA)
    plain = copy.deepcopy(view.bench.model)
    wb.fit(plain, DATA, epochs=10, progress=False)

    view.control("Train").click()
    until(lambda: "Done" in progress(view))

    assert_same_state(view.bench.model, plain)
    assert view.bench.run.frame()["step"].nunique() == 10
    last = view.bench.run.frame().query("path == '2' and what == 'gradient'").iloc[-1]
    size = last["norm"] / (32 * 6) ** 0.5
    assert float(view.rows["2"]["gradient"]["text"]) == pytest.approx(size, rel=0.05)
    assert view.control("Train")


def test_pause_and_stop_answer_within_a_step(show):
    gate, entered = threading.Semaphore(0), threading.Semaphore(0)

    def loss(output, target):
        entered.release()
        assert gate.acquire(timeout=60)
        return F.cross_entropy(output, target)

    view = show(mlp(), data=DATA, loss=loss)
    for start, order, state, steps in (
        ("Train", "Pause", "Paused", 1),
        ("Resume", STOP, "Stop", 2),
    ):
        view.control(start).click()
        assert entered.acquire(timeout=60)
        view.control(order).click()
        assert "Finishing the step" in progress(view)
        gate.release()
        until(lambda: state in progress(view) and f" {steps} of" in progress(view))  # noqa: B023
        assert not entered.acquire(timeout=0.1)
    assert view.bench.run.steps == 2


def test_an_edit_and_a_new_rate_hold_from_the_next_step_and_are_marked(show):
    view = show(mlp(), data=DATA, optimizer="sgd")
    bench = view.bench
    step(view, 2)
    assert view.type("0", options="4, 9") is None
    view.control("lr").value = "0.5"
    plain = copy.deepcopy(bench.model)
    F.cross_entropy(plain(X), Y).backward()
    torch.optim.SGD(plain.parameters(), 0.5).step()

    step(view)

    assert_same_state(bench.model, plain)
    assert bench.run.metrics["lr"].tolist() == [1e-3, 1e-3, 0.5]
    assert len(bench.run.units().query("path == '1'")) == 9
    (mark,) = bench.run.curves("loss").layout.annotations
    assert mark.x == 1.5
    assert "out_features=9" in mark.hovertext
    assert "learning rate to 0.5" in mark.hovertext


def test_edits_and_analyses_while_it_runs_never_meet_a_step(show):
    view = show(mlp(), data=DATA)
    bench = view.bench
    view.control("epochs").value = 10**6
    view.control("Train").click()
    for edit in [
        lambda: bench.set("2", out_features=11),
        lambda: bench.insert("batchnorm1d", after="0", name="norm"),
        bench.run_batch,
        lambda: bench.freeze("0"),
        bench.undo,
        lambda: bench.wrap(""),
        lambda: wb.shapes(bench.model, X),
    ]:
        edit()
        before = bench.run.steps
        until(lambda: bench.run.steps > before + 1)  # noqa: B023
    weights = copy.deepcopy(bench.model.state_dict())
    until(lambda: bench.run.steps > before + 20)
    view.control(STOP).click()
    until(lambda: view.control("Train"))

    assert bench.run.notes == []
    assert not any(map(torch.equal, weights.values(), bench.model.state_dict().values()))


def test_an_error_pauses_with_its_cause_and_training_goes_on_once_it_is_corrected(show):
    view = show(mlp(), data=DATA)
    step(view)
    view.bench.set("2", in_features=5, follow=False)

    view.control("Resume").click()
    until(lambda: "cannot be multiplied" in progress(view))
    view.bench.undo()
    view.control("Resume").click()
    until(lambda: "Done" in progress(view))

    assert "multiplied" not in progress(view)
    assert view.bench.run.steps >= 9


def test_running_out_of_memory_shows_the_cause(show):
    view = show(mlp(), data=DATA, loss=lambda output, target: torch.empty(2**60, dtype=torch.int8))
    view.control("Train").click()
    until(lambda: "Try a smaller batch" in progress(view))
    assert view.bench.problems.empty


def test_refusals(show):
    view = show(mlp(), X)
    view.control("Train").click()
    assert "There is nothing to train on.<" in view.status

    view = show(mlp(), data=DATA)
    view.control("lr").value = "fast"
    view.control("Train").click()
    assert "such as 3e-4" in view.status
    view.control("lr").value = "0.1"
    step(view)
    with pytest.raises(wb.TableError, match="training already"):
        view.bench.fit()
    with pytest.raises(wb.TableError, match="epochs"):
        view.bench.fit(epoch=3)


def test_an_edit_from_before_the_training_is_undone_in_its_optimiser_too(show):
    view = show(mlp(), data=DATA)
    view.bench.set("0", out_features=9)
    step(view, 2)
    view.bench.undo()
    before = view.bench.model[0].weight.clone()
    step(view)
    assert before.shape == (6, 4)
    assert not torch.equal(before, view.bench.model[0].weight)


def test_the_grid_follows_a_loop_of_the_users_own(show):
    view = show(model := mlp(), X)
    with wb.watch(model) as run:
        (model(X).sum() * 1e4).backward()
    assert view.bench.run is run
    assert float(view.rows[""]["gradient"]["text"]) == 1e4


def test_closing_a_bench_stops_its_training_and_frees_the_model():
    view = View(mlp(), data=DATA)
    view.control("epochs").value = 10**6
    view.control("Train").click()
    (thread,), model = training_threads(), weakref.ref(view.bench.model)
    view.bench.close()
    thread.join(60)
    del view
    gc.collect()
    assert model() is None
