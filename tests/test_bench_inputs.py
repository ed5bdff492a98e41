"""Assignments to a bench, wrong arguments to its verbs, and its end."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn, optim

import workbench as wb
from tests.models import assert_same_state, fingerprint, mlp
from tests.test_weights import X

Y = torch.arange(16) % 2
FRAME = pd.DataFrame(X.numpy()).assign(y=Y.numpy())


def doubled(output, target):
    return 2 * nn.functional.cross_entropy(output, target)


@pytest.mark.parametrize(
    "given",
    [
        {"data": (X, Y), "loss": doubled, "optimizer": "sgd"},
        {"loss": doubled, "example": X[:5], "target": Y[:5]},
        {"target_column": "y", "data": FRAME, "example": X[:2]},
    ],
)
def test_an_assignment_does_what_the_argument_does(given):
    model = mlp()
    made, assigned = wb.Workbench(copy.deepcopy(model), **given), wb.Workbench(model)
    screen = assigned._open_screen()
    assigned.set_lr(0.5)
    for name, value in given.items():
        setattr(assigned, name, value)
        assert getattr(assigned, name) is value
    assigned.undo()

    assert assigned.shapes.equals(made.shapes)
    assert assigned.run_batch().loss == made.run_batch().loss
    assert screen._training.settings()["optimizer"] == given.get("optimizer", "adamw")
    for bench in (made, assigned):
        bench.fit(seed=0, progress=False)
    assert_same_state(model, made.model)
    assigned.close()


def test_new_data_brings_its_example_and_a_new_optimiser_its_rate():
    bench = wb.Workbench(model := mlp(), data=(X, Y))
    bench.set_lr(0.5)
    bench.data, bench.optimizer = (X[:3], Y[:3]), optim.SGD(model.parameters(), 0.25)
    assert bench.shapes.at["", "input"] == (3, 4)
    assert bench.fit(progress=False).metrics.lr.tolist() == [0.25]


def test_a_wrong_assignment_is_refused_and_changes_nothing():
    bench = wb.Workbench(mlp(), data=(X, Y))
    loss = bench.run_batch().loss
    for name, value in {"loss": 3, "data": 3, "optimizer": "x", "history_bytes": "1"}.items():
        with pytest.raises(wb.TableError):
            setattr(bench, name, value)
    for name in ("lr", "los", "model", "device"):
        with pytest.raises(AttributeError):
            setattr(bench, name, 1)
    assert bench.run_batch().loss == loss


JUNK = [None, 3, -1.5, True, b"0", "", [["0"]], [None], {"a": []}, {1: 2}, object(), len, int]
JUNK += [np.zeros((2, 2)), np.array(1), torch.ones(2), pd.DataFrame(), pd.NA, nn.ReLU(), slice(1)]
CALLS = {
    "set": {"path": "0", "out_features": 5, "bias": False, "follow": True},
    "replace": {"path": "1", "module": "dropout", "options": "0.1"},
    "insert": {"module": "dropout", "options": "0.1", "name": "new", "after": "1"},
    "duplicate": {"path": "1"},
    "wrap": {"path": "1", "module": "sequential"},
    "remove": {"path": "1"},
    "move": {"path": "1", "before": "0", "into": None},
    "rename": {"path": "1", "name": "new"},
    "freeze": {"path": "0"},
    "unfreeze": {"path": "0"},
    "init": {"path": "0", "scheme": "normal", "std": 0.1},
    "set_lr": {"lr": 0.1},
    "apply": {"fix": None},
    "try_fix": {"fix": None},
    "restore": {"version": 0},
    "to": {"device": "cpu"},
    "run_batch": {"budget": 2**20, "keep": "0"},
    "__setattr__": {"name": "table", "value": None},
}


@pytest.mark.parametrize("verb", CALLS)
def test_any_argument_works_or_gets_a_table_error(verb):
    for name in CALLS[verb].keys() - ({"name"} if verb == "__setattr__" else set()):
        for value in JUNK:
            bench, named = wb.Workbench(mlp(), X), CALLS[verb] | {name: value}
            before = fingerprint(bench.model)
            args = [named.pop(n) for n in {"set": ["path"], "__setattr__": [*named]}.get(verb, [])]
            try:
                getattr(bench, verb)(*args, **named)
            except wb.TableError:
                assert fingerprint(bench.model) == before
            else:
                compile(bench.script(), "script", "exec")
