"""Models and data that the set-ups are made of."""

from itertools import pairwise

import torch
from torch import nn

import workbench as wb


class Setup:
    def __init__(self, model, data, **settings):
        self.model, self.data, self.settings = model, data, settings

    def watched(self):
        return wb.fit(self.model, self.data, epochs=3, every=1, progress=False, **self.settings)


class Net(nn.Module):
    """A hand-written model: `Net(lambda m, x: m.fc(x), fc=nn.Linear(4, 2))`."""

    def __init__(self, code, **parts):
        super().__init__()
        self.code = code
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.code(self, *inputs)


def mlp(hidden=2, act=nn.ReLU, out=4, width=64, last=()):
    layers = [nn.Linear(a, b) for a, b in pairwise([20, *[width] * hidden])]
    hidden = [part for layer in layers for part in (layer, act())]
    return nn.Sequential(*hidden, nn.Linear(width, out), *last)


def two(code, out=4):
    return Net(code, a=nn.Linear(20, 64), b=nn.Linear(64, out))


def cnn(norm=False, bias=True, last=()):
    def block(a, b):
        return [nn.Conv2d(a, b, 3, padding=1, bias=bias), *[nn.BatchNorm2d(b)] * norm, nn.ReLU()]

    pool = [nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*block(3, 16), *block(16, 32), *pool, nn.Linear(32 * 16, 4), *last)


def recurrent(cls=nn.LSTM, **options):
    rnn = cls(8, 32, **{"batch_first": True} | options)
    head = nn.Linear(64 if rnn.bidirectional else 32, 4)
    return Net(lambda m, x: m.head(m.rnn(x)[0][:, -1]), rnn=rnn, head=head)


def transformer(code=None, out=4, **options):
    layer = nn.TransformerEncoderLayer(32, 4, 64, **{"batch_first": True} | options)
    return Net(
        code or (lambda m, x: m.head(m.encoder(m.embed(x)).mean(1))),
        embed=nn.Embedding(50, 32),
        encoder=nn.TransformerEncoder(layer, 2, enable_nested_tensor=False),
        head=nn.Linear(32, out),
    )


def labelled(*shape, count=256):
    x = torch.randn(count, *shape)
    return x, (x.flatten(1) @ torch.randn(x[0].numel(), 4)).argmax(1)


def table():
    return labelled(20, count=512)


def images(side=8, count=256):
    return labelled(3, side, side, count=count)


def series(length=10):
    x = torch.randn(256, length, 8)
    return x, x[:, -1, :4].argmax(1)


def tokens(count=256):
    x = torch.randint(1, 50, (count, 12))
    return x, x[:, 0] % 4


def values():
    x = torch.randn(512, 20)
    return x, x @ torch.randn(20, 1) / 20**0.5


def changed(data, x=lambda x: x, y=lambda y: y):
    return x(data[0]), y(data[1])


def filled(model, fill, *names):
    """Calls `fill` on the named parameters, or on all matrices."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name in names or (not names and parameter.ndim > 1):
                fill(parameter)
    return model


def trained(model, data, steps=300):
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(data[0]), data[1]).backward()
        optimizer.step()
    return Setup(model, data)
