"""The rules that need a batch or a pass, on loops that a user might write."""

import copy
import gc
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import workbench as wb
from tests.support.models import assert_same_state
from tests.support.setups.faulty_loops import FAULTY, by_class
from tests.support.setups.healthy_loops import HEALTHY_LOOPS
from tests.support.setups.loops import plain
from tests.support.setups.parts import changed, mlp, table, two, values
from workbench.diagnostics.inspection import inspector
from workbench.diagnostics.rules.axes import moves_an_axis

pytestmark = pytest.mark.filterwarnings("ignore:Using a target size")


def alarms(found):
    return found.query("severity != 'note'")


@pytest.mark.parametrize(("rule", "name"), [(r, n) for r, names in FAULTY.items() for n in names])
def test_a_fault_is_named_once(rule, name):
    run = FAULTY[rule][name]()
    assert (list(alarms(run.findings())["rule"]), run.notes) == ([rule], [])


@pytest.mark.parametrize("name", HEALTHY_LOOPS)
def test_a_healthy_loop_raises_no_alarm(name):
    run = HEALTHY_LOOPS[name]()
    assert (list(alarms(run.findings())["message"]), run.notes) == ([], [])


@pytest.mark.parametrize(
    ("rule", "model", "data", "loss"),
    [
        ("one_class_batches", mlp, by_class, None),
        ("same_batch", mlp, lambda: DataLoader([table()] * 9, None), None),
        ("constant_inputs", mlp, lambda: changed(table(), torch.ones_like), None),
        ("dropout_mode", lambda: two(lambda m, x: m.b(F.dropout(m.a(x)))), table, None),
        ("loss_mismatch", lambda: mlp(out=1), values, nn.BCEWithLogitsLoss()),
        ("target_scale", lambda: mlp(out=1), lambda: changed(values(), y=lambda y: y + 1e5), None),
    ],
)
def test_the_same_rules_serve_diagnose(rule, model, data, loss):
    assert list(alarms(wb.diagnose(model(), data(), loss=loss, steps=8))["rule"]) == [rule]


def twice(scores, y):
    return F.cross_entropy(scores.softmax(1), y)


def test_a_finding_has_the_users_line_and_outlives_the_model_and_a_save(tmp_path):
    run = plain(mlp(), table(), twice)
    gc.collect()
    run.save(tmp_path)
    assert run._recording.watcher.model() is None
    for found in (run.findings(), wb.Run.open(tmp_path).findings()):
        (message,) = found["message"]
        line = twice.__code__.co_firstlineno + 1
        assert message.endswith(f"(scores.softmax(1), y)` at test_inspection.py:{line}.")


def test_the_look_changes_no_bit_and_hides_from_the_users_hooks():
    def train(model, is_watched):
        torch.manual_seed(1)
        seen, optimizer = [], torch.optim.Adam(model.parameters())
        model[0].register_forward_hook(lambda *_: seen.append(1))
        run = wb.watch(model, optimizer) if is_watched else None
        for x, y in DataLoader(TensorDataset(*table()), 128, shuffle=True):
            twice(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
        return run, len(seen), torch.rand(1)

    watched = copy.deepcopy(model := mlp(last=[nn.BatchNorm1d(4), nn.Dropout()]))
    (_, *without), (run, *with_watch) = train(model, False), train(watched, True)
    assert "softmax_twice" in set(run.findings()["rule"])
    assert without == with_watch
    assert_same_state(watched, model)


def test_a_large_model_is_run_only_on_demand_and_never_beside_its_loop(monkeypatch):
    monkeypatch.setattr(inspector, "_SMALL", 0)
    model, found = two(lambda m, x: m.b(F.dropout(m.a(x).relu()))), []
    run = plain(model, table())
    reader = threading.Thread(target=lambda: found.append(run.findings()))
    reader.start()
    reader.join()
    assert found[0].empty
    assert list(run.findings()["rule"]) == ["dropout_mode"]


@pytest.mark.parametrize(("last", "is_early"), [([], False), ([nn.Softmax(1)], True)])
def test_only_an_unusual_loss_and_no_frozen_head_brings_the_look_forward(
    last, is_early, monkeypatch
):
    monkeypatch.setattr(inspector, "_SMALL", 0)
    model, calls = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Linear(4, 3), *last), []
    model[2].requires_grad_(False)
    monkeypatch.setattr(inspector.Inspector, "_look", lambda self: calls.append(1))
    with wb.watch(model):
        F.cross_entropy(model(torch.randn(6, 4)), torch.arange(6) % 3).backward()
        assert bool(calls) == is_early


def test_an_edit_clears_the_findings_and_the_next_step_is_looked_at_again():
    model, (x, y) = mlp(last=[nn.Softmax(1)]), table()
    optimizer = torch.optim.Adam(model.parameters())
    bench, run = wb.Workbench(model, x), wb.watch(model, optimizer)

    def rules():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        return list(run.findings()["rule"])

    assert rules() == ["softmax_twice"]
    bench.apply(run.findings().at[0, "fix"])
    assert rules() == []
    bench.undo()
    assert rules() == ["softmax_twice"]


@settings(max_examples=40)
@given(st.lists(st.integers(1, 5), min_size=2, max_size=5), st.data())
def test_merging_or_splitting_axes_moves_none_and_a_swap_does(shape, data):
    at = data.draw(st.integers(0, len(shape) - 2))
    a, b = shape[at : at + 2]
    merged, swapped = ([*shape[:at], *pair, *shape[at + 2 :]] for pair in ([a * b], [b, a]))
    assert not moves_an_axis(shape, merged)
    assert not moves_an_axis(merged, shape)
    assert moves_an_axis(shape, swapped) == (1 < a != b > 1)
