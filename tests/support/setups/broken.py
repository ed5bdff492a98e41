"""By rule and name: the row where the trouble starts, and what makes the set-up."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.support.setups.parts import (
    Net,
    Setup,
    changed,
    cnn,
    filled,
    images,
    mlp,
    recurrent,
    series,
    table,
    tokens,
    transformer,
    two,
    values,
)

# For a fault that no one row has.
ANYWHERE = None


def with_gap(x):
    x[-7, 3] = torch.nan
    return x


def inserted(model, at, code):
    return nn.Sequential(*model[:at], Net(lambda m, x: code(x)), *model[at:])


def normal(std):
    return lambda weight: weight.normal_(std=std)


def constant(value):
    return lambda weight: weight.fill_(value)


def all_constant(model, value):
    return filled(model, constant(value), *dict(model.named_parameters()))


def late_head():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    model[4] = nn.Linear(64, 4)
    return Setup(model, table(), optimizer=optimizer)


def without_embedding():
    model = transformer()
    parameters = [*model.encoder.parameters(), *model.head.parameters()]
    return Setup(model, tokens(), optimizer=torch.optim.SGD(parameters, lr=0.1, momentum=0.9))


def listed(m, x):
    return m.net(m.parts[0](x).relu())


def two_heads():
    model = Net(lambda m, x: (m.a(x), m.b(x)), a=nn.Linear(20, 4), b=nn.Linear(20, 1))
    x, y = table()

    def loss(outputs, targets):
        return F.cross_entropy(outputs[0], targets[0]) + (outputs[1] - targets[1]).square().mean()

    return Setup(model, (x, (y, x[:, 0])), loss=loss)


def all_masked(m, x):
    h = m.embed(x)
    scores = (h @ h.mT).masked_fill(torch.ones(12, 12).triu().bool(), -torch.inf)
    return m.head((m.softmax(scores) @ h).mean(1))


def attention(code):
    return Net(code, embed=nn.Embedding(50, 8), softmax=nn.Softmax(-1), head=nn.Linear(8, 4))


def under_no_grad(m, x):
    with torch.no_grad():
        h = m.rnn(x)[0]
    return m.head(h[:, -1])


def recoded(model, code):
    model.code = code
    return model


def own_softmax(m, x):
    e = m.b(m.a(x).relu()).exp()
    return e / e.sum(1, keepdim=True)


def viewed(m, x):
    return m.head(m.rnn(x.view(x.shape[1], len(x), -1))[0][-1])


def flat_values():
    return changed(values(), y=torch.flatten)


def yes_or_no():
    return changed(values(), y=lambda y: (y > 0).float())


def one_large_column(x):
    x[:, 2] = 5e4 + 2e4 * x[:, 2]
    return x


BROKEN = {
    "nonfinite": {
        "one NaN in the data": ("", lambda: Setup(mlp(), changed(table(), with_gap))),
        "log of a ReLU": ("2", lambda: Setup(inserted(mlp(), 2, torch.log), table())),
        "root of 0, backwards": (
            "2",
            lambda: Setup(inserted(mlp(), 2, lambda x: (x * (x > 0.1)).sqrt()), table()),
        ),
        "exp overflows": (
            "1",
            lambda: Setup(inserted(cnn(), 1, lambda x: (99 * x).exp()), images()),
        ),
        "a mask hides a whole row": ("softmax", lambda: Setup(attention(all_masked), tokens())),
        "a weight is NaN": (
            "rnn",
            lambda: Setup(filled(recurrent(), constant(torch.nan), "rnn.bias_hh_l0"), series()),
        ),
    },
    "dead": {
        "bias far below 0": ("3", lambda: Setup(filled(mlp(), constant(-5), "2.bias"), table())),
        "most of the channels": (
            "1",
            lambda: Setup(filled(cnn(), lambda b: b[:15].fill_(-20), "0.bias"), images()),
        ),
        "half of a narrow layer": (
            "1",
            lambda: Setup(filled(cnn(), lambda b: b[:8].fill_(-10), "0.bias"), images()),
        ),
        "in a forward": (
            "a",
            lambda: Setup(two(lambda m, x: m.b(F.relu(m.a(x) - 8))), table()),
        ),
        "GELU": ("1", lambda: Setup(filled(mlp(act=nn.GELU), constant(-9), "0.bias"), table())),
        "feed-forward": (
            "encoder.layers.1.linear1",
            lambda: Setup(
                filled(transformer(), constant(-6), "encoder.layers.1.linear1.bias"), tokens()
            ),
        ),
    },
    "saturated": {
        "tanh": ("1", lambda: Setup(filled(mlp(3, nn.Tanh), normal(2)), table())),
        "sigmoid": ("1", lambda: Setup(filled(mlp(2, nn.Sigmoid), normal(5)), table())),
        "in a forward": ("a", lambda: Setup(two(lambda m, x: m.b((30 * m.a(x)).tanh())), table())),
        "LSTM": ("rnn", lambda: Setup(filled(recurrent(), normal(4)), series())),
    },
    "vanishing": {
        "deep sigmoids": (ANYWHERE, lambda: Setup(mlp(8, nn.Sigmoid), table())),
        "deep ReLUs": (ANYWHERE, lambda: Setup(mlp(20), table())),
        "tiny weights": (ANYWHERE, lambda: Setup(filled(mlp(6, nn.Tanh), normal(0.005)), table())),
        "one tiny factor": ("2", lambda: Setup(inserted(mlp(3), 2, lambda x: x * 1e-9), table())),
    },
    "exploding": {
        "unit weights": (ANYWHERE, lambda: Setup(filled(mlp(6), normal(1)), table())),
        "with SGD": (
            ANYWHERE,
            lambda: Setup(filled(mlp(8), normal(0.7)), table(), optimizer="sgd"),
        ),
        "through time": (
            "rnn",
            lambda: Setup(
                filled(recurrent(nn.RNN, nonlinearity="relu"), normal(0.6), "rnn.weight_hh_l0"),
                series(30),
            ),
        ),
    },
    "no_gradient": {
        "detach": ("a", lambda: Setup(two(lambda m, x: m.b(m.a(x).relu().detach())), table())),
        "a row that detaches": ("4", lambda: Setup(inserted(mlp(3), 4, torch.detach), table())),
        "never called": (
            "c",
            lambda: Setup(Net(lambda m, x: m.a(x), a=mlp(), c=nn.Linear(4, 4)), table()),
        ),
        "no_grad": ("rnn", lambda: Setup(recoded(recurrent(), under_no_grad), series())),
        "sign": ("a", lambda: Setup(two(lambda m, x: m.b(m.a(x).sign())), table())),
    },
    "not_optimised": {
        "a head added later": ("4", late_head),
        "the embedding": ("embed", without_embedding),
        "a plain list": (
            "",
            lambda: Setup(Net(listed, parts=[nn.Linear(20, 20)], net=mlp()), table()),
        ),
    },
    "symmetric": {
        "constant": ("0", lambda: Setup(all_constant(mlp(act=nn.Tanh), 0.05), table())),
        "zeros": ("0", lambda: Setup(all_constant(mlp(), 0), table())),
        "convolutions": ("0", lambda: Setup(all_constant(cnn(), 0.01), images())),
        "GRU": ("rnn", lambda: Setup(all_constant(recurrent(nn.GRU), 0.02), series())),
    },
    "batch_mixing": {
        "LSTM, time first": ("rnn", lambda: Setup(recurrent(batch_first=False), series())),
        "attention, time first": (
            "encoder.layers.0.self_attn",
            lambda: Setup(transformer(batch_first=False), tokens()),
        ),
        "softmax over the batch": (
            "5",
            lambda: Setup(mlp(last=[nn.LogSoftmax(0)]), table(), loss="nll"),
        ),
        "view for transpose": (
            "",
            lambda: Setup(recoded(recurrent(batch_first=False), viewed), series()),
        ),
        "mean over the batch": (
            "2",
            lambda: Setup(inserted(cnn(), 2, lambda x: x - x.mean(0)), images()),
        ),
    },
    "softmax_twice": {
        "a row": ("5", lambda: Setup(mlp(last=[nn.Softmax(1)]), table(), loss="ce")),
        "in a forward": (
            "",
            lambda: Setup(
                two(lambda m, x: m.b(m.a(x).relu()).softmax(1)), table(), loss=nn.CrossEntropyLoss()
            ),
        ),
        "written out": ("", lambda: Setup(two(own_softmax), table())),
        "sigmoid": (
            "5",
            lambda: Setup(
                mlp(out=1, last=[nn.Sigmoid()]), yes_or_no(), loss=nn.BCEWithLogitsLoss()
            ),
        ),
        "for nll": ("7", lambda: Setup(cnn(last=[nn.Softmax(1)]), images(), loss=F.nll_loss)),
    },
    "loss_broadcast": {
        "torch's": ("4", lambda: Setup(mlp(out=1), flat_values(), loss=nn.MSELoss())),
        "the second of two heads": ("b", two_heads),
        "by hand": (
            "b",
            lambda: Setup(
                two(lambda m, x: m.b(m.a(x).relu()), out=1),
                flat_values(),
                loss=lambda output, y: (output - y).abs().mean(),
            ),
        ),
    },
    "output_range": {
        "ReLU": ("5", lambda: Setup(mlp(out=1, last=[nn.ReLU()]), values())),
        "sigmoid": (
            "5",
            lambda: Setup(mlp(out=1, last=[nn.Sigmoid()]), changed(values(), y=lambda y: y + 9)),
        ),
        "scaled tanh": (
            "",
            lambda: Setup(
                two(lambda m, x: 2 * m.b(m.a(x).relu()).tanh(), out=1),
                changed(values(), y=lambda y: 10 * y),
                loss="l1",
            ),
        ),
        "logits for nll": ("4", lambda: Setup(mlp(), table(), loss=nn.NLLLoss())),
        "a ReLU on logits": ("5", lambda: Setup(mlp(last=[nn.ReLU()]), table())),
        "bounded logits": ("5", lambda: Setup(mlp(last=[nn.Tanh()]), table())),
    },
    "input_scale": {
        "pixels": ("0", lambda: Setup(cnn(), changed(images(), lambda x: 255 * x.sigmoid()))),
        "one column": ("0", lambda: Setup(mlp(act=nn.Tanh), changed(table(), one_large_column))),
        "tiny": ("0", lambda: Setup(mlp(), changed(table(), lambda x: x * 1e-5))),
        "LSTM": ("rnn", lambda: Setup(recurrent(), changed(series(), lambda x: 500 + 100 * x))),
        "with SGD": (
            "0",
            lambda: Setup(mlp(out=1), changed(values(), lambda x: 1e3 * x), optimizer="sgd"),
        ),
    },
    "learning_rate": {
        "Adam at 1": ("", lambda: Setup(mlp(), table(), lr=1.0)),
        "SGD diverges": ("", lambda: Setup(mlp(out=1), values(), optimizer="sgd", lr=3.0)),
        "SGD at 20": ("", lambda: Setup(cnn(), images(), optimizer="sgd", lr=20.0)),
        "a transformer at 0.5": ("", lambda: Setup(transformer(), tokens(), lr=0.5)),
        "Adam at 1e-8": ("", lambda: Setup(mlp(), table(), lr=1e-8)),
        "SGD at 1e-6": ("", lambda: Setup(recurrent(), series(), optimizer="sgd", lr=1e-6)),
    },
    "redundant": {
        "bias before a batch norm": ("0", lambda: Setup(cnn(norm=True), images())),
        "two linear rows": ("a", lambda: Setup(two(lambda m, x: m.b(m.a(x))), table())),
    },
}
