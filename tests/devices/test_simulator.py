"""What would fail on a GPU fails on the simulated one, which otherwise computes as the CPU does."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import workbench as wb
from tests.support import simulator
from tests.support.devices import mistake, without_waiting
from tests.support.models import cnn, images, mlp
from workbench.monitoring import passes

pytestmark = pytest.mark.simulated
X = torch.arange(6.0).view(2, 3)


@pytest.mark.parametrize("other", ["cpu", "sim:1"])
@pytest.mark.parametrize(
    "work", [torch.add, F.linear, lambda a, b: torch.stack([a.sum(), b.sum()])]
)
def test_devices_do_not_mix(work, other):
    with mistake(f"two devices, sim:0 and {other}"):
        work(X.to("sim"), X.to(other))


def test_numpy_cannot_read_a_tensor():
    with pytest.raises(TypeError, match="can't convert sim:0"):
        X.to("sim").numpy()


@pytest.mark.parametrize(
    ("work", "said"),
    [
        (lambda x: x.normal_(generator=torch.Generator()), "generator"),
        (lambda x: x.long() @ x.long().T, "integers"),
        (lambda x: F.embedding(x.long(), x), "device-side assert"),
        (lambda x: F.nll_loss(x, x[:, 0].long()), "device-side assert"),
    ],
)
def test_other_calls_that_only_the_cpu_takes(work, said):
    with mistake(said):
        work(X.to("sim"))


def test_like_mps_it_can_lack_float64():
    with simulator.configured(has_float64=False), mistake("no float64"):
        X.to("sim").double()


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x.any()),
        lambda x: x.cpu(),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: torch.tensor([1], device=x.device),
        lambda x: torch.accelerator.current_stream().synchronize(),
    ],
)
def test_waiting_inside_a_watch_hook_is_noticed_though_the_watcher_catches_errors(
    wait, monkeypatch
):
    model, x, read = mlp().to("sim"), torch.ones(2, 4, device="sim"), passes.read
    monkeypatch.setattr(passes, "read", lambda tensor, **_: (wait(tensor), read(tensor))[1])
    with pytest.warns(UserWarning, match="makes the host wait"), wb.watch(model), without_waiting():
        model(x).sum().backward()
    assert "_record_call" in simulator.mistakes[0]
    simulator.mistakes.clear()


def test_an_asynchronous_copy_has_its_values_only_after_its_event():
    copied = X.to("sim").to("cpu", non_blocking=True)
    (event := torch.Event("sim")).record()
    assert copied.isnan().all()
    assert not event.query()
    event.synchronize()
    assert copied.equal(X)


def test_the_backward_pass_has_a_thread_of_its_own():
    threads, x = [], X.to("sim").requires_grad_()
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    (2 * x).sum().backward()
    assert threads[0] != threading.get_ident()


def test_memory_is_counted_and_runs_out():
    used = torch.accelerator.memory_allocated(1)
    with simulator.configured(capacity=used + 100):
        held = torch.ones(20, device="sim:1")
        assert torch.accelerator.get_memory_info(1)[0] == 20
        with pytest.raises(torch.OutOfMemoryError):
            held + 1
    del held
    assert torch.accelerator.memory_allocated(1) == used


@pytest.mark.parametrize(
    ("make", "x"), [(cnn, images()), (lambda: nn.LSTM(3, 2), X), (lambda: nn.GRU(3, 2), X)]
)
def test_gradients_are_those_of_the_cpu(make, x):
    found, plain = [], make()
    for model in (plain, copy.deepcopy(plain).to("sim:1")):
        weights = [*model.parameters()]
        loss = model(x.to(weights[0].device))[0].square().sum()
        found.append(torch.autograd.grad(loss, weights))
    torch.testing.assert_close(*found, check_device=False)


def test_a_view_in_inference_mode_is_an_ordinary_tensor():
    x = X.to("sim")
    with torch.inference_mode():
        assert (x.T.is_inference(), (x + 1).is_inference()) == (False, True)


def test_a_move_keeps_the_parameters_themselves():
    weight = (model := nn.Linear(2, 2)).weight
    assert model.to("sim").weight is weight
    assert model.cpu().weight is weight
