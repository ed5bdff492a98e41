"""`problems` also has the faults with which a forward pass still runs."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import workbench as wb


class LeNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 6, 5), nn.Conv2d(6, 16, 5)
        self.pool1, self.pool2, self.fc = nn.MaxPool2d(2), nn.MaxPool2d(2), nn.Linear(400, 10)

    def forward(self, x):
        x = self.pool2(F.relu(self.conv2(self.pool1(F.relu(self.conv1(x))))))
        return self.fc(x.view(-1, 400))


class Forward(nn.Module):
    def __init__(self, function, **children):
        super().__init__()
        self.function, self.rows = function, nn.ModuleDict(children)

    def forward(self, x):
        return self.function(x, **self.rows)


def problems(model, x):
    return wb.shapes(model, x)["problem"].dropna().to_dict()


@pytest.mark.parametrize(
    "edit",
    [
        lambda bench: bench.set("conv2", out_channels=32, follow=False),
        lambda bench: bench.set("conv2", out_channels=8, follow=False),
        lambda bench: bench.replace("pool2", "identity"),
        lambda bench: bench.replace("pool2", "upsample", "scale_factor=2"),
    ],
)
def test_a_reshape_that_changes_the_number_of_samples(edit):
    bench = wb.Workbench(LeNet(), x := torch.randn(4, 1, 32, 32))
    assert bench.problems.empty

    edit(bench)

    assert f"turns 4 samples into {len(bench.model(x))}" in bench.problems.at["", "problem"]
    bench.undo()
    assert bench.problems.empty


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x, fc: fc(x.view(-1, 8)), (4, 5, 8)),  # Time steps.
        (lambda x, fc: fc(x.view(-1, 8)), (4, 5, 3, 8)),  # Pixels with their channels last.
        (lambda x, fc: fc(x).view(-1, 4), (3, 8)),  # Boxes.
        (lambda x, fc: fc(x.view(-1, 8)).view(4, -1), (4, 16)),  # Chunks that are joined again.
        (lambda x, fc: fc(x.view(-1, 2, 8)), (4, 6, 8)),  # Windows.
    ],
)
def test_more_rows_than_samples_can_be_meant(function, shape):
    assert problems(Forward(function, fc=nn.Linear(8, 8)), torch.randn(shape)) == {}


def test_an_activation_in_place_after_one_that_needs_its_output():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 2))
    bench = wb.Workbench(model, torch.randn(3, 4))
    bench.insert("tanh", after="0")
    assert list(bench.problems.index) == ["2"]
    assert 'row "1"\'s tanh' in bench.problems.at["2", "problem"]

    bench.set("2", inplace=False)

    assert bench.problems.empty


LAYERS = {
    "linear": lambda: nn.Linear(6, 6),
    "frozen": lambda: nn.Linear(6, 6).requires_grad_(False),
    "norm": lambda: nn.LayerNorm(6),
    "batchnorm": lambda: nn.BatchNorm1d(3),
    "tanh": nn.Tanh,
    "gelu": nn.GELU,
    "relu": nn.ReLU,
    "softmax": lambda: nn.Softmax(-1),
    "identity": nn.Identity,
    "dropout in eval": lambda: nn.Dropout().eval(),
    "reshape": lambda: nn.Sequential(nn.Flatten(), nn.Unflatten(1, (3, 6))),
    "relu in place": lambda: nn.ReLU(inplace=True),
    "silu in place": lambda: nn.SiLU(inplace=True),
    "leaky in place": lambda: nn.LeakyReLU(inplace=True),
    "dropout in place": lambda: nn.Dropout(inplace=True),
    "residual in place": lambda: Forward(lambda x, fc: x.add_(fc(x)), fc=nn.Linear(6, 6)),
    "half in place": lambda: Forward(
        lambda x: torch.cat([(y := x.chunk(2, -1))[0].relu_(), y[1]], -1)
    ),
    "detached": lambda: Forward(lambda x: x + x.detach().sigmoid().mul_(2)),
    "unused": lambda: Forward(lambda x: [x.tanh().mul_(2), x][1]),
    "by its data": lambda: Forward(lambda x: x if x.isfinite().all() else -x),
    "lstm": lambda: Forward(lambda x, lstm: lstm(x)[0], lstm=nn.LSTM(6, 6)),
}


@settings(max_examples=150)
@given(st.lists(st.sampled_from(list(LAYERS)), min_size=2, max_size=4))
def test_there_is_a_problem_exactly_where_autograd_fails(names):
    model = nn.Sequential(nn.Linear(6, 6), *(LAYERS[name]() for name in names))
    found = problems(model, x := torch.randn(2, 3, 6))
    try:
        model(x).sum().backward()
    except RuntimeError:
        assert len(found) == 1
        assert "in place" in names[int(next(iter(found))[0]) - 1]
    else:
        assert found == {}


def test_it_is_found_on_the_meta_device():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(10**5, 10**5), nn.Sigmoid(), nn.ReLU(inplace=True))
    assert list(problems(model, torch.randn(2, 10**5))) == ["2"]
