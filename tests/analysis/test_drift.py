"""A report's drift is that of the edit alone, in the mode that the model was in."""

import copy

import pytest
import torch
from torch import nn, optim

import workbench as wb
from tests.editing.test_weights import X, train
from tests.support.models import assert_same_state, mlp


def relative(before, after):
    with torch.no_grad():
        old, new = copy.deepcopy(before)(X), copy.deepcopy(after)(X)
    return pytest.approx(((new - old).norm() / old.norm()).item(), rel=1e-4, abs=1e-6)


def large():
    return nn.Sequential(nn.Linear(4, 90), nn.BatchNorm1d(90), nn.Linear(90, 90), nn.Linear(90, 2))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "edit",
    [
        lambda bench: bench.set("0", out_features=99),
        lambda bench: bench.set("2", out_features=60),
        lambda bench: bench.init("2"),
        lambda bench: bench.remove("2"),
    ],
)
def test_later_training_and_edits_are_no_part_of_it(edit, training):
    model = large().train(training)
    bench, optimizer = wb.Workbench(model, X), optim.Adam(model.parameters(), 0.05, fused=True)
    bench.set_lr(0.1)
    train(model, optimizer)
    before = copy.deepcopy(model)
    report = edit(bench)
    expected = relative(before, model)

    train(model.train(), optimizer)
    bench.set("0", out_features=50)
    train(model, optimizer)
    trained = copy.deepcopy(model.eval())

    assert report.drift().relative == expected
    assert_same_state(model, trained)


def test_there_is_no_figure_once_the_weights_that_it_needs_are_gone():
    model = large()
    bench = wb.Workbench(model, X, history_bytes=0)
    report = bench.insert("tanh")
    train(model, optim.SGD(model.parameters(), 0.1))
    with pytest.raises(wb.TableError, match="no copy"):
        report.drift()

    bench = wb.Workbench(model := mlp(), X)
    report = bench.set("0", out_features=3)
    train(model, optim.SGD(model.parameters(), 0.1))
    bench.undo(), bench.redo()
    with pytest.raises(wb.TableError, match="no copy"):
        report.drift()


def test_a_new_batch_norm_is_measured_in_the_models_mode_and_the_other_is_told():
    model = mlp()
    before = copy.deepcopy(model)
    in_train = wb.Workbench(model, X).insert("batchnorm1d", after="0").drift()
    assert in_train.relative == relative(before, model)
    assert in_train.relative > 0.05

    in_eval = wb.Workbench(before.eval(), X).insert("batchnorm1d", after="0").drift()
    assert in_eval.relative < 1e-4
    assert f"In train mode they {in_train.movement}" in str(in_eval)


def test_only_dropout_that_the_edit_touched_counts():
    bench = wb.Workbench(nn.Sequential(nn.Dropout(), *mlp()), X)
    assert bench.set("1", out_features=9).drift().largest < 1e-6
    assert bench.insert("dropout", "1.0").drift().relative == pytest.approx(1)


def test_a_narrowed_output_is_compared_in_the_units_that_it_kept():
    assert wb.Workbench(nn.Linear(4, 9), X).set("", out_features=3).drift().largest < 1e-6
