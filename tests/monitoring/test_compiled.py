"""Watching a model that `torch.compile` hides the rows of."""

import copy

import pytest
import torch
from torch import nn

import workbench as wb
from tests.support.models import Block, assert_same_state, mlp
from tests.support.watched import assert_agree, expected, recorded

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


def loss(model):
    return model(X).square().sum()


class Broken(nn.Module):
    """It takes its input by name, and is compiled in two pieces."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.drop = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()

    def forward(self, *, x):
        x = self.first(x)
        torch.compiler.disable(len)(x)
        return {"out": self.drop(self.norm(x)), "count": len(x)}


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_compiled_model_has_the_figures_of_the_plain_one(is_warm):
    model = mlp()
    wanted, compiled = expected(model, loss), torch.compile(model, backend="aot_eager")
    if is_warm:
        compiled(X)
    with wb.watch(compiled) as run:
        loss(compiled).backward()
    assert_agree(recorded(run), wanted)
    assert run.notes == []


def test_so_has_a_compiled_part():
    model = nn.Sequential(nn.Linear(4, 4), Block(), nn.Tanh())
    wanted, model[1] = expected(model, loss), torch.compile(model[1], backend="eager")
    with wb.watch(model) as run:
        loss(model).backward()
    assert_agree(recorded(run), wanted)


def test_the_training_and_the_users_hooks_go_as_without_watching():
    def train(model, is_watched):
        torch.manual_seed(0)
        torch.compiler.reset()
        seen, graphs, counts, optimizer = [], [], [], torch.optim.Adam(model.parameters())
        model.first.register_forward_hook(torch.compiler.disable(lambda *_: seen.append(1)))
        compiled = torch.compile(model, backend=lambda graph, _: graphs.append(1) or graph)
        run = wb.watch(model, optimizer, every=1) if is_watched else None
        for _ in range(4):
            for half in X.chunk(2):
                with torch.autocast("cpu"):
                    compiled(x=half)["out"].float().square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            counts.append(len(graphs))
        assert counts[1] == counts[-1]
        return run, len(seen), torch.rand(1)

    watched = copy.deepcopy(plain := Broken())
    (_, *without), (run, *with_watch) = train(plain, False), train(watched, True)
    run.close()
    assert without == with_watch
    assert_same_state(watched, plain)
    assert {("norm", 0, "gradient"), ("drop", 0, "activation")} <= set(recorded(run, 3).index)
    # The side pass draws the same mask, so its last row is the model's real output.
    assert recorded(run).loc["drop", 0, "activation"].equals(recorded(run).loc["", 0, "activation"])


def test_a_compiled_function_has_its_weights_and_says_why_not_its_rows():
    model = mlp()
    wanted = expected(model, loss).query("what in ('weight', 'weight_gradient')")
    with pytest.warns(UserWarning, match="torch.compile"), wb.watch(model) as run:
        torch.compile(loss, backend="eager")(model).backward()
    assert_agree(recorded(run), wanted)
    assert "torch.compile" in repr(run)


def test_a_part_that_is_compiled_in_place_is_named_and_the_other_rows_are_recorded():
    model = nn.Sequential(nn.Linear(4, 4), Block())
    model[1].compile(backend="eager")
    with pytest.warns(UserWarning, match="rows in '1'"), wb.watch(model) as run:
        loss(model).backward()
    assert ("0", 0, "gradient") in recorded(run).index
