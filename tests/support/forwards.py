"""Models with forwards to edit. The files `tests/data/forward_format_1.*` name `Net`."""

import copy
from functools import wraps

import torch
from torch import nn
from torch.nn import functional as F

import workbench as wb

X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
SHIFT = 0.5


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)


class Net(Layers):
    def forward(self, x):
        y = F.relu(self.a(x))
        y = F.dropout(y, 0.5, self.training)
        return self.b(y) + x


def doubled(method):
    @wraps(method)
    def wrapper(*args, **kwargs):
        return 2 * method(*args, **kwargs)

    return wrapper


def negated(method):
    def wrapper(self, x):
        return -method(self, x)

    return wrapper


def helper(x, scale=3):
    return torch.relu(x) * scale


class Processor:
    def __call__(self, layer, x):
        return layer(x).relu()


class Parent(Layers):
    def forward(self, x):
        return self.a(x).relu() + SHIFT


class Intricate(Parent):
    """Has a ReLU in each kind of place. `expected` computes the same with any function."""

    def __init__(self):
        super().__init__()
        self.__scale, self.act, self.chosen, self.processor = 2, F.relu, helper, Processor()

    @torch.autocast("cpu", enabled=False)
    @negated
    @doubled
    def forward(self, x):
        assert x.ndim == 2
        x = super().forward(x) - self.__inner(x) + self.weight
        x = (
            self.b(x)
            .relu()  # In a chain.
            .sub(SHIFT)
        )
        x = sum([F.relu(input=part - 1) for part in (x, -x)]) - self.act(x - 1)
        for _ in range(2):
            x = helper(x - 1) - self.chosen(x, scale=1) + self.static(-x)
        return self.processor(self.a, x) + self.twice(x) - self.twice(-x)

    def __inner(self, x, *, power=2):
        return torch.relu(x) ** power * self.__scale

    def twice(self, x):
        return F.relu(x + 1)

    @staticmethod
    def static(x):
        return x.relu()

    @property
    def weight(self):
        return self.a.bias.relu()

    def expected(self, x, functions):
        """`functions` has one for each ReLU, in the order in which they first run."""
        f = dict(enumerate(functions))
        x = f[0](self.a(x)) + SHIFT - f[1](x) ** 2 * 2 + f[2](self.a.bias)
        x = f[3](self.b(x)) - SHIFT
        x = f[4](x - 1) + f[4](-x - 1) - f[5](x - 1)
        for _ in range(2):
            x = f[6](x - 1) * 3 - f[7](x) + f[8](-x)
        return -2 * (f[9](self.a(x)) + f[10](x + 1) - f[11](-x + 1))


def edited(model, *edits, example=X):
    """A bench on the model, after calls such as `("replace", ":relu", "gelu")`."""
    bench = wb.Workbench(model, example)
    for verb, *args in edits:
        getattr(bench, verb)(*args)
    return bench


def assert_computes(model, reference, x=X):
    """The output and all gradients are those of `reference(model, x)`, with the same randomness."""
    found = []
    for function in (lambda m, given: m(given), reference):
        twin, given = copy.deepcopy(model), x.clone().requires_grad_()
        torch.manual_seed(0)
        output = function(twin, given + 0)
        output.square().sum().backward()
        found.append([output, given.grad, *(each.grad for each in twin.parameters())])
    torch.testing.assert_close(*found)
