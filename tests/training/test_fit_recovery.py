"""Training goes on rightly after an error or an interrupt at any point of a step."""

import copy
import signal
from contextlib import suppress
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import workbench as wb
from tests.support.models import assert_same_state, mlp
from workbench.training.loop import Training
from workbench.training.settings import Settings

X = torch.randn(48, 4, generator=torch.Generator().manual_seed(2)) / 4
Y = (X[:, 0] > 0).long()
BATCHES = list(DataLoader(TensorDataset(X, Y), 16))
fit = partial(wb.fit, progress=False)


def loader(*numbers):
    return DataLoader([BATCHES[number] for number in numbers], batch_size=None)


def raising(error, at):
    calls = iter(range(1000))

    def hook(*_):
        if next(calls) == at:
            raise error

    return hook


PLACES = {
    "forward": lambda model, optimizer, hook: model[-1].register_forward_hook(hook),
    "backward": lambda model, optimizer, hook: model[0].weight.register_hook(hook),
    "step": lambda model, optimizer, hook: optimizer.register_step_pre_hook(hook),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("clip", [None, 0.1])
@pytest.mark.parametrize("fused", [False, True])
def test_fp16_goes_on_as_if_the_failed_batch_had_not_been_there(place, clip, fused):
    model, settings = mlp(), {"precision": "fp16", "clip": clip}
    make = partial(optim.SGD, lr=0.1, momentum=0.9, fused=fused)
    fit(plain := copy.deepcopy(model), loader(0, 2), optimizer=make, **settings)
    assert not torch.equal(model[0].weight, plain[0].weight)
    PLACES[place](model, optimizer := make(model.parameters()), raising(MemoryError(), 1))
    training = Training(model, loader(0, 1, 2), Settings(optimizer=optimizer, **settings))

    training.advance()
    with pytest.raises(MemoryError):
        training.advance()
    training.advance()
    training.close()

    assert_same_state(model, plain)


@pytest.mark.filterwarnings("ignore:Training stopped")
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_the_users_own_loop_goes_on_after_fit_has_failed(place, error):
    model, (x, y) = mlp(), BATCHES[0]
    plain, optimizer = copy.deepcopy(model), optim.SGD(model.parameters(), 0.1, fused=True)
    PLACES[place](model, optimizer, raising(error(), 0))
    with suppress(MemoryError):
        fit(model, loader(0), optimizer=optimizer, precision="fp16")

    for net, stepper in ((model, optimizer), (plain, optim.SGD(plain.parameters(), 0.1))):
        F.cross_entropy(net(x), y).backward()
        stepper.step()

    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_running_out_of_memory_in_adams_first_step_leaves_no_half_made_state(monkeypatch):
    model = mlp()
    fit(plain := copy.deepcopy(model), loader(0, 1), optimizer="adam", every=1000)
    optimizer, zeros_like = optim.Adam(model.parameters()), torch.zeros_like
    hook = raising(MemoryError(), 1)

    def fail_on_the_second_moment(*_):
        monkeypatch.setattr(torch, "zeros_like", lambda *a, **k: hook() or zeros_like(*a, **k))

    with optimizer.register_step_pre_hook(fail_on_the_second_moment), pytest.raises(MemoryError):
        fit(model, loader(0), optimizer=optimizer)
    fit(model, loader(0, 1), optimizer=optimizer)
    assert_same_state(model, plain)


class BreakingOff(optim.Adam):
    """Fails in the update of that number, after its first group."""

    def __init__(self, model, at):
        super().__init__([{"params": row.parameters()} for row in (model[:1], model[1:])])
        self.fail = raising(MemoryError(), 2 * at + 1)

    def _init_group(self, *args):
        self.fail()
        return super()._init_group(*args)


def test_an_update_that_breaks_off_unforeseen_says_so_and_can_be_rolled_back():
    before = copy.deepcopy(model := mlp())
    optimizer = BreakingOff(model, 2)
    with pytest.raises(MemoryError, match=r"one step ahead.*roll_back\(\).*step 0") as caught:
        fit(model, loader(0, 1, 2), optimizer=optimizer)
    caught.value.run.roll_back()
    assert_same_state(model, before)
    assert not optimizer.state
    wb.Workbench(model, X).set("0", out_features=9)
    with pytest.raises(wb.TableError, match="edited or moved"):
        caught.value.run.roll_back()


def test_the_first_update_that_the_scaler_lets_through_is_taken_back():
    before, sizes = copy.deepcopy(model := mlp()), iter([1e9, 1e-3])

    def loss(output, target):
        return F.cross_entropy(output, target) * next(sizes)

    with pytest.raises(MemoryError, match="as 1 steps left it"):
        fit(model, loader(0, 1), optimizer=BreakingOff(model, 0), loss=loss, precision="fp16")
    assert_same_state(model, before)


def test_lbfgs_does_not_stay_at_a_trial_point():
    before = copy.deepcopy(model := mlp())

    def fail_once_moved(*_):
        if not torch.equal(model[0].weight, before[0].weight):
            raise MemoryError

    model.register_forward_hook(fail_once_moved)
    with pytest.raises(MemoryError):
        fit(model, loader(0), optimizer="lbfgs")
    assert_same_state(model, before)


def test_an_interrupt_during_the_update_waits_for_the_whole_step():
    def start(model):
        optimizer = optim.SGD(model.parameters(), 0.1)
        return {"optimizer": optimizer, "scheduler": optim.lr_scheduler.CyclicLR(optimizer, 0.1, 1)}

    model = nn.Sequential(nn.BatchNorm1d(4), mlp())
    fit(plain := copy.deepcopy(model), loader(0), **start(plain))
    settings = start(model)
    settings["optimizer"].register_step_pre_hook(lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.warns(UserWarning, match="step 1. It was interrupted"):
        fit(model, loader(0, 1), **settings)
    assert_same_state(model, plain)
    assert settings["scheduler"].last_epoch == 1


def test_clipping_in_fp16_is_not_misled_by_parameters_that_the_optimiser_lacks():
    full, half = mlp(), mlp()
    half.load_state_dict(full.state_dict())
    for model, precision in ((full, None), (half, "fp16")):
        optimizer = optim.SGD(model[-1].parameters(), 1)
        fit(model, loader(0), optimizer=optimizer, clip=0.1, precision=precision)
    torch.testing.assert_close(half.state_dict(), full.state_dict(), atol=1e-3, rtol=0)


def test_a_finite_loss_with_a_nan_gradient_does_not_reach_the_weights():
    model, scales = mlp(), iter([1, 0, 1, 1, 1])

    def loss(output, target):
        return (F.cross_entropy(output, target) * next(scales)).sqrt()

    plain = copy.deepcopy(model)
    fit(model, loader(0, 1, 2), loss=loss)
    fit(plain, loader(0, 2), loss=loss)
    assert_same_state(model, plain)
