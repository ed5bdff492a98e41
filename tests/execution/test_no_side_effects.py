"""Looking changes nothing: no weights, buffers, gradients, modes, random state or hooks."""

import contextlib
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import workbench as wb
from tests.support.models import fingerprint

ANALYSES = {
    "table": lambda model, x: wb.table(model),
    "shapes": wb.shapes,
    "capture": lambda model, x: wb.capture(model, x).frame(),
    "profile": lambda model, x: wb.profile(model, x, optimizer="sgd"),
    "display": lambda model, x: wb.Workbench(model, x)._repr_mimebundle_(),
}


class Restless(nn.Module):
    """Changes itself in every way that a forward can."""

    def __init__(self, fails):
        super().__init__()
        self.fails, self.calls, self.log, self.total = fails, 0, [], torch.zeros(1)
        self.config = SimpleNamespace(step=0, seen=[])
        self.embed = nn.Embedding(5, 4, max_norm=0.1)
        self.layers = nn.Sequential(
            nn.ReLU(inplace=True),
            parametrizations.spectral_norm(nn.Linear(4, 4)),
            nn.BatchNorm1d(4),
            nn.Dropout(),
            nn.GRU(4, 4),
        )

    def forward(self, x):
        self.calls += 1
        self.config.step += 1
        self.config.seen.append(1)
        self.log.append(x)
        self.total += 1
        self.cache = x
        self.layers[2].bias.data.add_(1)
        output = self.layers(x)[0] + self.embed(torch.tensor([1, 2, 3]))
        assert not self.fails
        return output


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("analysis", ANALYSES.values(), ids=ANALYSES)
def test_nothing_differs_afterwards(analysis, fails):
    model, x = Restless(fails), torch.randn(3, 4)
    model.layers[2].weight.grad = torch.ones(4)
    before, original, state = fingerprint(model), x.clone(), torch.get_rng_state()

    with contextlib.suppress(wb.TableError) if fails else contextlib.nullcontext():
        analysis(model, x)

    assert fingerprint(model) == before
    assert (model.calls, model.log, model.total.item()) == (0, [], 0)
    assert model.config == SimpleNamespace(step=0, seen=[])
    assert torch.equal(x, original)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("analysis", ANALYSES.values(), ids=ANALYSES)
def test_a_lazy_module_stays_lazy_and_still_works(analysis):
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    analysis(model, torch.randn(2, 4))
    assert model[0].has_uninitialized_params()
    for copy in (wb.build(wb.table(model)), model):
        assert copy(torch.ones(2, 7)).shape == copy(torch.ones(2, 7)).shape == (2, 3)


@pytest.mark.parametrize("analysis", ANALYSES.values(), ids=ANALYSES)
def test_a_pending_backward_still_runs(analysis):
    model, x = Restless(False).layers, torch.randn(3, 4)
    loss = model(x.clone())[0].sum()
    analysis(model, x)
    loss.backward()
    assert model[2].weight.grad.abs().sum() > 0


def test_tensors_that_a_loss_closes_over_get_no_gradient():
    temperature = torch.ones(1, requires_grad=True)
    wb.capture(nn.Linear(2, 2), torch.ones(1, 2), loss=lambda output: output / temperature)
    assert temperature.grad is None


def test_a_cache_that_is_given_as_an_input_stays_empty():
    class Decoder(nn.Module):
        def forward(self, x, cache):
            cache.keys.append(x)
            return x

    cache = SimpleNamespace(keys=[])
    assert wb.shapes(Decoder(), (torch.ones(1), cache)).at["", "output"] == (1,)
    wb.capture(Decoder(), {"x": torch.ones(1), "cache": cache})
    assert cache.keys == []


class Drawing(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor([random.random(), np.random.rand()]))

    def forward(self, x):
        return x * self.gain


@pytest.mark.parametrize("look", [wb.table, wb.to_python])
def test_a_constructor_that_is_only_tried_moves_no_generator(look):
    wb.register(Drawing)
    model = wb.build([(0, "drawing")])
    before = random.getstate(), np.random.get_state()[2]
    look(model)
    assert (random.getstate(), np.random.get_state()[2]) == before
