"""`run.findings()`, on loops that a user might write."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import workbench as wb
from tests.setups.broken import BROKEN
from tests.setups.healthy import HEALTHY
from tests.setups.parts import filled, mlp, table

pytestmark = pytest.mark.filterwarnings("ignore:Training stopped")

# With the row that a run blames, where it cannot see as closely as a trial.
SUPPORTED = {
    "nonfinite": {"log of a ReLU": "2", "root of 0, backwards": "2", "a weight is NaN": "rnn"},
    "dead": {"bias far below 0": "3", "most of the channels": "1", "GELU": "1"},
    "saturated": {"tanh": "1", "sigmoid": "1"},
    "vanishing": {"deep sigmoids": None, "deep ReLUs": None, "one tiny factor": "2"},
    "exploding": {"unit weights": None, "with SGD": None},
    "no_gradient": {"detach": "a", "never called": "c", "no_grad": "rnn", "sign": "a"},
    "not_optimised": {"a head added later": "4", "the embedding": "embed"},
    "learning_rate": dict.fromkeys(BROKEN["learning_rate"], ""),
}


def watched(setup, epochs=3):
    return wb.fit(setup.model, setup.data, epochs=epochs, every=1, progress=False, **setup.settings)


@pytest.mark.parametrize(
    ("rule", "name"), [(r, n) for r, names in SUPPORTED.items() for n in names]
)
def test_a_run_names_the_fault(rule, name):
    (finding,) = watched(BROKEN[rule][name][1]()).findings().itertuples()
    assert finding.rule == rule
    assert SUPPORTED[rule][name] in (None, finding.path)


# `fit` is not given that one's scheduler, and so really does train at a rate of 0.
@pytest.mark.parametrize("name", [name for name in HEALTHY if "warming up" not in name])
def test_a_healthy_run_has_no_findings(name):
    assert watched(HEALTHY[name]()).findings().to_dict("records") == []


def test_findings_are_of_the_steps_since_the_last_edit_and_outlive_a_save(tmp_path):
    model, (x, y) = filled(mlp(), lambda bias: bias.fill_(-9), "2.bias"), table()
    optimizer = torch.optim.Adam(model.parameters())
    bench = wb.Workbench(model, x, optimizer=optimizer)

    def train():
        for _ in range(6):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

    with wb.watch(model, optimizer, every=1) as run:
        assert list(run.findings()) == ["path", "rule", "severity", "message", "fix"]
        train()
        run.save(tmp_path)
        found = run.findings()
        bench.apply(found.at[0, "fix"])
        train()

    assert list(found["rule"]) == ["dead"]
    assert wb.Run.open(tmp_path).findings().equals(found)
    assert run.findings().empty


def test_weights_that_another_optimiser_moves_are_optimised():
    model, (x, y) = mlp(), table()
    optimizers = [torch.optim.Adam(part.parameters()) for part in (model[:2], model[2:])]
    with wb.watch(model, optimizers[0], every=1) as run:
        for _ in range(6):
            model.zero_grad()
            F.cross_entropy(model(x), y).backward()
            for optimizer in optimizers:
                optimizer.step()
    assert run.findings().empty


def test_a_loss_that_is_nan_shows_even_where_the_gradients_are_finite():
    loss = lambda output, y: F.cross_entropy(output, y) + torch.nan  # noqa: E731
    run = wb.fit(mlp(), table(), loss=loss, progress=False)
    assert list(run.findings()["rule"]) == ["nonfinite"]


def test_masked_logits_are_no_fault():
    class Mask(nn.Module):
        def forward(self, x):
            return x.masked_fill(torch.arange(5) == 4, -torch.inf)

    assert wb.fit(mlp(out=5, last=[Mask()]), table(), every=1, progress=False).findings().empty
