"""Assignments to a bench, wrong arguments to its verbs, and its end."""

import copy
import gc
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn, optim

import workbench as wb
from tests.editing.test_weights import X, train
from tests.support.models import Block, assert_same_state, fingerprint, mlp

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
    assert screen.panels.training._fields["optimizer"].value == given.get("optimizer", "adamw")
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


def refused(bench):
    with pytest.raises(wb.TableError):
        bench.set("0", in_features=9)


def travel(bench):
    bench.set("0", out_features=9)
    train(bench.model, optim.Adam(bench.model.parameters()))
    return bench.undo(), bench.remove("1"), bench.restore(1)


def shown_and_closed(bench):
    screen = bench._open_screen()
    screen.selection.select([screen.panels.table.keys["0"]])
    bench.optimizer = optim.Adam(bench.model.parameters())
    bench.remove("1"), bench.fit(progress=False), bench.run_batch(), bench.close()


USES = {
    "nothing": lambda bench: None,
    "look": lambda bench: (len(bench.table), bench.shapes, repr(bench), bench.run_batch().loss),
    "width": lambda bench: bench.set("0", out_features=9),
    "drift": lambda bench: bench.insert("batchnorm1d", after="0").drift(),
    "rows": lambda bench: (bench.remove("1"), bench.wrap("0"), bench.freeze("0"), bench.init("")),
    "copies": lambda bench: (bench.duplicate("2"), bench.insert(Block(2)), bench.script()),
    "order": lambda bench: (bench.move("1", after="2"), bench.rename("1", "middle")),
    "table": lambda bench: setattr(bench, "table", bench.table.drop("1")),
    "root": lambda bench: bench.wrap(""),
    "broken": lambda bench: (bench.set("0", out_features=9, follow=False), bench.problems),
    "refused": refused,
    "travel": travel,
    "fit": lambda bench: bench.fit(progress=False),
    "diagnose": lambda bench: bench.diagnose(steps=2),
    "gradcheck": lambda bench: wb.gradcheck(bench.model, X),
    "parity": lambda bench: wb.parity(bench.model, X),
    "source": lambda bench: wb.to_python(bench.model),
    "closed": shown_and_closed,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_dropped_bench_frees_its_model_at_once(use):
    use(wb.Workbench(mlp(), data=(X, Y)))  # A first use imports modules, whose frames linger.
    gc.disable()
    try:
        bench = wb.Workbench(mlp(), data=(X, Y))
        parts = [weakref.ref(part) for part in (*bench.model.modules(), *bench.model.parameters())]
        result = use(bench)
        parts += map(weakref.ref, bench.model.parameters())
        del bench
        assert [part() for part in parts] == [None] * len(parts), result
    finally:
        gc.enable()
