"""The loss that a run finds from the backward pass, and the record of how it was computed."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import workbench as wb
from tests.support.models import assert_same_state, mlp

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize("parts", [1, 4, 70])
def test_the_loss_is_the_unscaled_sum_of_an_updates_backward_passes(parts, is_scaled, tmp_path):
    optimizer, wanted = sgd(model := mlp()), []
    scaler = torch.amp.GradScaler("cpu", enabled=is_scaled)
    with wb.watch(model, optimizer) as run:
        for _ in range(2):
            wanted.append(0)
            for part in range(parts):
                scaler.scale(loss := model(X + part).square().mean() / parts).backward()
                wanted[-1] += loss.item()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            run.log(val_loss=1)
    run.save(tmp_path)
    assert run.metrics["loss"].tolist() == pytest.approx(wanted, rel=1e-5)
    assert wb.Run.open(tmp_path).metrics.equals(run.metrics)


def test_a_loss_that_is_logged_takes_its_place():
    optimizer = sgd(model := mlp())
    with wb.watch(model, optimizer) as run:
        model(X).sum().backward()
        optimizer.step()
        run.log(train_loss=3)
    assert run.metrics.to_dict("list") == {"step": [0], "train_loss": [3]}


@pytest.mark.parametrize("watched", ["critic", "generator", "both"])
def test_each_half_of_a_gan_has_its_own_loss(watched):
    models = {"critic": nn.Linear(4, 1), "generator": nn.Linear(4, 4)}
    (critic, generator), wanted = models.values(), {name: [] for name in models}
    optimizers = {name: sgd(model) for name, model in models.items()}
    names = list(models) if watched == "both" else [watched]
    with wb.watch([models[n] for n in names], [optimizers[n] for n in names]) as run:
        for _ in range(3):
            fake = generator(X)
            for name, optimizer in optimizers.items():
                optimizer.zero_grad()
                is_critic = name == "critic"
                loss = (critic(fake.detach()) - critic(X) if is_critic else -critic(fake)).mean()
                loss.backward()
                optimizer.step()
                wanted[name].append(loss.item())
    assert run.metrics.drop(columns="step").T.to_numpy().tolist() == [wanted[n] for n in names]


def test_a_teacher_a_compiled_loss_and_other_modes_work_as_without_watching():
    teacher = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()

    def train(model, is_watched):
        torch.compiler.reset()
        optimizer, graphs, modes = sgd(model), [], []
        teacher.register_forward_pre_hook(
            lambda *_: modes.append(torch.overrides.has_torch_function((X,)))
        )
        backend = lambda graph, _: graphs.append(1) or graph  # noqa: E731
        loss = torch.compile(lambda a, b: F.mse_loss(a, b), backend=backend, fullgraph=True)
        run = wb.watch(model, optimizer) if is_watched else None
        for _ in range(3):
            with torch.device("cpu"):
                output = model(X)
            with torch.no_grad():
                target = teacher(X[None])[0]
            loss(output, target).backward()
            optimizer.step()
        assert not torch.overrides.has_torch_function((X,))
        return run, len(graphs), set(modes)

    watched = copy.deepcopy(plain := nn.Linear(4, 4))
    (_, *without), (run, *with_watch) = train(plain, False), train(watched, True)
    assert with_watch == without == [1, {False}]
    assert_same_state(watched, plain)
    assert len(run.metrics["loss"]) == 3


def test_passes_that_the_loop_drops_are_freed_and_closing_leaves_nothing_behind():
    backward, model = torch.Tensor.backward, mlp()
    with wb.watch(model, sgd(model)):
        storage = weakref.ref((batch := X.clone()).untyped_storage())
        for x in (batch, X):
            model(x).sum()
        del batch
        gc.collect(0)
        assert storage() is None
    assert torch.Tensor.backward is backward
    assert not torch.overrides.has_torch_function((X,))


@pytest.mark.parametrize("then", ["evaluate", "call another", "read"])
def test_the_function_mode_lasts_only_while_a_loss_can_still_come(then):
    model = mlp()
    with wb.watch(model, sgd(model)) as run:
        act = {
            "evaluate": torch.no_grad()(lambda: model(X)),
            "call another": lambda: nn.ReLU()(X),
            "read": run.frame,
        }[then]
        derived = model(X).square()
        act()
        assert torch.overrides.has_torch_function((X,))
        del derived
        act()
        assert not torch.overrides.has_torch_function((X,))
