"""Width edits that carry along a size which the forward writes out."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import workbench as wb

FLAT = 24


class LeNet(nn.Module):
    """`way` says how it flattens six channels of 2×2."""

    def __init__(self, way):
        super().__init__()
        self.way, self.conv, self.fc = way, nn.Conv2d(1, 6, 3), nn.Linear(24, 3)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv(x)), 2)
        n, side = len(x), x.shape[-1]
        size, shape = 6 * 2 * 2, (-1, 24)
        ways = {
            "literal": lambda: x.view(-1, 24),
            "product": lambda: x.reshape(-1, 6 * 2 * 2),
            "batch": lambda: x.view(x.size(0), 24),
            "function": lambda: torch.reshape(x, shape=(n, 24)),
            "global": lambda: x.view(-1, FLAT),
            "local": lambda: x.view(-1, size),
            "tuple": lambda: x.view(*shape),
            "factor": lambda: x.view(-1, 6 * side * side),
        }
        return self.fc(ways[self.way]())


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.conv = nn.Linear(3, 16), nn.Conv2d(4, 1, 1)

    def forward(self, x):
        return self.conv(self.first(x).unflatten(1, (4, 2, 2)))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.fc = nn.GRUCell(3, 6), nn.Linear(6, 2)

    def forward(self, x):
        state = torch.zeros(len(x), 6)
        for _ in range(2):
            state = self.first(x, state)
        return self.fc(F.layer_norm(state, (6,)) * 0 + state)


class Parts(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way, self.first = way, nn.Linear(3, 13)
        self.a, self.b, self.c = nn.Linear(6, 2), nn.Linear(4, 2), nn.Linear(3, 2)

    def forward(self, x):
        y = self.first(x)
        if self.way == "split":
            a, b, c = y.split([6, 4, 3], dim=1)
        elif self.way == "slices":
            a, b, c = y[:, :6], y[:, 6:10], y[:, 10:]
        else:
            a, b, c = y.narrow(1, 0, 6), y[:, 6:10], y[:, -1, None] * y[:, 11, None].repeat(1, 3)
        return self.a(a) + self.b(b) + self.c(c)


class Joined(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 5), nn.Linear(3, 3)
        self.a, self.b = nn.Linear(5, 2), nn.Linear(3, 2)

    def forward(self, x):
        y = torch.cat([self.first(x), self.second(x)], 1).relu()
        return self.a(y[:, :5]) + self.b(y[:, 5:])


class Gates(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.fc = nn.Linear(3, 12), nn.Linear(6, 2)

    def forward(self, x):
        y = self.first(x)
        return self.fc(y[:, :6] * y[:, 6:12].sigmoid())


WAYS = ["literal", "product", "batch", "function", "global", "local", "tuple", "factor"]
CASES = [
    *((lambda way=way: LeNet(way), (5, 1, 6, 6), "conv", "out_channels", 6) for way in WAYS),
    (Decoder, (5, 3), "conv", "in_channels", 4),
    (Recurrent, (5, 3), "first", "hidden_size", 6),
    (lambda: Parts("split"), (5, 3), "a", "in_features", 6),
    (lambda: Parts("slices"), (5, 3), "a", "in_features", 6),
    (lambda: Parts("slices"), (5, 3), "b", "in_features", 4),
    (lambda: Parts("gaps"), (5, 3), "b", "in_features", 4),
    (Joined, (5, 3), "first", "out_features", 5),
    (Gates, (5, 3), "fc", "in_features", 6),
]


@pytest.mark.parametrize(("make", "shape", "path", "option", "size"), CASES)
def test_widening_keeps_the_outputs_and_narrowing_runs(make, shape, path, option, size):
    model, x = make(), torch.randn(shape)
    cls, before, bench = type(model), model(x), wb.Workbench(model, x)
    bench.set(path, **{option: size + 1})
    assert getattr(model.get_submodule(path), option) == size + 1
    torch.testing.assert_close(model(x), before)
    torch.testing.assert_close(wb.build(wb.table(model))(x[:2]), before[:2])
    bench.set(path, **{option: size})
    assert type(model) is cls
    report = bench.set(path, **{option: size - 1})
    assert [note.partition(":")[0] for note in report.notes] == ["Changed in its forward"]
    assert model(x).shape == before.shape
    for _ in range(3):
        bench.undo()
    assert torch.equal(model(x), before)


def test_the_report_names_the_number_and_other_instances_keep_theirs():
    x, other = torch.randn(5, 1, 6, 6), LeNet("product")
    report = wb.Workbench(LeNet("product"), x).set("conv", out_channels=8)
    assert report.notes == (
        "Changed in its forward: 6 * 2 * 2 to 32 in `x.reshape(-1, 6 * 2 * 2)` of the root row.",
    )
    assert other(x).shape == (5, 3)
