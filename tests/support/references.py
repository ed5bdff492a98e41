"""Plain PyTorch for the example of each kind that has no class in torch, or takes other modules.

Each is a function of the built module, from which it takes only weights, and the inputs.
"""

import math

import torch
from torch import nn
from torch.nn import functional as F


def linear(module, x):
    return F.linear(x, module.weight, module.bias)


def self_attention(module, x, mask=0, heads=2):
    batch, time, dim = x.shape
    if hasattr(module, "norm"):
        x = F.layer_norm(x, (dim,), module.norm.weight, module.norm.bias)
    qkv = linear(module._modules["in"], x).view(batch, time, 3, heads, dim // heads)
    q, k, v = qkv.permute(2, 0, 3, 1, 4)
    weights = torch.softmax(q @ k.transpose(-1, -2) / math.sqrt(dim / heads) + mask, -1)
    return linear(module.out, (weights @ v).transpose(1, 2).reshape(batch, time, dim))


def nbeats(module, x):
    forecast = 0
    for block in module.children():
        hidden = torch.tanh(x)
        x, forecast = x - linear(block[1].a, hidden), forecast + linear(block[1].b, hidden)
    return forecast


def recur(module, x):
    y, (h, c) = module.lstm(x)
    return [linear(module.out, y), h, c]


def random_crop(module, x):
    padded = F.pad(x, (1, 1, 1, 1))
    tops, lefts = torch.randint(4, (len(x),)), torch.randint(4, (len(x),))
    crops = [
        image[:, t : t + 3, s : s + 3] for image, t, s in zip(padded, tops, lefts, strict=True)
    ]
    return torch.stack(crops)


def random_flip(module, x):
    draws = torch.rand(len(x))
    return torch.stack([i.flip(-1) if draw < 0.5 else i for i, draw in zip(x, draws, strict=True)])


def stack(cls, layer):
    def run(module, *inputs):
        reference = cls(layer(4, 2, 6), 2).eval()
        reference.load_state_dict(module.state_dict())
        return reference(*inputs)

    return run


def channels(*values):
    return torch.tensor(values).view(3, 1, 1)


REFERENCES = {
    "sequential": lambda m, x: linear(m[0], x).relu(),
    "seqnest": lambda m, x: linear(m[0], x).relu(),
    "seqlist": lambda m, x: linear(m.body[0], x).tanh(),
    "seqdict": lambda m, x: linear(m.body[0], x).tanh(),
    "residual": lambda m, x: torch.tanh(linear(m.q1[0], x) + x),
    "fork": lambda m, x: (linear(m.a, x), x.tanh()),
    "seqjoin": lambda m, x, y: torch.cat([linear(m.qx, x), y.tanh()], 1),
    "transform": lambda m, x: x.tanh(),
    "recur": recur,
    "nbeats": nbeats,
    "callback": lambda m, x: x**2,
    "selfattention": self_attention,
    "encoder": stack(nn.TransformerEncoder, nn.TransformerEncoderLayer),
    "decoder": stack(nn.TransformerDecoder, nn.TransformerDecoderLayer),
    "embedpos": lambda m, x: m.pos[:, :5],
    "embedseq": lambda m, x: m.tok.weight[x] + m.pos.pos[0, :5],
    "onehot": lambda m, x: torch.eye(5)[x],
    "passthrough": lambda m, x: x,
    "graph": lambda m, x: x + m.fc(x).tanh(),
    "droppath": lambda m, x: x,
    "zscore": lambda m, x: (x - channels(0.5, 0.4, 0.3)) / channels(0.2, 0.25, 0.3),
    "randomcrop": random_crop,
    "randomflip": random_flip,
    "normalize": lambda m, x: x / x.norm(dim=1, keepdim=True),
    "interpolate": lambda m, x: x.repeat_interleave(2, 2).repeat_interleave(2, 3),
    "pad": lambda m, x: torch.cat([torch.zeros(2, 1), x, torch.zeros(2, 2)], 1),
    "reshape": lambda m, x: x.view(2, 2, 2),
    "expand": lambda m, x: x.repeat(1, 3, 1),
    "permute": lambda m, x: x.mT,
    "transpose": lambda m, x: x.permute(2, 1, 0),
    "squeeze": lambda m, x: x[:, 0],
    "unsqueeze": lambda m, x: x[:, None],
    "select": lambda m, x: x[..., -1],
    "indexselect": lambda m, x: x[..., [0, 2]],
    "cat": lambda m, x, y: torch.hstack([x, y]),
    "add": lambda m, x, y: torch.add(x, y),
    "mul": lambda m, x, y: torch.mul(x, y),
    "matmul": lambda m, x, y: torch.mm(x, y),
    "exp10": lambda m, x: torch.exp(x * math.log(10)),
    "scale": lambda m, x: x + x,
    "pow": lambda m, x: x * x,
    "logsumexp": lambda m, x: x.exp().sum(1).log(),
}
for name in [
    "abs",
    "cos",
    "exp",
    "exp2",
    "log",
    "log10",
    "log2",
    "neg",
    "reciprocal",
    "sin",
    "sqrt",
    "tan",
]:
    REFERENCES[name] = lambda m, x, name=name: getattr(x, name)()
