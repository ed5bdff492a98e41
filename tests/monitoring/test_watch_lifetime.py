"""A watch records without a variable, until another replaces it or its model is gone."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

import workbench as wb
from tests.support.models import mlp
from workbench.session.runs import MAX_RUNS

X = torch.ones(2, 4)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def train(model, *optimizers):
    for _ in range(3):
        model.zero_grad()
        model(X).sum().backward()
        for optimizer in optimizers:
            optimizer.step()


def test_a_run_without_a_variable_records_and_is_found_again():
    optimizer = sgd(model := mlp())
    wb.watch(model, optimizer, every=1)
    gc.collect()
    train(model, optimizer)
    run = wb.Run.latest(model)
    assert run is wb.Run.latest() is wb.Workbench(model).run
    assert list(run.frame()["step"].unique()) == [0, 1, 2]
    with pytest.raises(wb.TableError, match="not been called on this model"):
        wb.Run.latest(mlp())


@pytest.mark.parametrize("holder", ["nothing", "an output", "a bench"])
def test_running_the_cell_again_leaves_one_watcher(holder):
    optimizer, outputs = sgd(model := mlp()), []
    bench = wb.Workbench(model) if holder == "a bench" else None
    for _ in range(4):
        wb.watch(model, optimizer, every=1)
        if holder == "an output":
            outputs.append(wb.Run.latest())
            outputs[-1]._repr_mimebundle_()
        train(model, optimizer)
    assert len(optimizer._optimizer_step_post_hooks) == 1
    assert len(model[0].weight._post_accumulate_grad_hooks) == 1
    assert {run.steps for run in (*outputs, bench.run if bench else wb.Run.latest())} == {3}


def test_runs_in_variables_and_those_of_other_optimisers_go_on():
    model = mlp()
    first, second = sgd(model[:2]), sgd(model[2:])
    kept = wb.watch(model, first)
    others = [weakref.ref(wb.watch(model, optimizer)) for optimizer in (first, second)]
    train(model, first, second)
    assert [kept.steps, *(run().steps for run in others)] == [3, 3, 3]


def test_the_model_copies_and_is_freed_and_its_figures_stay():
    optimizer = sgd(model := mlp())
    wb.watch(model, optimizer, every=1)
    train(model, optimizer)
    wb.Run.latest().log(loss=model(X).sum())
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        train(other)
    alive = weakref.ref(model), weakref.ref(model[0].weight)
    del model, optimizer
    assert [reference() for reference in alive] == [None, None]
    assert wb.Run.latest().steps == 3


def test_a_sweep_that_keeps_its_models_has_a_bounded_number_of_runs():
    models = [nn.Linear(4, 1) for _ in range(MAX_RUNS + 3)]
    runs = [weakref.ref(wb.watch(model)) for model in models]
    assert [run() is not None for run in runs] == [False] * 3 + [True] * MAX_RUNS
    assert not models[0].weight._post_accumulate_grad_hooks
