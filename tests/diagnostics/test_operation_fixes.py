"""A finding at an operation offers the edit of that operation."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import workbench as wb


class Probabilities(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 3)

    def forward(self, x):
        return F.softmax(self.fc(x), dim=1)


@pytest.mark.parametrize(("loss", "last"), [("ce", nn.Identity()), ("nll", nn.LogSoftmax(1))])
def test_a_softmax_in_a_forward_is_fixed(loss, last):
    torch.manual_seed(0)
    model, x = Probabilities(), torch.randn(200, 8)
    bench = wb.Workbench(model, data=(x, x[:, :3].argmax(1)), loss=loss)
    (fix,) = bench.diagnose()["fix"]
    assert type(model) is Probabilities
    bench.apply(fix)
    assert torch.equal(model(x), last(model.fc(x)))
