"""Models with their own forward, one for each way in which widths are tied."""

import math

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune


class Net(nn.Module):
    """`Net(forward, a=layer, size=4)`: a forward, with its children, parameters and attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def conv(before, after, size=1, **options):
    return nn.Conv2d(before, after, size, padding=size // 2, **options)


def norm(width):
    """With statistics and gains as after training, so that a unit in the wrong place shows."""
    layer = nn.BatchNorm2d(width)
    for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)
    return layer


def pictures():
    return torch.randn(2, 3, 4, 4)


def rows():
    return torch.randn(5, 6)


def steps():
    return torch.randn(2, 5, 6)


def tokens():
    return torch.randint(7, (2, 5))


class Attention(nn.Module):
    """As in minGPT: one projection for all three, a stored width, and a head size worked out."""

    def __init__(self, width, heads):
        super().__init__()
        self.width, self.heads = width, heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        batch, time, width = x.shape
        q, k, v = (
            part.view(batch, time, self.heads, width // self.heads).transpose(1, 2)
            for part in self.qkv(x).split(self.width, dim=2)
        )
        weights = torch.softmax(q @ k.mT / math.sqrt(k.size(-1)), -1)
        return x + self.out((weights @ v).transpose(1, 2).contiguous().view(batch, time, width))


class Auxiliary(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.aux = nn.Linear(6, 8), nn.Linear(8, 2), nn.Linear(8, 3)

    def forward(self, x):
        hidden = self.a(x).tanh()
        return (self.b(hidden), self.aux(hidden)) if self.training else self.b(hidden)


def _heads(m, x):
    q, k, v = (layer(x).unflatten(-1, (-1, m.size)).transpose(1, 2) for layer in (m.a, m.k, m.v))
    mixed = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    return m.b(mixed.transpose(1, 2).flatten(2))


def _fused(m, x):
    q, k, v = m.a(x).reshape(2, 5, 3, m.heads, 2).permute(2, 0, 3, 1, 4).unbind()
    return m.b(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(2, 5, -1))


def _shuffled(m, x):
    both = torch.cat([m.a(x), m.other(x)], 1)
    first, second = both.view(2, 2, -1, 4, 4).transpose(1, 2).reshape(2, -1, 4, 4).chunk(2, 1)
    return m.b(first) + m.c(second)


def _tied():
    parts = {"a": nn.Embedding(7, 8), "mix": nn.Linear(8, 8), "b": nn.Linear(8, 7)}
    parts["b"].weight = parts["a"].weight
    return Net(lambda m, x: m.b(m.mix(m.a(x)).tanh()), **parts)


def _recurrent(m, x):
    state = x.new_zeros(4, len(x), m.hidden)
    return m.b(m.a(x, (state, state))[0].mean(1))


def _branching(m, x):
    hidden = m.a(x)
    return m.b(hidden if hidden[0, 0] > 0 else -hidden)


def _masked(m, x):
    hidden = m.a(x)
    hidden[hidden < -1] = 0
    return m.b(torch.distributions.Normal(hidden, 1.0).mean)


def _rotated(m, x):
    pairs = torch.view_as_complex(m.a(x).reshape(5, -1, 2))
    return torch.tensordot(torch.view_as_real(pairs * 1j).flatten(1), m.matrix, 1)


L = nn.Linear
# Each: a model whose row "a" has a width of 8, its input, that option, and what must follow to 12.
# Where the option comes with two numbers, the width goes from the first to the second.
CASES = {
    "norm and next layer": (
        lambda: Net(lambda m, x: m.b(m.n(m.a(x)).tanh()), b=conv(8, 2), n=norm(8), a=conv(3, 8)),
        pictures,
        "out_channels",
        {"n": {"num_features": 12}, "b": {"in_channels": 12}},
    ),
    "flatten": (
        lambda: Net(
            lambda m, x: m.b(F.max_pool2d(m.a(x), 2).view(len(x), -1)), a=conv(3, 8), b=L(32, 2)
        ),
        pictures,
        "out_channels",
        {"b": {"in_features": 48}},
    ),
    "permute, then flatten": (
        lambda: Net(
            lambda m, x: m.b(m.a(x).permute(0, 2, 3, 1).flatten(1)), a=conv(3, 8), b=L(128, 2)
        ),
        pictures,
        "out_channels",
        {"b": {"in_features": 192}},
    ),
    "residual stream": (
        lambda: Net(
            lambda m, x: m.b((h := m.stem(x)) + m.a(m.inner(h).tanh())),
            stem=conv(3, 8),
            inner=conv(8, 5),
            a=conv(5, 8),
            b=conv(8, 2),
        ),
        pictures,
        "out_channels",
        {"stem": {"out_channels": 12}, "inner": {"in_channels": 12}, "b": {"in_channels": 12}},
    ),
    "concatenation": (
        lambda: Net(
            lambda m, x: m.b(m.n(torch.cat([x, m.a(x), m.c(x)], 1))),
            a=conv(3, 8),
            c=conv(3, 8),
            n=norm(19),
            b=conv(19, 2),
        ),
        pictures,
        "out_channels",
        {"n": {"num_features": 23}, "b": {"in_channels": 23}},
    ),
    "depthwise": (
        lambda: Net(
            lambda m, x: m.b(m.d(m.a(x))), a=conv(3, 8), d=conv(8, 16, 3, groups=8), b=conv(16, 2)
        ),
        pictures,
        "out_channels",
        {"d": {"in_channels": 12, "out_channels": 24, "groups": 12}, "b": {"in_channels": 24}},
    ),
    "groups": (
        lambda: Net(lambda m, x: m.b(m.a(x)), a=conv(3, 8), b=conv(8, 2, groups=2)),
        pictures,
        "out_channels",
        {"b": {"in_channels": 12}},
    ),
    "transposed": (
        lambda: Net(
            lambda m, x: m.b(m.a(x)), a=nn.ConvTranspose2d(3, 8, 2), b=nn.ConvTranspose2d(8, 2, 2)
        ),
        pictures,
        "out_channels",
        {"b": {"in_channels": 12}},
    ),
    "squeeze and excite": (
        lambda: Net(
            lambda m, x: m.b(
                (h := m.a(x)) * m.up(m.down(h.mean((2, 3)))).sigmoid()[..., None, None]
            ),
            a=conv(3, 8),
            down=L(8, 2),
            up=L(2, 8),
            b=conv(8, 2),
        ),
        pictures,
        "out_channels",
        {"down": {"in_features": 12}, "up": {"out_features": 12}, "b": {"in_channels": 12}},
    ),
    "gated": (
        lambda: Net(
            lambda m, x: m.b(F.silu(m.gate(x)) * m.a(x)), a=L(6, 8), gate=L(6, 8), b=L(8, 2)
        ),
        rows,
        "out_features",
        {"gate": {"out_features": 12}, "b": {"in_features": 12}},
    ),
    "glu": (
        lambda: Net(lambda m, x: m.b(F.glu(m.a(x))), a=L(6, 8), b=L(4, 2)),
        rows,
        "out_features",
        {"b": {"in_features": 6}},
    ),
    "tied head": (
        _tied,
        tokens,
        "embedding_dim",
        {"mix": {"in_features": 12, "out_features": 12}, "b": {"in_features": 12}},
    ),
    "layer scale and bare matrix": (
        lambda: Net(
            lambda m, x: torch.einsum("bf,fo->bo", m.a(x) * m.scale, m.matrix),
            a=L(6, 8),
            scale=nn.Parameter(torch.rand(8)),
            matrix=nn.Parameter(torch.randn(8, 2)),
        ),
        rows,
        "out_features",
        {},
    ),
    "a row that is never called": (
        lambda: Net(lambda m, x: m.a(x) @ m.b.weight.T, a=L(6, 8), b=L(8, 2)),
        rows,
        "out_features",
        {"b": {"in_features": 12}},
    ),
    "stored size": (
        lambda: Net(
            lambda m, x: m.b(m.a(x).view(-1, m.flat)), a=conv(3, 8), b=L(128, 2), flat=128, other=8
        ),
        pictures,
        "out_channels",
        {"": {"flat": 192}, "b": {"in_features": 192}},
    ),
    "unflatten": (
        lambda: Net(
            lambda m, x: m.b(m.u(m.a(x))), a=L(6, 8), u=nn.Unflatten(1, (2, 2, 2)), b=conv(2, 2)
        ),
        rows,
        "out_features",
        {"u": {"unflattened_size": (3, 2, 2)}, "b": {"in_channels": 3}},
    ),
    "slices": (
        lambda: Net(
            lambda m, x: m.b((h := m.a(x))[:, :3]) + m.c(h[:, 3:]), a=L(6, 8), b=L(3, 2), c=L(5, 2)
        ),
        rows,
        "out_features",
        {"c": {"in_features": 9}},
    ),
    "channel shuffle": (
        lambda: Net(_shuffled, a=conv(3, 8), other=conv(3, 8), b=conv(8, 2), c=conv(8, 2)),
        pictures,
        "out_channels",
        {"other": {"out_channels": 12}, "b": {"in_channels": 12}, "c": {"in_channels": 12}},
    ),
    "pixel shuffle": (
        lambda: Net(lambda m, x: m.b(F.pixel_shuffle(m.a(x), 2)), a=conv(3, 8), b=conv(2, 2)),
        pictures,
        "out_channels",
        {"b": {"in_channels": 3}},
    ),
    "grouped-query heads": (
        lambda: Net(_heads, a=L(6, 8), k=L(6, 4), v=L(6, 4), b=L(8, 2), size=2),
        steps,
        "out_features",
        {"b": {"in_features": 12}},
    ),
    "queries and keys": (
        lambda: Net(lambda m, x: (m.a(x) @ m.k(x).mT).softmax(-1) @ x, a=L(6, 8), k=L(6, 8)),
        steps,
        "out_features",
        {"k": {"out_features": 12}},
    ),
    "fused qkv with stored heads": (
        lambda: Net(_fused, a=L(6, 12), b=L(4, 2), heads=2),
        steps,
        ("out_features", 12, 18),
        {"": {"heads": 3}, "b": {"in_features": 6}},
    ),
    "lstm": (
        lambda: Net(
            _recurrent,
            a=nn.LSTM(6, 8, 2, batch_first=True, bidirectional=True),
            b=L(16, 2),
            hidden=8,
        ),
        steps,
        "hidden_size",
        {"": {"hidden": 12}, "b": {"in_features": 24}},
    ),
    "gru cell": (
        lambda: Net(lambda m, x: m.b(m.a(x, m.a(x))), a=nn.GRUCell(6, 8), b=L(8, 2)),
        rows,
        "hidden_size",
        {"b": {"in_features": 12}},
    ),
    "auxiliary head": (
        Auxiliary,
        rows,
        "out_features",
        {"b": {"in_features": 12}, "aux": {"in_features": 12}},
    ),
    "weight norm and pruning": (
        lambda: Net(
            lambda m, x: m.b(m.a(x).tanh()),
            a=parametrizations.weight_norm(L(6, 8)),
            b=prune.l1_unstructured(L(8, 2), "weight", 0.25),
        ),
        rows,
        "out_features",
        {"b": {"in_features": 12}},
    ),
    "a mask and a distribution": (
        lambda: Net(_masked, a=L(6, 8), b=L(8, 2)),
        rows,
        "out_features",
        {"b": {"in_features": 12}},
    ),
    "complex numbers": (
        lambda: Net(_rotated, a=L(6, 8), matrix=nn.Parameter(torch.randn(8, 2))),
        rows,
        "out_features",
        {},
    ),
    "depends on its data": (
        lambda: Net(_branching, a=L(6, 8), b=L(8, 2)),
        rows,
        "out_features",
        {"b": {"in_features": 12}},
    ),
}
