"""Shape errors inside a forward: the operation that they name, and the fix that they offer."""

import torch
from torch import nn

import workbench as wb
from workbench.widgets.grid.gestures import FixMismatch

X = torch.randn(2, 1, 4, 4)


class Unflattened(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(1, 3, 3), nn.Linear(12, 2)

    def forward(self, x):
        return self.fc(self.conv(x).relu())


class WrongView(Unflattened):
    def forward(self, x):
        return self.fc(self.conv(x).view(2, -1).view(-1, 13))


def test_a_missing_flatten_is_inserted_into_the_forward():
    bench = wb.Workbench(model := Unflattened(), X)
    bench._session.apply(FixMismatch())
    assert torch.equal(model(X), model.fc(model.conv(X).relu().flatten(1)))
    assert bench.problems.empty


def test_a_problem_names_its_operation_without_the_option():
    problem = wb.shapes(WrongView(), X).at["", "problem"]
    assert 'It is the operation ":view_2". See `return self.fc(' in problem
