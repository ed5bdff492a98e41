"""The first NaN of a run, at a step that is not recorded."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import workbench as wb
from tests.monitoring.test_watch_devices import NoWaiting
from tests.support.setups.parts import Net, table
from workbench.monitoring import readings
from workbench.monitoring.host_copy import AsyncHostCopy
from workbench.widgets.panels.failed_batch import FailedBatch

STEP = 3


def code(m, x):
    """The batch's last two columns switch a fault on, which arises only where dropout drops."""
    h = m.drop(m.norm(m.a(x[:, :20])).abs() + 0.1)
    h = h + (h + x[:, 20:21]).log() / 9
    return m.b(h)


def root_of_zero(m, x):
    return m.b((m.drop(m.norm(m.a(x[:, :20]))).square() + x[:, 21:]).sqrt())


def train(stage, *, parts=1, context=nullcontext, steps=STEP + 4):
    layers = {"a": nn.Linear(20, 8), "norm": nn.BatchNorm1d(8), "drop": nn.Dropout(0.1)}
    model = Net(root_of_zero if stage == "backward" else code, **layers, b=nn.Linear(8, 1))
    optimizer, kept = torch.optim.SGD(model.parameters(), 0.01), {}
    run = wb.watch(model, optimizer, every=100)
    for step in range(steps):
        optimizer.zero_grad()
        kept |= {"weights": copy.deepcopy(model.state_dict())} if step == STEP else {}
        for part in range(parts):
            x, y = F.pad(table()[0][:16], (0, 2), value=1), torch.rand(16, 1) + 1
            if (step, part) == (STEP, parts // 2):
                x[5, 2] = torch.nan if stage == "data" else x[5, 2]
                x[:, 20], x[:, 21] = stage != "forward", stage != "backward"
                y[7] = torch.nan if stage == "target" else 0 if stage == "loss" else 1
                optimizer.param_groups[0]["lr"] = torch.inf if stage == "update" else 0.01
                kept |= {"x": x, "y": y}
            with context():
                ((model(x) - y) / y).square().mean().backward()
        with context():
            optimizer.step()
    return run, model, kept


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize(
    ("fault", "stage", "path", "said"),
    [
        ("data", "data", "", "input holds NaN in 1 of 352 values, first at index [5, 2]"),
        ("target", "data", "", "target holds NaN in 1 of 16 values"),
        ("forward", "forward", ":log", "(h + x[:, 20:21]).log() / 9` at test_first_nonfinite.py"),
        ("loss", "loss", "", "((model(x) - y) / y).square()"),
        ("backward", "backward", ":sqrt", "the gradient of sqrt"),
        ("update", "update", "a", "the update left NaN or inf in a.weight"),
    ],
)
def test_its_step_stage_and_origin_are_named_and_its_batch_is_kept(
    fault, stage, path, said, parts, tmp_path
):
    run, _, kept = train(fault, parts=parts)
    run.save(tmp_path)

    failed, (finding,) = run.nonfinite, run.findings().query("severity != 'note'").itertuples()

    assert (failed.step, failed.stage, failed.path) == (STEP, stage, path)
    assert (finding.rule, said in finding.message) == ("nonfinite", True), finding.message
    assert finding.message.startswith(f"At step {STEP},")
    assert finding.message in set(wb.Run.open(tmp_path).findings()["message"])
    if stage != "update":
        exact = {"rtol": 0, "atol": 0, "equal_nan": True}
        torch.testing.assert_close(
            (*failed.example, failed.target), (kept["x"], kept["y"]), **exact
        )
        assert failed.weights["a.weight"].equal(kept["weights"]["a.weight"])


def test_the_batch_opens_on_the_weights_from_before_with_the_same_dropout():
    run, model, kept = train("forward")
    state, button = torch.get_rng_state(), FailedBatch(run._recording)

    bench = run.nonfinite.open()
    button._button.click()

    assert torch.get_rng_state().equal(state)
    assert model.a.weight.isnan().any()
    assert bench.model.a.weight.equal(kept["weights"]["a.weight"])
    assert button.widget.children[1] is button._screen.widget
    for session in (bench._session, button._screen._session):
        summaries = session.view.snapshot.result.summaries
        assert summaries["drop", 0, "activation"].nonfinite == 0
        assert summaries["b", 0, "activation"].nonfinite > 0
        dropped = round(summaries["drop", 0, "activation"].zeros * 128)
        assert f"inf in {dropped} of 128" in run.findings().at[0, "message"]
    button._button.click()
    assert len(button.widget.children) == 1


@pytest.mark.parametrize(("lag", "stage"), [(2, "forward"), (999, "forward or loss")])
def test_a_device_is_not_waited_for_and_its_late_answer_still_finds_the_step(
    lag, stage, monkeypatch
):
    made = []
    monkeypatch.setattr(readings, "stays_on_device", lambda tensor: True)
    monkeypatch.setattr(readings, "numpy_view", lambda tensor: None)
    send = AsyncHostCopy._send
    monkeypatch.setattr(AsyncHostCopy, "_send", lambda *a: made.append(a[0]) or send(*a))
    # A step makes three copies.
    monkeypatch.setattr(AsyncHostCopy, "has_arrived", lambda c: c not in made[-3 * lag :])

    run, model, kept = train("forward", context=NoWaiting, steps=STEP + 2)

    assert model.a.weight.isnan().any()
    assert (run.nonfinite.step, run.nonfinite.stage, run.notes) == (STEP, stage, [])
    assert run.nonfinite.example[0].equal(kept["x"])


def test_a_loop_that_stops_at_the_nan_before_backward():
    model = nn.Linear(20, 1)
    run = wb.watch(model, torch.optim.SGD(model.parameters(), 0.1))
    model(table()[0]).log().mean()
    assert (run.nonfinite.step, run.nonfinite.stage) == (0, "loss")
    assert list(run.findings()["rule"]) == ["nonfinite"]


@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_scalers_overflows_and_a_mask_are_healthy_but_hide_no_fault(is_faulty):
    def attend(m, x, mask):
        h = m.a(x)
        return m.b((h @ h.T + mask).softmax(-1) @ h)

    model = Net(attend, a=nn.Linear(20, 4), b=nn.Linear(4, 1))
    optimizer, x = torch.optim.SGD(model.parameters(), 0.01), table()[0][:8]
    scaler, mask = torch.amp.GradScaler("cpu", 2.0**24), torch.full((8, 8), -torch.inf).triu(1)
    run = wb.watch(model, optimizer)
    for _ in range(14):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            error = (model(x, mask) - 1).float().square()
        scaler.scale((0 * error).sqrt().mean() if is_faulty else error.mean()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() <= 2**19
    assert (run.nonfinite and run.nonfinite.stage) == ("backward" if is_faulty else None)


def test_the_check_passes_huge_values_and_leaves_freed_weights_unread():
    flat = torch.full((8,), torch.nan)
    freed = [nn.Parameter(flat[:4]), nn.Parameter(flat[4:])]
    assert torch.tensor(readings.finite_marks(freed)).isnan().all()
    flat.untyped_storage().resize_(0)  # As FSDP does.
    marks = readings.finite_marks([*freed, torch.full((4,), 3e38)])
    assert marks == [0]
