"""On a GPU the recorder never makes the host wait.

The same code runs on the CPU too, told that its tensors are on a device.
"""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import workbench as wb
from tests.support import devices, simulator
from tests.support.devices import DEVICES, GPU
from tests.support.models import assert_same_state, cnn, images
from tests.support.watched import assert_agree, expected, recorded
from workbench.monitoring import readings
from workbench.monitoring.audit import gradients
from workbench.monitoring.host_copy import AsyncHostCopy

SGD = partial(torch.optim.SGD, lr=0.1)


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(readings, "stays_on_device", lambda tensor: True)
        monkeypatch.setattr(readings, "numpy_view", lambda tensor: None)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    return request.param


class NoWaiting(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        needs_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        assert not needs_values & set(function.tags), function
        return function(*args, **kwargs or {})


def without_waiting(device):
    return NoWaiting() if device == "cpu" else devices.without_waiting()


def work(device):
    x, y = images(64).to(device), (torch.arange(64) % 10).to(device)
    return cnn().to(device), lambda model: F.cross_entropy(model(x), y)


def test_nothing_waits_and_one_copy_brings_each_record(device, monkeypatch):
    (model, loss), copies, send = work(device), [], AsyncHostCopy._send
    monkeypatch.setattr(AsyncHostCopy, "_send", lambda *args: copies.append(1) or send(*args))
    wanted, optimizer = expected(model, loss, SGD), SGD(model.parameters())

    with wb.watch(model, optimizer, every=2) as run, without_waiting(device):
        for _ in range(5):
            optimizer.zero_grad()
            (value := loss(model)).backward()
            optimizer.step()
            run.log(loss=value)
        # The audit reads its samples after the updates 1 and 3. Each step sends a sample of its
        # batch, and two checks for NaN. The first also sends a sample of one weight.
        assert len(copies) == 3 + 2 + 5 * 3 + 1

    assert run.notes == []
    assert_agree(recorded(run).query("what != 'update'"), wanted.query("what != 'update'"))
    key = "head.bias", 0, "update"
    assert recorded(run).at[key, "norm"] == pytest.approx(wanted.at[key, "norm"], rel=1e-3)
    assert run.metrics["loss"].iloc[-1] == value.item()
    assert len(run.units()) == 4


def test_the_guard_against_waiting_works(device):
    with pytest.raises((AssertionError, RuntimeError)), without_waiting(device):
        torch.ones(1, device=device).item()
    simulator.mistakes.clear()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_non_finite_values_are_counted_apart_without_a_host_read(device, dtype):
    model = nn.Sequential(nn.Identity(), nn.Linear(100, 3)).to(device, dtype)
    x = (300 * torch.randn(50, 100)).to(device, dtype)
    x[0, :2], x[1, 0] = math.nan, -math.inf
    wanted = expected(model, lambda model: model(x).sum())
    with wb.watch(model) as run, without_waiting(device):
        model(x).sum().backward()
    assert run.notes == []
    assert_agree(recorded(run), wanted)
    assert recorded(run).at[("0", 0, "activation"), "nonfinite"] == 3


def test_a_scaler_and_accumulation_train_as_they_do_unwatched(device):
    def trained(watch):
        torch.manual_seed(0)
        (model, loss), scaler = work(device), torch.amp.GradScaler(device, 2.0**8)
        optimizer = torch.optim.Adam(model.append(nn.Dropout()).parameters(), fused=True)
        run = wb.watch(model, optimizer, every=1, scaler=scaler) if watch else None
        for factor in (1, math.inf, 1):
            optimizer.zero_grad()
            for _ in range(2):
                with torch.autocast(device, torch.float16):
                    value = factor * loss(model)
                scaler.scale(value).backward()
            scaler.step(optimizer)
            scaler.update()
        return model, run

    (model, run), (plain, _) = trained(True), trained(False)
    assert_same_state(model, plain)
    assert (run.steps, run.notes, run.frame()["nonfinite"].sum()) == (3, [], 0)
    bias = model.head.bias.grad.norm().item()
    assert recorded(run, 2).at[("head.bias", 0, "weight_gradient"), "norm"] == pytest.approx(bias)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [None, "fp16", "bf16"])
def test_fit_takes_its_data_to_the_gpu(precision):
    data, settings = (images(40), torch.arange(40) % 10), {"lr": 0.01, "progress": False}
    run = wb.fit(cnn().to(GPU), data, epochs=40, precision=precision, **settings)
    assert run.metrics["accuracy"].iloc[-1] == 1
    assert run.notes == []


@pytest.mark.simulated
def test_the_default_budget_counts_the_devices_time_without_waiting_for_it(monkeypatch):
    def recorded_steps(kernel_seconds):
        (model, loss), clock = work(GPU), [0.0]
        # A step takes an hour of the host's time, and recording it takes none.
        for module in ("schedule", "guard"):
            monkeypatch.setattr(f"workbench.monitoring.{module}.perf_counter", lambda: clock[0])
        optimizer = SGD(model.parameters())
        with (
            simulator.configured(kernel_seconds=kernel_seconds),
            wb.watch(model, optimizer) as run,
            without_waiting(GPU),
        ):
            for _ in range(15):
                optimizer.zero_grad()
                loss(model).backward()
                optimizer.step()
                clock[0] += 3600
        return run.frame()["step"].nunique()

    assert recorded_steps(kernel_seconds=0) > 2
    assert recorded_steps(kernel_seconds=100) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("fault", [None, "gradients_not_cleared", "nonfinite"])
def test_a_loop_is_audited_without_waiting(fault):
    model, loss = work(GPU)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    with wb.watch(model, optimizer, quiet=True) as run, without_waiting(GPU):
        for step in range(10):
            if fault != "gradients_not_cleared":
                optimizer.zero_grad()
            sign = -1 if (fault, step) == ("nonfinite", 5) else 1
            (sign * loss(model)).sqrt().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 100.0)
            optimizer.step()
            schedule.step()
    assert (set(run.findings()["rule"]) - {"redundant"}, run.notes) == ({fault} - {None}, [])
    if fault == "nonfinite":
        assert (run.nonfinite.step, run.nonfinite.stage) == (5, "loss")


@pytest.mark.simulated
def test_a_loop_that_never_steps_is_told_so_while_it_runs():
    model, loss = work(GPU)
    with wb.watch(model, optimizer := SGD(model.parameters()), quiet=True) as run:
        with without_waiting(GPU):
            for _ in range(gradients.MANY_DISCARDED + 10):
                optimizer.zero_grad()
                loss(model).backward()
        assert [fact.name for fact in run._recording.timeline.facts] == ["no_step"]


@pytest.mark.parametrize("steps", [2, 22])
def test_a_loop_without_an_optimiser_is_inspected_before_its_model_is_gone(gpu, steps):
    model, loss = work(gpu)
    with wb.watch(model.append(nn.Softmax(1)), quiet=True) as run:
        for _ in range(steps):
            model.zero_grad()
            loss(model).backward()
    del model
    assert (run.steps, run.notes) == (steps, [])
    assert "softmax_twice" in set(run.findings()["rule"])
