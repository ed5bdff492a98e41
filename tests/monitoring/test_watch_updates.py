"""Updates that move few weights, and gradients under a GradScaler, against plain PyTorch."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim

import workbench as wb
from tests.support.models import mlp
from tests.support.watched import assert_agree, expected, recorded
from workbench.monitoring import weights

X = torch.randn(16, 4, generator=torch.Generator().manual_seed(2))
SGD = partial(optim.SGD, lr=0.1)


class Table(nn.Module):
    def __init__(self, rows, width):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(rows, width))

    def forward(self, ids):
        return self.weight[ids]


SPARSE = partial(nn.Embedding, sparse=True)
TABLES = [
    *((kind, SGD) for kind in (nn.Embedding, nn.EmbeddingBag, Table, SPARSE)),
    *((nn.Embedding, make) for make in (optim.Adam, optim.AdamW)),
    *((SPARSE, make) for make in (optim.SparseAdam, optim.Adagrad, partial(SGD, momentum=0.9))),
]


@pytest.mark.parametrize(("kind", "make"), TABLES)
@settings(max_examples=4)
@given(
    rows=st.integers(5_000, 20_000),
    count=st.integers(1, 5),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    budget=st.sampled_from([0, weights.MAX_COPIED_BYTES]),
)
def test_an_update_to_a_few_rows_of_a_table(kind, make, rows, count, dtype, budget):
    torch.manual_seed(rows)
    model, changes = kind(rows, 8).to(torch.float32 if kind is SPARSE else dtype), []
    optimizer = make(model.parameters())
    with pytest.MonkeyPatch.context() as patch, wb.watch(model, optimizer, every=1) as run:
        patch.setattr(weights, "MAX_COPIED_BYTES", budget)
        for _ in range(3):
            before = model.weight.detach().double()
            optimizer.zero_grad()
            model(torch.randint(rows, (1, count))).square().sum().backward()
            optimizer.step()
            changes.append(model.weight.detach().double() - before)
    found = run.frame().query("what == 'update'")
    for figure in ("norm", "min", "max"):
        wanted = [getattr(change, figure)().item() for change in changes]
        assert found[figure].tolist() == pytest.approx(wanted, rel=1e-3)
    assert run.notes == []


@pytest.mark.parametrize("way", ["plain", "unscaled", "fused", "no optimiser", "two optimisers"])
def test_a_scaler_is_found_without_being_given(way):
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    wanted = expected(model, lambda m: m(X).square().mean()).query("what != 'weight'")
    parts = [model[:2], model[2:]] if way == "two optimisers" else [model]
    optimizers = [SGD(part.parameters(), fused=way == "fused") for part in parts]
    with wb.watch(model, None if way == "no optimiser" else optimizers[0]) as run:
        for half in X.chunk(1 if way == "no optimiser" else 2):
            scaler.scale(model(half).square().mean() * len(half) / len(X)).backward()
        for optimizer in optimizers:
            if way == "unscaled":
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
        scaler.update()
    assert_agree(recorded(run).loc[wanted.index], wanted)


def test_another_models_scaler_is_not_taken_for_this_ones():
    model, other, scaler = mlp(), mlp(), torch.amp.GradScaler("cpu")
    wanted = expected(model, lambda m: m(X).sum())
    with wb.watch(model) as run:
        scaler.scale(other(X).sum()).backward()
        model(X).sum().backward()
    assert_agree(recorded(run), wanted)


def test_another_default_device_changes_nothing():
    model, x = nn.Sequential(nn.Linear(4, 977), nn.ReLU(), nn.Linear(977, 3)), X
    wanted, optimizer = expected(model, lambda m: m(x).sum()), SGD(model.parameters())
    with torch.device("meta"), wb.watch(model, optimizer) as run:
        model(x).sum().backward()
        optimizer.step()
        assert run._timeline.figures(0).summaries["2", 0, "activation"].mean
    assert run.notes == []
    assert_agree(recorded(run).query("what != 'update'"), wanted)
