"""Long models of tiny layers, whose edits can be made on a few rows."""

import copy
from collections import OrderedDict

import torch
from torch import nn

import workbench as wb
from tests.support.models import Block


def chain(layers=7):
    parts = (nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout())
    return nn.Sequential(*(copy.deepcopy(part) for _ in range(layers) for part in parts))


def named():
    names = (f"r{at}" if at % 3 else str(at) for at in range(28))
    return nn.Sequential(OrderedDict(zip(names, chain(), strict=True)))


def entangled():
    model = chain(9)
    model[8].weight, model[30] = model[32].weight, model[6]
    return model


def broken():
    model = chain()
    model[16] = nn.Linear(5, 4)
    return model


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(4, 6), nn.Sigmoid(), nn.Linear(6, 4))

    def forward(self, x):
        return x + self.mlp(x)


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(Block(), nn.Dropout()) for _ in range(4))
        self.tail = chain(3)
        self.again = [self.tail[2]]

    def forward(self, x):
        for block in self.blocks[:4]:
            x = block(x)
        return self.again[0](self.tail(x)) @ self.tail[8].weight.T


class Looped(nn.Module):
    """Its forward only runs its parts, each in another way."""

    def __init__(self):
        super().__init__()
        blocks = nn.ModuleList(Residual() for _ in range(3))
        self.body = nn.ModuleDict({"layers": nn.ModuleList(chain(4)), "blocks": blocks})
        self.stem, self.tail, self.head = nn.Linear(4, 4), chain(3), nn.Linear(4, 2)
        self.scale = 0.5

    def forward(self, x):
        x = y = self.stem(x)
        for layer in self.body.layers:
            x = layer(x)
        for block in self.body.blocks:
            x = x + block(x)
        return self.head(self.tail(x).tanh() + y * self.scale)


class Gated(Residual):
    def forward(self, x, gate, mask=None):
        return super().forward(x) * gate * mask


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.gate = nn.ModuleList(Gated() for _ in range(7)), nn.Linear(4, 1)
        self.heads = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        gate, mask = self.gate(x), torch.ones(len(x), 1).tril()
        for layer in self.layers:
            x = layer(x, gate, mask=mask)
        outputs = []
        for head in self.heads:
            outputs.append(head(x))
        return torch.cat(outputs, 1)


def broken_loop():
    model = Looped()
    model.body.layers[12] = nn.Linear(5, 4)
    return model


def graph():
    rows = [(0, "graph")]
    for at in range(7):
        stream = f"s{at - 1}" if at else "x"
        rows += [
            (1, "linear", "", f"4, 5, inputs={stream}"),
            (1, "tanh"),
            (1, "linear", f"o{at}", "5, 4"),
        ]
        rows += [(1, "add", f"s{at}", f"inputs=(o{at}, {stream})")]
    return wb.build(rows)


def broken_graph():
    model = numbered_graph()
    model.set_submodule("21", nn.Linear(5, 4))
    return model


class Opaque(Masked):
    """Only running its forward shows what that does with its layers."""

    def forward(self, x):
        gate = self.gate(x)
        for layer in self.layers[: len(self.layers)]:
            x = layer(x, gate, mask=1)
        return nn.Sequential(*self.heads)(x).repeat(1, len([*self.layers[1].modules()]))


def numbered_graph():
    layers = [(1, "linear", "", "4, 4"), (1, "tanh"), (1, "dropout")] * 9
    return wb.build([(0, "graph"), *layers])


MODELS = {
    "flat": chain,
    "named": named,
    "nested": lambda: nn.Sequential(*(chain(size) for size in (1, 3, 1, 2))).eval(),
    "blocks": lambda: nn.Sequential(*(Residual() for _ in range(7))),
    "entangled": entangled,
    "broken": broken,
    "own": Own,
    "looped": Looped,
    "masked": Masked,
    "broken loop": broken_loop,
    "opaque": Opaque,
    "graph": graph,
    "broken graph": broken_graph,
    "numbered graph": numbered_graph,
}
